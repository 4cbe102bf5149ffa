"""Tests of the `Synthesizer` API: fitting, sampling, saving and loading."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch

from scoehr import Config, ScoehrError, Synthesizer
from scoehr.datasets.simulated import simulate_emergency_visits
from tiny import TINY


def fit_synthesizer(frame, **overrides):
    return Synthesizer(TINY, quiet=True, **overrides).fit(frame)


@pytest.fixture(scope="module")
def cohort():
    return simulate_emergency_visits(400)


@pytest.fixture(scope="module")
def synthesizer(cohort):
    return fit_synthesizer(cohort)


@pytest.fixture
def model_directory(synthesizer, tmp_path):
    synthesizer.save(tmp_path / "model")
    return tmp_path / "model"


def test_sample_has_input_schema_and_new_identifiers(synthesizer, cohort):
    sample = synthesizer.sample(300)
    assert sample.dtypes.to_dict() == cohort.dtypes.to_dict()
    assert list(sample) == list(cohort)
    assert sample["patient_id"].nunique() == 300
    assert not sample["patient_id"].isin(cohort["patient_id"]).any()


def test_seeded_sample_is_independent_of_thread_count(synthesizer):
    original_thread_count = torch.get_num_threads()
    samples = []
    for thread_count in (1, 2):
        torch.set_num_threads(thread_count)
        samples.append(synthesizer.sample(9000, seed=3))
    torch.set_num_threads(original_thread_count)
    pd.testing.assert_frame_equal(*samples)
    assert not samples[0].equals(synthesizer.sample(9000, seed=4))
    assert not samples[0].drop(columns="patient_id").duplicated().any()


def test_fit_is_deterministic_and_preserves_global_rng(synthesizer, cohort):
    original_rng_state = torch.get_rng_state()
    assert fit_synthesizer(cohort).artifact.serialized_weights == synthesizer.artifact.serialized_weights
    assert torch.equal(original_rng_state, torch.get_rng_state())
    assert fit_synthesizer(cohort, seed=1).artifact.serialized_weights != synthesizer.artifact.serialized_weights


def test_saved_model_reproduces_sample_in_subprocess(synthesizer, model_directory, tmp_path):
    synthesizer.sample_to(tmp_path / "in_process.csv", 50, seed=2)
    command = ["sample", model_directory, "--rows", "50", "--seed", "2", "--out", tmp_path / "subprocess.csv"]
    process = subprocess.run([sys.executable, "-m", "scoehr", *command], capture_output=True, text=True, check=True)
    assert (tmp_path / "in_process.csv").read_bytes() == (tmp_path / "subprocess.csv").read_bytes()
    assert "not assessed" in process.stdout


def test_saved_model_is_private_and_device_independent(cohort, tmp_path):
    fit_synthesizer(cohort, compute={"device": "cpu"}).save(tmp_path / "model")
    assert sorted(path.name for path in (tmp_path / "model").iterdir()) == ["model.json", "weights.safetensors"]
    assert all(path.stat().st_mode & 0o077 == 0 for path in [tmp_path / "model", *(tmp_path / "model").iterdir()])
    assert Synthesizer.load(tmp_path / "model").config.compute.device == "auto"


def test_identifiers_and_rare_categories_are_never_written(cohort, tmp_path, capsys):
    row_indices = range(len(cohort))
    frame = cohort.assign(
        name=[f"Zebulon Quux{row_index}" for row_index in row_indices],
        email=[f"zebulon{row_index}@example.org" for row_index in row_indices],
        mrn=[f"ZEB{row_index:06}" for row_index in row_indices],
        ward=["Zebra ward"] * 2 + ["east", "west"] * (len(cohort) // 2 - 1),
    )
    synthesizer = Synthesizer(TINY).fit(frame)
    synthesizer.save(tmp_path / "model")
    synthesizer.sample_to(tmp_path / "model" / "out.csv", 2000)
    log = capsys.readouterr().err
    assert "'name'" in log
    for content in [log.encode(), *(path.read_bytes() for path in (tmp_path / "model").iterdir())]:
        assert not any(fragment in content for fragment in (b"Zebulon", b"zebulon", b"ZEB0", b"Zebra"))


@pytest.mark.parametrize(
    "columns",
    [
        ["sex"],
        ["temperature"],
        ["complaint", "diagnosis"],
        ["age", "systolic"],
        ["constant"],
        ["wide"],
        ["empty", "age"],
    ],
)
def test_fit_supports_single_column_type(columns):
    frame = simulate_emergency_visits(1200).assign(
        constant="x", empty=np.nan, wide=[f"ward {row_index % 120}" for row_index in range(1200)]
    )[columns]
    sample = fit_synthesizer(frame).sample(500)
    assert sample.dtypes.to_dict() == frame.dtypes.to_dict()
    for name in columns:
        if frame[name].dtype == "str":
            assert set(sample[name]) <= set(frame[name])
        elif name == "empty":
            assert sample[name].isna().all()
        else:
            assert abs(sample[name].mean() - frame[name].mean()) < 0.25 * frame[name].std()


def test_wide_table_preserves_rare_frequencies():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame((rng.random((2000, 1000)) < 0.01).astype("int8")).add_prefix("code_")
    frame = pd.concat([frame, pd.Series(["rare"] * 20 + ["a", "b"] * 990, name="group")], axis=1)
    sample = fit_synthesizer(frame).sample(6000)
    real_frequencies = frame.drop(columns="group").mean()
    synthetic_frequencies = sample.drop(columns="group").mean()
    assert ((synthetic_frequencies - real_frequencies) / np.sqrt(0.01 / 6000)).std() < 1.2
    assert (sample["group"] == "rare").mean() == pytest.approx(0.01, abs=0.004)


@pytest.mark.parametrize(
    ("corrupt_model", "message"),
    [
        (lambda directory: (directory / "weights.safetensors").write_bytes(b"\0" * 99), "damaged"),
        (lambda directory: (directory / "model.json").write_text('{"format_ver'), "damaged"),
        (lambda directory: (directory / "model.json").write_text(json.dumps({"format_version": 99})), "newer ScoEHR"),
        (lambda directory: (directory / "model.json").unlink(), "no model"),
    ],
)
def test_load_rejects_corrupt_or_newer_model(model_directory, corrupt_model, message):
    corrupt_model(model_directory)
    with pytest.raises(ScoehrError, match=message):
        Synthesizer.load(model_directory)


@pytest.mark.parametrize("stage", ["autoencoder", "score"])
@pytest.mark.parametrize("learning_rate", [3, 1e6])
def test_diverging_loss_raises_error(cohort, stage, learning_rate):
    with pytest.raises(ScoehrError, match=r"diverged.*learning_rate"):
        fit_synthesizer(cohort, **{stage: {"learning_rate": learning_rate}})


def test_max_minutes_stops_training(cohort):
    long_stage = {"steps": 10**7}
    assert len(fit_synthesizer(cohort, autoencoder=long_stage, score=long_stage, max_minutes=0.005).sample(5)) == 5


def test_overrides_merge_into_yaml_config(tmp_path):
    (tmp_path / "config.yaml").write_text("seed: 4\nscore: {depth: 3, blocks: 2}")
    config = Config.from_source(tmp_path / "config.yaml", seed=None, score={"depth": 1})
    assert (config.seed, config.score.depth, config.score.blocks) == (4, 1, 2)
