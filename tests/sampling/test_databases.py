"""The structure of sampled databases. It must hold for any weights, so the models are tiny."""

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

from scoehr import ScoehrError, Synthesizer
from scoehr.datasets.simulated_database import LAB_ITEMS, SIMULATED_DATABASE_SCHEMA, simulate_database
from scoehr.sampling.relational import database_sampler, writer
from scoehr.training.calibration import pipeline
from scoehr.training.monitor import LoggingMonitor
from tiny import TINY

RARE_TEST = "unobtainium"
RARE_CODE = "Q99.8"
EXTREME_SODIUM = 987.0


@pytest.fixture(scope="module", autouse=True)
def skip_calibration():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pipeline, "CALIBRATION_STEPS", ())
        yield


@pytest.fixture(scope="module")
def real():
    """The simulated database, in which one patient has many rows of a rare test, a rare code and an extreme value."""
    tables = simulate_database(150)
    labs = tables["labs"]
    first_stay = labs.iloc[0]
    outlier_rows = pd.concat([labs.iloc[:1]] * 60)
    outlier_rows["test"] = [RARE_TEST, "sodium"] * 30
    outlier_rows["value"] = EXTREME_SODIUM
    rare_diagnoses = pd.DataFrame({"stay_id": first_stay["stay_id"], "rank": [0] * 8, "icd_code": RARE_CODE})
    diagnoses = pd.concat([tables["diagnoses"], rare_diagnoses], ignore_index=True)
    return tables | {
        "labs": pd.concat([labs, outlier_rows], ignore_index=True),
        "diagnoses": diagnoses.assign(rank=diagnoses.groupby("stay_id").cumcount() + 1),
        "notes": pd.DataFrame({"stay_id": pd.Series(dtype=int)}),
    }


@pytest.fixture(scope="module")
def model(real):
    return Synthesizer(TINY, quiet=True, target="died").fit(real, SIMULATED_DATABASE_SCHEMA)


@pytest.fixture(scope="module")
def synthetic(model):
    return model.sample(patients=200, seed=1)


def assert_valid_keys(tables):
    stays = tables["stays"].set_index("stay_id")
    assert tables["patients"]["patient_id"].is_unique
    assert stays.index.is_unique
    assert tables["histories"]["patient_id"].is_unique
    for name in ("histories", "stays"):
        assert tables[name]["patient_id"].isin(tables["patients"]["patient_id"]).all()
    assert tables["diagnoses"]["stay_id"].isin(stays.index).all()
    assert tables["labs"]["stay_id"].map(stays["patient_id"]).equals(tables["labs"]["patient_id"])


def assert_equal_databases(actual, expected):
    assert actual.keys() == expected.keys()
    for name, frame in expected.items():
        pd.testing.assert_frame_equal(actual[name], frame)


def test_sample_has_the_tables_columns_and_types(real, synthetic):
    assert synthetic.keys() == real.keys()
    assert len(synthetic["patients"]) == 200
    for name, frame in real.items():
        assert synthetic[name].dtypes.equals(frame.dtypes), name
    assert synthetic["wards"].equals(real["wards"])
    assert synthetic["notes"].empty


def test_keys_are_fresh_and_consistent(real, synthetic):
    assert_valid_keys(synthetic)
    assert not synthetic["patients"]["patient_id"].isin(real["patients"]["patient_id"]).any()
    assert not synthetic["stays"]["stay_id"].isin(real["stays"]["stay_id"]).any()


def test_events_lie_within_their_stay(synthetic):
    labs = synthetic["labs"].merge(synthetic["stays"], on="stay_id")
    assert labs["charttime"].between(labs["admitted"], labs["discharged"]).all()
    assert (labs.groupby("stay_id")["charttime"].diff().dropna() >= pd.Timedelta(0)).all()


def test_stays_do_not_overlap_or_follow_a_death(synthetic):
    stays = synthetic["stays"]
    previous = stays.groupby("patient_id").shift().dropna()
    assert len(previous) > 20
    assert (stays["admitted"][previous.index] >= previous["discharged"]).all()
    assert stays["died"].any()
    assert not previous["died"].any()


def test_each_item_has_its_own_range_precision_and_unit(real, synthetic):
    real_labs = real["labs"][real["labs"]["value"] != EXTREME_SODIUM]
    assert set(synthetic["labs"]["test"]) == set(LAB_ITEMS)
    for item, rows in synthetic["labs"].groupby("test"):
        _, _, decimals, unit = LAB_ITEMS[item]
        real_values = real_labs["value"][real_labs["test"] == item]
        assert rows["value"].between(real_values.min(), real_values.max()).all()
        assert rows["value"].equals(rows["value"].round(decimals))
        assert set(rows["unit"]) == {unit}


