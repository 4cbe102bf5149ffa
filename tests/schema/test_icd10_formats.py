"""ICD-10 codes with dual-coding suffixes or two-letter categories."""

import numpy as np
import pyarrow as pa
import pytest

from scoehr.datasets.code_pivot import prepare_codes

CODES = ["QA0.0101", "A17.0+", "G01*", "E11.30†", "U69.00!", "I10"]


def test_code_column_preserves_dual_coding_suffixes(fit_table):
    fitted = fit_table({"finding": np.tile(CODES, 50)})
    assert fitted.schema.columns["finding"].kind == "code"
    assert set(fitted.decode_training_rows().finding) == set(CODES)


def test_code_list_preserves_dual_coding_suffixes(fit_table):
    rng = np.random.default_rng(0)
    fitted = fit_table(
        {"diagnoses": [" ".join(rng.choice(CODES, rng.integers(1, 4), replace=False)) for _ in range(600)]}
    )
    assert fitted.schema.columns["diagnoses"].kind == "code_list"
    assert set(fitted.decode_training_rows().diagnoses.str.split().explode()) == set(CODES)


@pytest.mark.parametrize("code_system", [None, "icd10"])
def test_prepare_codes_groups_suffixed_codes(code_system):
    table = prepare_codes(pa.table({"patient_id": range(6), "icd_code": CODES}), code_system=code_system).table
    assert table.column_names[1:] == [f"icd10_{group}" for group in ("A17", "E11", "G01", "I10", "QA0", "U69")]
