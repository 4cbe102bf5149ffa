"""`run`, `fit` and `evaluate` on a database, and the commands that refuse one."""

import json

import pandas as pd
import pyarrow as pa
import pytest
import yaml

import scoehr as api
from database_samples import PART_SIZES, get_part, mix_in_copies, replace_keys, select_patients
from scoehr.config.root import Config
from scoehr.datasets.simulated_database import SIMULATED_DATABASE_SCHEMA, simulate_database
from scoehr.io.database import load_database
from scoehr.preprocessing.database import prepare_database
from scoehr.serialization.database_artifact import DatabaseArtifact
from scoehr.workflows import run, run_database
from scoehr.workflows.holdout import split_database_holdout
from scoehr.workflows.tune import PatientFolds
from tiny import TINY

OPTIONS = ("--config", "tiny.yaml", "--schema", "schema.yaml")
RUN_COMMAND = ("run", "db", "--out", "out", *OPTIONS)
FILENAMES = ["diagnoses.csv", "histories.csv", "labs.parquet", "patients.csv", "stays.csv", "wards.csv"]


def write_tables(directory, tables):
    directory.mkdir()
    for name, table in tables.items():
        if name == "labs":
            table.to_parquet(directory / "labs.parquet")
        else:
            table.to_csv(directory / f"{name}.csv", index=False)


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tables = simulate_database(200)
    tables["diagnoses"].loc[:7, "stay_id"] = 1
    write_tables(tmp_path / "db", tables)
    (tmp_path / "tiny.yaml").write_text(yaml.safe_dump(TINY))
    (tmp_path / "schema.yaml").write_text(yaml.safe_dump(SIMULATED_DATABASE_SCHEMA))
    return tmp_path


def list_files(directory):
    return sorted(path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file())


