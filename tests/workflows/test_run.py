"""Tests of `scoehr run`: its outputs, resumption and error messages."""

import json

import pandas as pd
import pytest
import yaml

from scoehr.datasets.simulated import simulate_emergency_visits
from scoehr.workflows import run
from tiny import TINY


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    simulate_emergency_visits(300).to_csv("data.csv", index=False)
    (tmp_path / "tiny.yaml").write_text(yaml.safe_dump(TINY))
    return tmp_path


RUN_COMMAND = ("run", "data.csv", "--out", "out", "--config", "tiny.yaml")


def list_files(directory):
    return sorted(path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file())


def test_run_writes_model_metrics_and_release(scoehr, directory):
    outcome = scoehr(*RUN_COMMAND, "--target", "admitted", "--drop", "triage", "--no-privacy-tests")
    assert outcome.code == 0, outcome.err
    assert list_files(directory) == [
        "data.csv",
        "out/metrics.json",
        "out/model/model.json",
        "out/model/weights.safetensors",
        "out/release/report.html",
        "out/release/synthetic.csv",
        "tiny.yaml",
    ]
    synthetic = pd.read_csv("out/release/synthetic.csv")
    assert (len(synthetic), list(synthetic)) == (300, list(pd.read_csv("data.csv").drop(columns="triage")))
    assert "not assessed" in outcome.out
    assert json.loads((directory / "out/metrics.json").read_text())["privacy_flagged"] is None


def test_flagged_run_leaves_no_release(scoehr, directory, monkeypatch):
    simulate_emergency_visits(1500).to_csv("data.csv", index=False)
    (directory / "out/release").mkdir(parents=True)
    for name in ("metrics.json", "release/synthetic.csv", "my_notes.txt"):
        (directory / "out" / name).write_text("earlier")
    real_table = run.load_table("data.csv").drop_columns("patient_id")
    monkeypatch.setattr(run, "_sample_table", lambda *_: real_table)

    outcome = scoehr(*RUN_COMMAND, "--overwrite")
    assert outcome.code == 1
    assert "flagged" in outcome.err
    assert sorted(path.name for path in (directory / "out").iterdir()) == [
        "metrics.json",
        "model",
        "my_notes.txt",
        "report.html",
    ]
    verdict = json.loads((directory / "out/metrics.json").read_text())["verdict"]
    assert verdict in scoehr("sample", "out/model", "--rows", 5, "--out", "more.csv").out


def test_interrupted_run_resumes_from_checkpoint(scoehr, directory, monkeypatch):
    def raise_interrupt(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(run, "build_evaluation", raise_interrupt)
        assert scoehr(*RUN_COMMAND).code != 0
    assert list_files(directory) == ["data.csv", "out.checkpoint", "tiny.yaml"]
    assert "other data or settings" in scoehr(*RUN_COMMAND, "--resume", "--seed", 1).err
    resumed = scoehr(*RUN_COMMAND, "--resume")
    assert (resumed.code, "Training" in resumed.err) == (0, False)
    assert not (directory / "out.checkpoint").exists()


@pytest.mark.parametrize(
    ("input_files", "arguments", "message"),
    [
        ({}, ("fit", "absent.csv"), "no file at absent.csv"),
        ({"empty.csv": ""}, ("fit", "empty.csv"), "empty"),
        ({"head.csv": "age,sex\n"}, ("run", "head.csv"), "no rows"),
        ({"six.csv": "age,sex\n" + "40,F\n51,M\n" * 3}, ("run", "six.csv"), "Too few patients to protect"),
        ({}, ("fit", "data.csv", "--drop", "agee"), "Did you mean 'age'?"),
        ({}, ("run", "data.csv", "--target", "admited"), "'admited'"),
        ({"bad.yaml": "score: {depth: 0}"}, ("fit", "data.csv", "--config", "bad.yaml"), "score.depth"),
        ({"bad.yaml": "epochz: 3"}, ("fit", "data.csv", "--config", "bad.yaml"), "epochz"),
        ({"bad.yaml": "a: ["}, ("fit", "data.csv", "--config", "bad.yaml"), "not valid YAML"),
        ({}, ("fit", "data.csv", "--device", "tpu"), "compute.device"),
        ({}, ("fit", "data.csv", "--preset", "best"), "preset"),
        ({}, ("sample", "nowhere", "--rows", 5), "no model at nowhere"),
    ],
)
def test_invalid_input_prints_one_line_error(scoehr, directory, input_files, arguments, message):
    for name, text in input_files.items():
        (directory / name).write_text(text)
    outcome = scoehr(*arguments, "--out", "out")
    assert outcome.code == 1
    assert message in outcome.err
    assert len(outcome.err.splitlines()) == 1
    assert not (directory / "out").exists()


def test_overwrite_rejects_unrelated_directory(scoehr, directory):
    (directory / "out").mkdir()
    (directory / "out/thesis.txt").write_text("user data")
    assert "already exists" in scoehr(*RUN_COMMAND).err
    assert "will not replace" in scoehr(*RUN_COMMAND, "--overwrite").err
    assert list_files(directory / "out") == ["thesis.txt"]
