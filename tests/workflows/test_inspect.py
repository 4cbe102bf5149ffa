"""Tests of `scoehr inspect`."""

import pandas as pd
import pytest

from scoehr.io.loading import ReadOptions
from scoehr.workflows.inspect import inspect_table


def test_preprocessing_error_becomes_note():
    inspection = inspect_table(pd.DataFrame({"age": [40, 51] * 3, "sex": ["F", "M"] * 3}), None, ReadOptions())
    assert list(inspection.schema.columns) == ["age", "sex"]
    assert inspection.modified_fractions == {}
    assert inspection.notes[0].startswith("This table cannot be learned")


@pytest.mark.parametrize("visit_count", [1, 3])
def test_patients_are_counted_by_declared_key(visit_count):
    frame = pd.DataFrame({"mrn": [*range(60)] * visit_count, "sex": ["F", "M"] * 30 * visit_count})
    assert inspect_table(frame, {"patient_key": "mrn"}, ReadOptions()).patient_description == "60 patients by 'mrn'"


def test_piped_output_keeps_column_names_literal(scoehr, tmp_path):
    name = "[bold]dose[/bold] :pill: " + "of the drug " * 20 + "[mg]"
    pd.DataFrame({name: range(100), "sex": ["F", "M"] * 50}).to_csv(tmp_path / "in.csv", index=False)
    assert f"\n{name}  " in scoehr("inspect", tmp_path / "in.csv").out
