"""Every feature runs on every device, repeats for a seed, and computes no matrix product with an empty operand."""

import numpy as np
import pandas as pd
import pytest
import torch

from scoehr import Synthesizer
from scoehr.config.model import PRESETS
from scoehr.models.noise import NoiseSource

PRESET_CASES = [("mixed" if preset == "default" else "categorical", preset) for preset in PRESETS]
TABLE_CASES = [(name, "default") for name in ("visits", "high_cardinality", "categorical", "continuous", "constant")]
CASES = [*PRESET_CASES, *TABLE_CASES, ("continuous", "paper"), ("continuous", "medwgan")]
RESUME_CASES = [("mixed", "default"), ("categorical", "paper"), ("categorical", "medwgan")]


def sample_twice(model, *args, **options):
    """Return a sample, after checking that a second one with the same seed is identical."""
    sample = model.sample(*args, seed=1, **options)
    pd.testing.assert_frame_equal(sample, model.sample(*args, seed=1, **options), check_exact=True)
    return sample


@pytest.mark.parametrize(("table_name", "preset"), CASES)
def test_sample_has_the_columns_of_the_table(device, get_model, get_table, table_name, preset):
    sample = sample_twice(get_model(device, table_name, preset), 60)
    assert len(sample) == 60
    assert list(sample) == list(get_table(table_name))


@pytest.mark.parametrize("row_count", [1, 2, 3])
@pytest.mark.parametrize("table_name", ["mixed", "high_cardinality", "categorical"])
def test_small_batch_is_sampled(device, get_model, table_name, row_count):
    """Rows that violate a constraint are resampled in batches as small as one row."""
    generative_model = get_model(device, table_name).artifact.load_model().to(device)
    tokens, gaussianized_values = generative_model.sample_rows(
        NoiseSource((0,), row_count, device=torch.device(device))
    )
    assert len(tokens) == row_count
    assert (tokens >= 0).all()
    assert gaussianized_values.isfinite().all()


@pytest.mark.parametrize("method", ["euler-maruyama", "predictor-corrector"])
def test_stochastic_sampler_gives_finite_values(device, get_model, tmp_path, method):
    get_model(device, "continuous").save(tmp_path / "model")
    model = Synthesizer.load(tmp_path / "model", quiet=True, compute={"device": device}, sampler={"method": method})
    assert np.isfinite(sample_twice(model, 20)).all(axis=None)


def test_training_without_partial_rows(device, get_table, build_config):
    model = Synthesizer(build_config(device, partial_rows=0), quiet=True).fit(get_table("continuous"))
    assert np.isfinite(model.sample(20)).all(axis=None)


@pytest.mark.parametrize(
    ("table_name", "conditions", "query"),
    [
        ("mixed", ["sex=F", "weight>=90"], "sex == 'F' and weight >= 90"),
        ("categorical", ["complaint=fever"], "complaint == 'fever'"),
        ("continuous", ["x>=0.5"], "x >= 0.5"),
        ("visits", ["sex=F"], "sex == 'F'"),
    ],
)
def test_rows_meet_the_conditions(device, get_model, table_name, conditions, query):
    sample = sample_twice(get_model(device, table_name), 40, where=conditions)
    assert len(sample.query(query)) == 40


def test_balance_gives_equal_counts(device, get_model):
    sample = sample_twice(get_model(device, "categorical"), 40, balance="sex")
    assert sample["sex"].value_counts().to_dict() == {"F": 20, "M": 20}


@pytest.mark.parametrize("row_count", [1, 20])
@pytest.mark.parametrize(
    ("table_name", "columns"),
    [
        ("mixed", ["sex"]),
        ("mixed", ["sex", "weight"]),
        ("mixed", ["primary", "secondary", "age", "weight"]),
        ("categorical", ["sex"]),
        ("continuous", ["x"]),
        ("visits", ["sex", "stage"]),
    ],
)
def test_observed_cells_are_preserved(device, get_model, get_table, table_name, columns, row_count):
    observed = get_table(table_name)[columns].head(row_count)
    sample = get_model(device, table_name).sample(given=observed)
    pd.testing.assert_frame_equal(sample[columns], observed)
    assert list(sample) == list(get_table(table_name))


@pytest.mark.parametrize("best_guess", [False, True])
def test_imputation_fills_only_missing_cells(device, get_model, get_table, best_guess):
    table = get_table("mixed").head(20)
    model = get_model(device, "mixed")
    imputed = model.impute(table, columns=["cost"], best_guess=best_guess)
    assert table["cost"].isna().any()
    assert imputed["cost"].notna().all()
    pd.testing.assert_frame_equal(imputed.assign(cost=imputed["cost"].where(table["cost"].notna())), table)


@pytest.mark.parametrize(("table_name", "preset"), RESUME_CASES)
def test_resumed_fit_repeats_the_weights(
    device, get_model, get_table, build_config, interrupt_training, table_name, preset
):
    checkpoint = interrupt_training(device, table_name, preset)
    resumed = Synthesizer(build_config(device, preset), quiet=True)
    resumed.fit(get_table(table_name), checkpoint=checkpoint, resume=True)
    assert resumed.artifact.serialized_weights == get_model(device, table_name, preset).artifact.serialized_weights


def test_streamed_table_is_learned(device, get_table, build_config, tmp_path):
    table = get_table("categorical")
    table.to_parquet(tmp_path / "table.parquet")
    model = Synthesizer(build_config(device, max_cells_in_memory=1000), quiet=True).fit(tmp_path / "table.parquet")
    assert set(model.sample(200)["complaint"]) == set(table["complaint"])


def test_time_limit_ends_training(device, get_table, build_config):
    stage_config = {"steps": 10**7}
    config = build_config(device, "medgan", autoencoder=stage_config, gan=stage_config, max_minutes=0.001)
    assert len(Synthesizer(config, quiet=True).fit(get_table("categorical")).sample(5)) == 5


@pytest.mark.parametrize(("table_name", "preset"), CASES)
def test_seed_repeats_the_weights(cuda_device, get_model, get_table, build_config, table_name, preset):
    repeated = Synthesizer(build_config(cuda_device, preset), quiet=True).fit(get_table(table_name))
    assert (
        repeated.artifact.serialized_weights == get_model(cuda_device, table_name, preset).artifact.serialized_weights
    )


@pytest.mark.parametrize(("table_name", "preset"), [*RESUME_CASES, ("visits", "default")])
def test_saved_model_samples_similarly_on_another_device(cuda_device, get_model, tmp_path, table_name, preset):
    for training_device in ("cpu", cuda_device):
        directory = tmp_path / training_device
        get_model(training_device, table_name, preset).save(directory)
        models = [Synthesizer.load(directory, quiet=True, compute={"device": name}) for name in ("cpu", cuda_device)]
        expected, actual = (model.sample(200, seed=1, one_row_per_patient=True).map(str) for model in models)
        assert (expected == actual).to_numpy().mean() > 0.9  # Rounding differs between devices.


@pytest.mark.parametrize("starts_on_cpu", [False, True])
@pytest.mark.parametrize(("table_name", "preset"), RESUME_CASES)
def test_fit_resumes_on_another_device(
    cuda_device, get_table, build_config, interrupt_training, table_name, preset, starts_on_cpu
):
    checkpoint = interrupt_training("cpu" if starts_on_cpu else cuda_device, table_name, preset)
    resumed = Synthesizer(build_config(cuda_device if starts_on_cpu else "cpu", preset), quiet=True)
    resumed.fit(get_table(table_name), checkpoint=checkpoint, resume=True)
    assert len(resumed.sample(20)) == 20