def test_an_interrupted_run_resumes_and_releases_each_table_in_its_format(scoehr, directory, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(run_database, "_sample_tables", raise_interrupt)
        assert scoehr(*RUN_COMMAND, "--target", "stays.died").code != 0
    assert not (directory / "out").exists()
    outcome = scoehr(*RUN_COMMAND, "--target", "stays.died", "--resume")
    assert (outcome.code, "Training" in outcome.err) == (0, False)
    assert not (directory / "out.checkpoint").exists()
    assert list_files(directory / "out") == [
        "metrics.json",
        "model/model.json",
        "model/weights.safetensors",
        "release/report.html",
        *(f"release/synthetic/{name}" for name in FILENAMES),
    ]
    released = directory / "out/release/synthetic"
    assert (released / "wards.csv").read_text() == (directory / "db/wards.csv").read_text()
    assert len(pd.read_csv(released / "patients.csv")) == 200
    assert "has 8 rows whose &#39;stay_id&#39; is not in" in (directory / "out/release/report.html").read_text()
    metrics = json.loads((directory / "out/metrics.json").read_text())
    assert (metrics["target"], metrics["patients"]["holdout"]) == ("stays.died = True", 40)
    assert metrics["verdict"] in scoehr("sample", "out/model", "--patients", 5, "--out", "more/").out


def test_a_real_key_in_the_output_removes_the_earlier_release_but_not_the_users_files(scoehr, directory, monkeypatch):
    (directory / "out/release/synthetic").mkdir(parents=True)
    provenance = {"release_files": ["stays.csv", "old.csv", "../../notes.txt"]}
    (directory / "out/metrics.json").write_text(json.dumps({"provenance": provenance}))
    user_files = ["notes.txt", "release/synthetic.csv", "release/synthetic/mine.csv"]
    for name in (*user_files, "release/synthetic/stays.csv", "release/synthetic/old.csv"):
        (directory / "out" / name).write_text("earlier")
    sample_tables = run_database._sample_tables
    real_key = int(pd.read_csv("db/stays.csv").stay_id[3])

    def sample_with_real_key(*arguments):
        tables = sample_tables(*arguments)
        keys = pa.array([real_key, *tables["labs"]["stay_id"].to_pylist()[1:]], tables["labs"]["stay_id"].type)
        return tables | {"labs": tables["labs"].set_column(1, "stay_id", keys)}

    monkeypatch.setattr(run_database, "_sample_tables", sample_with_real_key)
    outcome = scoehr(*RUN_COMMAND, "--overwrite")
    assert outcome.code == 1
    assert "1 of column 'labs.stay_id' in labs.parquet" in outcome.err
    assert str(real_key) not in outcome.err + outcome.out + (directory / "out/report.html").read_text()
    model_files = ["model/model.json", "model/weights.safetensors"]
    assert list_files(directory / "out") == sorted(["metrics.json", "report.html", *model_files, *user_files])


def test_copied_patients_are_not_released(monkeypatch):
    tables = get_part("train")
    monkeypatch.setattr(
        run_database, "_sample_tables", lambda *_: load_database(replace_keys(get_part("train"))).tables
    )
    monkeypatch.setattr(run_database, "split_database_holdout", hold_out_other_patients)
    result = api.run(tables, schema=SIMULATED_DATABASE_SCHEMA, config=TINY, quiet=True)
    assert result.synthetic is None
    assert result.synthesizer.verdict.flagged
    assert "copied series" in result.evaluation.verdict


def test_a_single_copied_patient_is_removed_from_every_table():
    train = prepare_database(get_part("train"), SIMULATED_DATABASE_SCHEMA, Config())
    sample = load_database(mix_in_copies(1 / PART_SIZES["train"])).tables
    holdout = load_database(get_part("holdout")).tables
    released, metrics = run_database.evaluate_database_sample(api.Synthesizer(quiet=True), sample, train, holdout)
    assert (metrics["removed_patients"], metrics["privacy"]["status"]) == (1, "passed")
    assert {name: len(table) for name, table in released.items()} == {
        name: len(table) for name, table in get_part("fresh").items()
    }


def hold_out_other_patients(database, *_):
    """Hold out people who are not in the sample: a copy of the holdout would hide that of the training people."""
    holdout = prepare_database(get_part("holdout"), database.schema, Config())
    return database, holdout


def test_frames_give_a_dictionary_of_frames():
    tables = simulate_database(150)
    covariates = ["age", "labs.value[creatinine]: mean"]
    result = api.run(
        tables, rows=60, schema=SIMULATED_DATABASE_SCHEMA, config=TINY, quiet=True, target="died", covariates=covariates
    )
    assert {name: list(frame) for name, frame in result.synthetic.items()} == {
        name: list(frame) for name, frame in tables.items()
    }
    assert len(result.synthetic["patients"]) == 60
    assert "Generated 6 tables" in result._repr_html_()


def test_an_unknown_target_stops_the_run_before_training(scoehr, directory):
    outcome = scoehr(*RUN_COMMAND, "--target", "stay_id")
    assert (outcome.code, "Training" in outcome.err) == (1, False)
    assert "is in several tables" in outcome.err


@pytest.mark.parametrize("layout", ["long", "joined"])
def test_a_single_long_or_joined_table_is_released_as_one_file(tmp_path, layout):
    tables = simulate_database(200)
    if layout == "long":
        table = tables["labs"].drop(columns="stay_id")
    else:
        table = tables["patients"].merge(tables["stays"]).merge(tables["diagnoses"], how="left")
    table.to_csv(tmp_path / "data.csv", index=False)
    result = run.run(tmp_path / "data.csv", tmp_path / "out", config=TINY, quiet=True)
    assert list_files(tmp_path / "out/release") == ["report.html", "synthetic.csv"]
    assert list(pd.read_csv(tmp_path / "out/release/synthetic.csv")) == list(result.synthetic) == list(table)
    assert "copied_series" in result.evaluation.metrics["privacy"]["tests"]


def test_fit_saves_no_model_that_holds_a_real_key(scoehr, directory, monkeypatch):
    paths = [f"db/{name}" for name in ("patients.csv", "stays.csv")]
    command = ("fit", *paths, "--config", "tiny.yaml")
    assert scoehr(*command, "--out", "model").code == 0
    notes = [f"Stay {key}." for key in pd.read_csv("db/stays.csv").stay_id[::10]]
    save = DatabaseArtifact.save_to_directory
    monkeypatch.setattr(
        DatabaseArtifact, "save_to_directory", lambda model, path: save(model.replace_metadata(notes=notes), path)
    )
    outcome = scoehr(*command, "--out", "leaking")
    assert "of column 'stays.stay_id' in the model" in outcome.err
    assert not (directory / "leaking").exists()


def test_evaluate_reads_three_directories(scoehr, directory):
    for name in ("holdout", "fresh"):
        part = get_part(name)
        write_tables(directory / name, replace_keys(select_patients(part, part["patients"].patient_id[:100])))
    outcome = scoehr(
        "evaluate", "fresh", "--train", "db", "--holdout", "holdout", "--target", "died", "--out", "result"
    )
    assert (outcome.code, list_files(directory / "result")) == (0, ["metrics.json", "report.html"])
    assert "Too few patients" in outcome.out


@pytest.mark.parametrize("command", [("compare", "db"), ("review", "make", "db", "--train", "db")])
def test_commands_for_one_table_refuse_a_database(scoehr, directory, command):
    outcome = scoehr(*command, "--out", "out")
    assert (outcome.code, f"`scoehr {command[0]}` takes a single table" in outcome.err) == (1, True)


def test_the_holdout_and_the_folds_share_no_person():
    database = prepare_database(simulate_database(200), SIMULATED_DATABASE_SCHEMA, Config())
    train, holdout = split_database_holdout(database, 0.2, 0, 5)
    parts = [holdout, *PatientFolds.from_database(train, 0).get_split(0)]
    for name in ("patients", "labs"):
        patient_ids = [set(part.tables[name]["patient_id"].to_pylist()) for part in parts]
        assert [len(ids) for ids in patient_ids] == [40, 128, 32]
        assert len(set.union(*patient_ids)) == 200
