"""Attenuated and inflated tables are called so, and samples of real patients are not."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from effect_tables import COVARIATES, create_analysis, encode_frames, simulate_trial
from scoehr.evaluation import evaluate
from scoehr.metrics.data.encoded_table import UndefinedMetricError
from scoehr.metrics.utility.attenuation import compute_table_attenuation
from scoehr.metrics.utility.regression import compare_regressions
from scoehr.report.effects import describe_effects


def simulate_weak_associations(row_count, seed, correlation=0.12):
    """Return 20 columns, each correlated with the preceding one. Weak associations have the worst winner's curse."""
    lags = np.abs(np.subtract.outer(range(20), range(20)))
    values = np.random.default_rng(seed).multivariate_normal(np.zeros(20), correlation**lags, row_count)
    return pd.DataFrame(values.round(2)).add_prefix("lab_")


def compare_tables(train, synthetic, target="relapse"):
    analysis = create_analysis(train, target)
    return compare_regressions(analysis, analysis.covariate_indices, {"train": train, "synthetic": synthetic}, 5)


@pytest.mark.parametrize("generator", ["population", "bootstrap"])
def test_table_slope_is_unbiased_for_real_patients(generator):
    population, _ = encode_frames(simulate_weak_associations(30_000, 0), simulate_weak_associations(10, 1))
    rng = np.random.default_rng(0)
    results = []
    for _ in range(60):
        train, holdout, synthetic = map(population.take_rows, np.split(rng.permutation(30_000)[:2300], [1000, 1300]))
        if generator == "bootstrap":
            synthetic = replace(train.take_rows(rng.integers(1000, size=1000)), patient_ids=np.arange(1000))
        results.append(compute_table_attenuation(train, synthetic, holdout, rng))
    assert np.mean([result["value"] for result in results]) == pytest.approx(1, abs=0.05)
    assert sum(result["status"] in ("shrunken", "inflated") for result in results) <= 6


@pytest.mark.parametrize(("scale", "expected_status"), [(0.5, "shrunken"), (1, "preserved"), (1.5, "inflated")])
def test_slopes_recover_scale_of_coefficients(scale, expected_status):
    frames = [simulate_weak_associations(6000, seed, 0.12 * factor) for seed, factor in enumerate((1, 1, scale))]
    train, holdout, synthetic = encode_frames(*frames)
    table_result = compute_table_attenuation(train, synthetic, holdout, np.random.default_rng(0))
    train, _, synthetic = encode_frames(simulate_trial(8000, 0), simulate_trial(50, 1), simulate_trial(8000, 2, scale))
    for result in (table_result, compare_tables(train, synthetic)["attenuation"]):
        assert result["status"] == expected_status
        assert result["value"] == pytest.approx(scale, rel=0.15)
        assert result["low"] < scale < result["high"]


def test_model_slope_rarely_rejects_small_samples_of_real_patients():
    population, _ = encode_frames(simulate_trial(48_000, 0), simulate_trial(50, 1))
    samples = [population.take_rows(indices) for indices in np.arange(48_000).reshape(120, 400)]
    results = [compare_tables(*samples[index : index + 2])["attenuation"] for index in range(0, 120, 2)]
    assert sum("status" in result for result in results) > 50
    assert sum(result.get("status") in ("shrunken", "inflated") for result in results) <= 6


def test_strong_covariates_do_not_hide_shrunken_treatment_effect():
    frames = (simulate_trial(20_000, 0), simulate_trial(50, 1), simulate_trial(20_000, 2, treatment_scale=0.6))
    train, _, synthetic = encode_frames(*frames)
    regression = compare_tables(train, synthetic, "score")
    assert regression["attenuation"]["value"] > 0.9
    assert regression["attenuation"]["status"] == "inconclusive"
    metrics = {"target": "score", "utility": {"regression": regression, "attenuation": {"undefined": ""}}}
    finding = describe_effects(metrics)[-1]
    assert finding.is_warning
    assert "“arm = high, against control”" in finding.text.partition("more than sampling error")[2]


def test_independent_columns_have_no_slope():
    train, holdout, synthetic = encode_frames(*(simulate_weak_associations(600, seed, 0) for seed in range(3)))
    with pytest.raises(UndefinedMetricError, match="too weak"):
        compute_table_attenuation(train, synthetic, holdout, np.random.default_rng(0))


def test_summary_and_report_state_attenuation():
    result = evaluate(
        simulate_trial(1500, 2, scale=0.4),
        train=simulate_trial(1500, 0),
        holdout=simulate_trial(400, 1),
        target="died",
        time="days",
        covariates=COVARIATES,
        privacy_tests=False,
    )
    report = result.render_report()
    for text in (result.format_summary(), report[: report.index("<nav>")]):
        assert "Effects across the table are SHRUNKEN" in text
        assert "Effects in the Cox regression of “died = 1” are SHRUNKEN" in text
        assert "keep their size" not in text
    assert "Kaplan-Meier curves of the training" in report
