"""Pairwise and count calibration. The model is effectively untrained, so only calibration can create dependences."""

import numpy as np
import pandas as pd
import pytest
import torch

from scoehr import Synthesizer
from scoehr.config.features import FeatureSpec
from scoehr.models.latent_diffusion.count_bias import CountBias
from scoehr.models.latent_diffusion.token_index import TokenIndex
from scoehr.training.calibration.counts import FlagGroupMatcher

ROW_COUNT = 12_000
UNTRAINED_AUTOENCODER = {"steps": 280, "learning_rate": 1e-9, "width": 8, "memory": 8, "batch_size": 8}


@pytest.fixture(scope="module")
def tables():
    rng = np.random.default_rng(0)
    real = pd.DataFrame(
        {"sex": rng.choice(["F", "M"], ROW_COUNT), "creatinine": rng.lognormal(size=ROW_COUNT).round(4)}
    )
    real["dialysis"] = rng.random(ROW_COUNT) < np.where(real["creatinine"] > 2.63, 0.5, 0.05)
    for name in ("ward", "clinic"):  # High-cardinality columns.
        real[name] = rng.choice([f"unit {index}" for index in range(120)], ROW_COUNT)
    real.loc[rng.random(ROW_COUNT) < np.where(real["sex"] == "M", 0.1, 0.002), "ward"] = "urology"
    real.loc[rng.random(ROW_COUNT) < np.where(real["ward"] == "urology", 0.5, 0.01), "clinic"] = "stones"
    for name, first_row in (("rash", 0), ("gout", 32)):  # Eight patients have both.
        real[name] = real.index.isin(range(first_row, first_row + 40))
    weights = 1 / np.arange(3, 43)
    complaints = rng.choice(40, (2, ROW_COUNT), p=weights / weights.sum())
    complaints[1, rng.random(ROW_COUNT) < 0.9] = -1
    real = real.assign(**{f"cc_{index}": (complaints == index).any(0) for index in range(40)})
    has_medications = rng.random(ROW_COUNT) < 0.3
    real = real.assign(**{f"meds_{index}": rng.poisson(0.8 * has_medications) for index in range(12)})
    is_ill = rng.random(ROW_COUNT) < 0.5
    real = real.assign(**{name: (rng.random(ROW_COUNT) < 0.2 * is_ill).astype(int) for name in "abcdefghijklmnopq"})
    return real, Synthesizer(quiet=True, autoencoder=UNTRAINED_AUTOENCODER, score={"steps": 1}).fit(real).sample(60_000)


@pytest.mark.parametrize(
    ("condition", "outcome"),
    [
        ("ward == 'urology'", "sex == 'M'"),
        ("ward == 'urology'", "clinic == 'stones'"),
        ("creatinine > 2.63", "dialysis"),
    ],
)
def test_strong_pairs_match_real_rates(tables, condition, outcome):
    real, synthetic = (table.query(condition).eval(outcome).mean() for table in tables)
    assert synthetic == pytest.approx(real, abs=0.08)
    assert tables[1].eval(outcome).mean() == pytest.approx(tables[0].eval(outcome).mean(), rel=0.1)


@pytest.mark.parametrize(
    "group_pattern", ["^cc_", "^meds_", "^.$"], ids=["mutually exclusive", "counts", "no common prefix"]
)
def test_flag_counts_match_real_distribution(tables, group_pattern):
    counts = (table.filter(regex=group_pattern).astype(bool).sum(axis=1).clip(upper=8) for table in tables)
    real, synthetic = (np.bincount(count, minlength=9) / len(count) for count in counts)
    assert synthetic == pytest.approx(real, abs=0.03)


@pytest.mark.parametrize(("patient_count", "is_raised"), [(9, False), (10, True)])
def test_positive_count_bias_requires_minimum_support(patient_count, is_raised):
    feature_spec = FeatureSpec.from_token_frequencies([[0.9, 0.1]] * 6, []).model_copy(
        update={"flag_groups": [list(range(6))]}
    )
    count_bias = CountBias(feature_spec)
    real = torch.zeros(100, 6, dtype=torch.int32)
    generated = torch.ones(100, 6).int()
    real[:patient_count] = 1
    FlagGroupMatcher(count_bias, list(range(6)), TokenIndex(feature_spec), real).update_biases(
        generated, torch.full((6, 100), 0.1), 1
    )
    assert (count_bias.logit_biases[5, 5] > 0) == is_raised


def test_pair_below_minimum_support_is_not_learned(tables):
    real, synthetic = (table.query("rash")["gout"].mean() for table in tables)
    assert real == 0.2
    assert synthetic < 0.03