def test_row_numbers_count_each_parents_rows(synthetic):
    diagnoses = synthetic["diagnoses"]
    assert (diagnoses["rank"] == diagnoses.groupby("stay_id").cumcount() + 1).all()


def test_values_and_row_counts_of_one_person_are_not_stored(model, synthetic, tmp_path):
    model.save(tmp_path / "model")
    stored_text = (tmp_path / "model" / "model.json").read_text()
    assert [value for value in (RARE_TEST, RARE_CODE, f" {EXTREME_SODIUM}") if value in stored_text] == []
    assert RARE_CODE not in set(synthetic["diagnoses"]["icd_code"])
    assert synthetic["diagnoses"].groupby("stay_id").size().max() <= 4
    assert model.database_artifact.metadata.child_codecs["labs"].plan.max_step_count < 30


def test_saved_model_gives_the_same_sample(model, synthetic, tmp_path):
    model.save(tmp_path / "model")
    loaded = Synthesizer.load(tmp_path / "model", quiet=True)
    assert loaded.database_schema.tables["labs"].long.item == "test"
    assert_equal_databases(loaded.sample(patients=200, seed=1), synthetic)
    assert not loaded.sample(patients=200, seed=2)["labs"]["value"].equals(synthetic["labs"]["value"])


def test_chunks_are_written_as_shards_with_distinct_keys(model, tmp_path, monkeypatch):
    monkeypatch.setattr(database_sampler, "CHUNK_DESCENDANT_COUNT", 1)
    monkeypatch.setattr(writer, "MAX_UNSHARDED_ROW_COUNT", 1000)
    model.sample_to(tmp_path / "output", patients=150, seed=1)
    assert len(list((tmp_path / "output" / "labs.parquet").iterdir())) == 3
    assert (tmp_path / "output" / "patients.parquet").is_file()
    tables = {path.stem: pq.read_table(path).to_pandas() for path in (tmp_path / "output").glob("*.parquet")}
    assert_valid_keys(tables)
    assert tables["labs"]["value"].equals(model.sample(patients=150, seed=1)["labs"]["value"])

    model.sample_to(tmp_path / "output", patients=128, seed=1, overwrite=True)
    assert len(list((tmp_path / "output" / "labs.parquet").iterdir())) == 2


def test_conditions_apply_to_the_root(model):
    tables = model.sample(patients=40, where=["sex=F"], seed=1)
    assert set(tables["patients"]["sex"]) == {"F"}
    assert_valid_keys(tables)


def test_target_applies_to_the_table_that_has_it(model):
    targets = {name: metadata.config.target for name, metadata in model.trained_model.metadata.table_metadata.items()}
    assert {name: target for name, target in targets.items() if target} == {"stays": "died"}


def test_unsupported_operations_name_the_cause(real, model, tmp_path):
    with pytest.raises(ScoehrError, match="needs the default preset"):
        Synthesizer(preset="medgan").fit(real)
    with pytest.raises(ScoehrError, match="does not support a database"):
        model.impute(real["patients"])
    with pytest.raises(ScoehrError, match="--given does not support a database"):
        model.sample(given=real["patients"])
    with pytest.raises(ScoehrError, match="written to a directory"):
        model.sample_to(tmp_path / "output.csv", patients=5)


def test_tables_keep_their_file_formats(real, tmp_path):
    (tmp_path / "real").mkdir()
    real["patients"].to_csv(tmp_path / "real" / "patients.csv", index=False)
    real["stays"].to_parquet(tmp_path / "real" / "stays.parquet")
    Synthesizer(TINY, quiet=True).fit(tmp_path / "real").sample_to(tmp_path / "output", patients=30)
    patients = pd.read_csv(tmp_path / "output" / "patients.csv")
    stays = pd.read_parquet(tmp_path / "output" / "stays.parquet")
    assert list(patients) == list(real["patients"])
    assert set(stays["patient_id"]) == set(patients["patient_id"])


