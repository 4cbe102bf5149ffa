"""`run` resamples copies of unique real records, and identifies the file that it tested."""

import hashlib
import json
from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from scoehr import Synthesizer, __version__
from scoehr.datasets.simulated import simulate_emergency_visits
from scoehr.io.partitions import PartitionedTable
from scoehr.metrics.data.context import EvaluationContext
from scoehr.release.record_copies import UniqueRecords, sample_without_copies
from scoehr.serialization.artifact import PrivacyVerdict
from scoehr.workflows import run
from tiny import TINY

COHORT = simulate_emergency_visits(1500)


def find_unique_records(real, schema=None):
    return UniqueRecords.from_context(
        EvaluationContext.from_data(PartitionedTable.from_data(real), real[:1000], real[1000:], schema)
    )


def run_with_copies(tmp_path, monkeypatch, copy_count):
    """Run with a sampler whose first rows are real records with newly generated identifiers."""
    COHORT.to_csv(tmp_path / "data.csv", index=False)
    real = run.load_table(tmp_path / "data.csv")
    sample_table = run._sample_table

    def sample_with_copies(synthesizer, row_count):
        sample = sample_table(synthesizer, row_count)
        copies = real[:copy_count].set_column(0, "patient_id", sample["patient_id"][:copy_count])
        return pa.concat_tables([copies.cast(sample.schema), sample[copy_count:]])

    monkeypatch.setattr(run, "_sample_table", sample_with_copies)
    return run.run_pipeline(Synthesizer(TINY, quiet=True), tmp_path / "data.csv", tmp_path / "out").evaluation


def test_run_resamples_copies_and_reports_file_hash(scoehr, tmp_path, monkeypatch):
    result = run_with_copies(tmp_path, monkeypatch, 6)
    path = tmp_path / "out/release/synthetic.csv"
    released = pd.read_csv(path)
    assert result.metrics["resampled_rows"] == 6
    assert len(released) == released["patient_id"].nunique() == len(COHORT)
    assert released.merge(pd.read_csv(tmp_path / "data.csv").drop(columns="patient_id")).empty

    sha256 = hashlib.sha256(path.read_bytes()).hexdigest()
    report = (tmp_path / "out/release/report.html").read_text()
    assert all(text in report for text in (sha256, f"ScoEHR {__version__}", datetime.now(UTC).date().isoformat()))
    message = scoehr("sample", tmp_path / "out/model", "--rows", 5, "--out", tmp_path / "more.csv").out
    assert "This output was not tested" in message
    assert sha256 in message


def test_resampling_does_not_hide_memorization(tmp_path, monkeypatch):
    result = run_with_copies(tmp_path, monkeypatch, 300)
    assert result.privacy_flagged is True
    assert not (tmp_path / "out/release").exists()
    assert json.loads((tmp_path / "out/metrics.json").read_text())["privacy"]["tests"]["unique_copies"]["flagged"]


def test_training_and_holdout_records_are_excluded():
    assert find_unique_records(COHORT).find_copies(pa.Table.from_pandas(COHORT))[1].all()


def test_low_dimensional_table_is_not_resampled():
    real = COHORT[["age", "sex", "triage", "admitted"]]
    assert (~real.duplicated(keep=False)).sum() > 100
    assert not find_unique_records(real).find_copies(pa.Table.from_pandas(real))[1].any()


def test_whole_patients_are_resampled():
    real = COHORT.assign(patient_id=np.arange(1500) // 3)
    records = find_unique_records(real, {"patient_key": "patient_id"})
    sample = real.assign(systolic=real["systolic"] + np.where(real.index == 4, 0, 0.5))
    resampled = sample_without_copies(records, lambda row_count: pa.Table.from_pandas(sample[:row_count]), 30, 3)
    assert resampled["patient_id"].to_pylist() == np.repeat([0, *range(2, 11)], 3).tolist()


@pytest.mark.parametrize("flagged", [False, None])
def test_stored_verdict_refers_to_tested_sample(flagged):
    verdict = PrivacyVerdict(flagged=flagged, text="No leak found: the synthetic table passed all 10 privacy tests.")
    message = verdict.describe_new_sample()
    assert message.startswith("This output was not tested")
    assert "ran only on the sample drawn when the model was trained" in message
    assert "the synthetic table passed" not in message
