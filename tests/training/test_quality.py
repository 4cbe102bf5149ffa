"""The default model, trained briefly, against the simulated cohort's known dependences."""

import numpy as np
import pandas as pd
import pytest

from scoehr import Synthesizer
from scoehr.datasets.simulated import simulate_emergency_visits


@pytest.fixture(scope="module")
def tables():
    real = simulate_emergency_visits(3000)
    return real, Synthesizer(quiet=True, autoencoder={"steps": 300}, score={"steps": 500}).fit(real).sample(6000)


@pytest.mark.parametrize(
    "pair",
    [
        ("age", "systolic"),
        ("age", "hypertension"),
        ("triage", "admitted"),
        ("heart_rate", "lactate"),
        ("diabetes", "prior_visits"),
    ],
)
def test_correlations_are_preserved(tables, pair):
    real, synthetic = (table[pair[0]].corr(table[pair[1]]) for table in tables)
    assert abs(real) > 0.25
    assert synthetic == pytest.approx(real, abs=0.12)


def test_constraints_are_satisfied(tables):
    synthetic = tables[1]
    assert (synthetic["arrived"] <= synthetic["left"]).all()
    assert (synthetic["lactate"].notna() == (synthetic["lactate_tested"] == 1)).all()
    assert not synthetic.query("sex == 'M'")["pregnant"].any()


def test_spurious_correlations_of_small_table_are_shrunk():
    rng = np.random.default_rng(0)
    real = pd.DataFrame(rng.random((600, 100)) < 0.2).add_prefix("flag_")
    synthetic = Synthesizer(quiet=True).fit(real).sample(8000)
    real_correlations, synthetic_correlations = (
        table.corr().to_numpy()[np.triu_indices(100, 1)] for table in (real, synthetic)
    )
    assert (
        np.polyfit(real_correlations, synthetic_correlations, 1)[0] < 0.31
    )  # 0.34 with the regularization of a large table.
