"""Tests of conditions, imputation and database releases with a concatenation, whose rare results are not stored."""

import numpy as np
import pandas as pd
import pytest

from scoehr import Synthesizer, run
from tiny import TINY

rng = np.random.default_rng(0)
REAL = pd.DataFrame({"sbp": rng.normal(130, 18, 400), "dbp": rng.normal(80, 10, 400)}).round().astype(int)
REAL["bp"] = REAL.sbp.astype(str) + "/" + REAL.dbp.astype(str)


@pytest.fixture(scope="module")
def synthesizer():
    return Synthesizer(TINY, quiet=True, seed=0).fit(REAL)


@pytest.mark.parametrize("condition", ["bp is not missing", "bp=(rare)"])
def test_condition_accepts_rare_results(synthesizer, condition):
    synthetic = synthesizer.sample(200, where=[condition])
    assert (synthetic.bp == synthetic.sbp.astype(str) + "/" + synthetic.dbp.astype(str)).all()
    assert synthetic.bp.nunique() > 100


def test_missing_concatenation_is_imputed_from_its_parts(synthesizer):
    partial = REAL[:20].assign(bp=REAL.bp[:10])
    assert synthesizer.impute(partial).bp.tolist() == REAL.bp[:20].tolist()


def test_database_with_a_concatenation_is_released():
    patients = pd.DataFrame({"patient_id": 1000 + np.arange(200), "sex": np.tile(["F", "M"], 100)})
    vitals = REAL.assign(patient_id=np.repeat(patients.patient_id.to_numpy(), 2))
    synthetic = run({"patients": patients, "vitals": vitals}, config=TINY, quiet=True, seed=0).synthetic["vitals"]
    assert (synthetic.bp == synthetic.sbp.astype(str) + "/" + synthetic.dbp.astype(str)).all()
    assert synthetic.bp.map(REAL.bp.value_counts()).eq(1).any()
