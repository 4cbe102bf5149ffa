"""Longitudinal metrics and membership inference on visit sequences."""

import numpy as np
import pandas as pd
import pytest

from scoehr import evaluate
from scoehr.datasets.simulated import simulate_clinic_visits
from scoehr.io.partitions import PartitionedTable
from scoehr.metrics import suite
from scoehr.metrics.data.context import EvaluationContext
from scoehr.metrics.sequences import PAIR_DETECTION_TITLE


def simulate_disjoint_cohort(seed):
    visits = simulate_clinic_visits(300, seed)
    return visits.assign(patient_id=visits.patient_id + 1000 * seed)


TRAIN = simulate_disjoint_cohort(0)
HOLDOUT = simulate_disjoint_cohort(1)
INDEPENDENT = simulate_disjoint_cohort(2)


@pytest.fixture(scope="module")
def independent_result():
    return evaluate(INDEPENDENT, train=TRAIN, holdout=HOLDOUT)


def get_sequence_metrics(result, group="synthetic"):
    return {entry["title"]: entry[group].get("value") for entry in result.metrics["histories"]}


def test_pair_detection_separates_only_shuffled_visits(independent_result):
    assert get_sequence_metrics(independent_result)[PAIR_DETECTION_TITLE] < 0.6
    assert get_sequence_metrics(independent_result, "shuffled")[PAIR_DETECTION_TITLE] > 0.9


def test_independent_sequences_are_not_flagged(independent_result):
    assert not independent_result.privacy_flagged
    assert "undefined" not in independent_result.metrics["privacy"]["tests"]["whole_histories"]


def test_sequence_metrics_match_pandas(independent_result):
    metrics = get_sequence_metrics(independent_result)
    earlier_visits = INDEPENDENT.groupby("patient_id").shift().dropna()
    later_visits = INDEPENDENT.loc[earlier_visits.index]
    interval_days = (pd.to_datetime(later_visits.admitted) - pd.to_datetime(earlier_visits.admitted)).dt.days
    is_recurring = [
        code in later_codes.split(";")
        for earlier_codes, later_codes in zip(earlier_visits.diagnoses, later_visits.diagnoses, strict=True)
        for code in earlier_codes.split(";")
    ]
    single_visit_fraction = (INDEPENDENT.groupby("patient_id").size() == 1).mean()
    assert metrics["Patients with one visit"] == pytest.approx(single_visit_fraction, abs=1e-5)
    assert metrics["Days between visits, median"] == pytest.approx(interval_days.median(), abs=1)
    assert metrics["Codes that recur at the next visit: diagnoses"] == pytest.approx(np.mean(is_recurring), abs=1e-5)
    for group, expected_rate in (("synthetic", 1), ("real", 1), ("shuffled", 0.5)):
        unchanged_rate = get_sequence_metrics(independent_result, group)["Unchanged at the next visit: sex"]
        assert unchanged_rate == pytest.approx(expected_rate, abs=0.1)


def test_report_includes_sequence_metrics(independent_result, tmp_path):
    independent_result.write_report(tmp_path / "report.html")
    html = (tmp_path / "report.html").read_text()
    assert "Days between visits, median" in html
    assert "Membership by whole history" in html


def test_table_without_patient_key_gets_note():
    result = evaluate(INDEPENDENT.drop(columns="patient_id"), train=TRAIN, holdout=HOLDOUT, privacy_tests=False)
    metrics = get_sequence_metrics(result)
    assert metrics[PAIR_DETECTION_TITLE] is None
    assert metrics["Visits per patient"] == 1
    assert any("no synthetic patient has a second" in note for note in result.metrics["notes"])


def test_perturbed_sequence_copies_are_flagged():
    rng = np.random.default_rng(0)
    copies = TRAIN.assign(patient_id=TRAIN.patient_id + 10**6)
    for name in ("age", "egfr", "diagnoses", "stage"):
        is_unchanged = rng.random(len(copies)) > 0.3
        copies[name] = copies[name].where(is_unchanged, rng.permutation(copies[name]))
    source = PartitionedTable.from_data(copies)
    results = suite.compute_privacy_metrics(source, EvaluationContext.from_data(source, TRAIN, HOLDOUT))
    assert results["tests"]["whole_histories"]["flagged"]