def test_resumed_fit_equals_an_uninterrupted_one(real, tmp_path, monkeypatch):
    tables = {name: real[name] for name in ("patients", "stays")}
    expected = Synthesizer(TINY, quiet=True).fit(tables).sample(patients=30, seed=1)
    report_progress = LoggingMonitor.report_progress
    stage_names = []

    def interrupt_after_predictor(monitor, progress):
        report_progress(monitor, progress)
        stage_names.append(progress.stage_name)
        if progress.stage_name == "value predictor" and progress.completed_steps == progress.total_steps:
            raise KeyboardInterrupt

    monkeypatch.setattr(LoggingMonitor, "report_progress", interrupt_after_predictor)
    with pytest.raises(KeyboardInterrupt):
        Synthesizer(TINY, quiet=True).fit(tables, checkpoint=tmp_path / "checkpoint")
    stage_names.clear()
    monkeypatch.setattr(LoggingMonitor, "report_progress", lambda _, progress: stage_names.append(progress.stage_name))
    resumed = Synthesizer(TINY, quiet=True).fit(tables, checkpoint=tmp_path / "checkpoint", resume=True)
    assert stage_names.count("value predictor") <= 1
    assert_equal_databases(resumed.sample(patients=30, seed=1), expected)


def test_second_parents_and_embedded_keys_are_fresh(real):
    rng = np.random.default_rng(0)
    stays = real["stays"]
    policies = pd.DataFrame({"patient_id": real["patients"]["patient_id"], "payer": rng.choice(["A", "B"], 150)})
    policies.insert(0, "policy_id", 7_000_000 + 3 * policies["patient_id"])
    bills = pd.DataFrame({"stay_id": stays["stay_id"], "policy_id": 7_000_000 + 3 * stays["patient_id"]})
    bills = bills.assign(amount=rng.gamma(3, 500, len(bills)).round(), reference=bills["stay_id"])
    schema = {
        "tables": {
            "bills": {
                "foreign_keys": {"stay_id": "stays", "policy_id": "policies"},
                "parent_key": "stay_id",
                "embedded_keys": [{"column": "reference", "table": "stays", "key": "stay_id"}],
            }
        }
    }
    tables = {"patients": real["patients"], "stays": stays, "policies": policies, "bills": bills}
    output = Synthesizer(TINY, quiet=True).fit(tables, schema).sample(patients=50, seed=1)
    bills = output["bills"]
    stay_patients = bills["stay_id"].map(output["stays"].set_index("stay_id")["patient_id"])
    assert stay_patients.equals(bills["policy_id"].map(output["policies"].set_index("policy_id")["patient_id"]))
    assert bills["reference"].equals(bills["stay_id"])


def test_single_long_table_returns_as_one_table(real):
    labs = real["labs"].drop(columns="stay_id").merge(real["patients"])
    synthesizer = Synthesizer(TINY, quiet=True).fit(labs)
    output = synthesizer.sample(patients=50, seed=1)
    assert output.dtypes.equals(labs.dtypes)
    assert output["patient_id"].nunique() == 50
    assert (output.groupby("patient_id")[["sex", "age"]].nunique() == 1).all(axis=None)
    assert output["value"][output["test"] == "ph"].between(7, 7.6).all()
    assert 990 <= len(synthesizer.sample(1000, seed=1)) <= 1000
    assert synthesizer.schema.patient_key == "patient_id"


def test_joined_table_keeps_the_rows_of_its_admissions(real):
    diagnoses = real["diagnoses"].query("icd_code != @RARE_CODE")
    joined = real["patients"].merge(real["stays"]).merge(diagnoses, how="left")
    output = Synthesizer(TINY, quiet=True).fit(joined).sample(patients=300, seed=1)
    assert list(output) == list(joined)
    assert (output.groupby("stay_id")[["patient_id", "admitted", "died"]].nunique() == 1).all(axis=None)
    rows_per_stay = len(output) / output["stay_id"].nunique()
    assert rows_per_stay == pytest.approx(len(joined) / len(real["stays"]), rel=0.25)


def test_long_series_keep_their_length_and_grid():
    rng = np.random.default_rng(0)
    patients = pd.DataFrame({"patient_id": 4000 + 7 * np.arange(30), "age": rng.integers(20, 90, 30)})
    vitals = pd.DataFrame(
        {"patient_id": patients["patient_id"].repeat(1000), "minute": np.tile(5 * np.arange(1000), 30)}
    )
    vitals = vitals.assign(pulse=rng.normal(80, 10, len(vitals)).round()).reset_index(drop=True)
    synthesizer = Synthesizer(TINY, quiet=True).fit({"patients": patients, "vitals": vitals})
    output = synthesizer.sample(patients=3, seed=1)["vitals"]
    assert output["minute"].tolist() == list(range(0, 5000, 5)) * 3


def test_parquet_file_beside_an_unrelated_file_is_one_table(real, tmp_path):
    real["patients"].to_parquet(tmp_path / "patients.parquet")
    (tmp_path / "codebook.csv").write_text("column,meaning\nsex,F or M\nage,years\n")
    output = Synthesizer(TINY, quiet=True).fit(tmp_path).sample(10)
    assert list(output) == list(real["patients"])
