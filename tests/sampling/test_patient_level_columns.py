"""A patient-level value is the same in all of a patient's generated or imputed rows."""

import numpy as np
import pandas as pd
import pytest

from scoehr import Synthesizer
from scoehr.sampling.imputation import imputation_sampler
from tiny import TINY


@pytest.fixture(scope="module")
def visits():
    rng = np.random.default_rng(0)
    patient_indices = np.repeat(np.arange(200), 4)
    blood_group = pd.Series(rng.choice(["A", "B", "AB", "O"], 200)[patient_indices])
    return pd.DataFrame(
        {
            "patient_id": patient_indices + 1,
            "sex": rng.choice(["F", "M"], 200)[patient_indices],
            "blood_group": blood_group.where(rng.random(800) < 0.6),
            "pulse": rng.normal(80, 9, 800).round(1),
        }
    )


@pytest.fixture(scope="module")
def synthesizer(visits):
    return Synthesizer(TINY, quiet=True).fit(visits)


def test_nullable_static_column_has_one_value_per_patient(synthesizer):
    synthetic = synthesizer.sample(patients=400, seed=0)
    assert synthetic.groupby("patient_id").blood_group.nunique().max() == 1
    assert synthetic.blood_group.notna().mean() == pytest.approx(0.6, abs=0.05)


@pytest.mark.parametrize("options", [{}, {"best_guess": True}], ids=["sample", "best_guess"])
def test_imputation_copies_static_values_between_visits(synthesizer, visits, options):
    partial_table = visits.head(120).assign(sex=visits.sex.where(visits.index % 4 == 2))
    imputed = synthesizer.impute(partial_table, seed=0, **options)
    assert imputed.sex.tolist() == visits.sex.head(120).tolist()
    assert (imputed.groupby("patient_id").blood_group.nunique() == 1).all()


def test_static_value_is_sampled_once_across_micro_batches(synthesizer, visits, monkeypatch):
    monkeypatch.setattr(imputation_sampler, "MICRO_BATCH_SIZE", 150)
    partial_table = visits.assign(sex=visits.sex.where(visits.patient_id > 100)).sample(frac=1, random_state=0)
    imputed = synthesizer.impute(partial_table, draws=2, seed=0)
    assert (imputed.groupby(["imputation", "patient_id"]).sex.nunique() == 1).all()
    assert (imputed.groupby("patient_id").sex.nunique() == 2).any()
    completed = synthesizer.sample(given=partial_table[["patient_id", "pulse"]], seed=0)
    assert (completed.groupby("patient_id").sex.nunique() == 1).all()
