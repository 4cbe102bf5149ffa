"""The public `evaluate` API and command."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest

from scoehr.common.errors import ScoehrError
from scoehr.datasets.simulated import simulate_emergency_visits
from scoehr.evaluation import evaluate, paper_scores, quality, validate_target
from scoehr.io import partitions
from scoehr.schema.table_schema import Schema

COHORT = simulate_emergency_visits(1300)
TRAIN = COHORT[:500]
HOLDOUT = COHORT[500:800]
INDEPENDENT = COHORT[800:]
"""Other patients from the same distribution, which is what an ideal generator would produce."""
REAL_TABLES = {"train": TRAIN, "holdout": HOLDOUT}


@pytest.fixture(scope="module")
def result_with_target():
    return evaluate(INDEPENDENT, **REAL_TABLES, target="admitted", covariates=["age", "diabetes"])


@pytest.fixture(scope="module")
def metrics_without_target():
    return evaluate(INDEPENDENT, **REAL_TABLES).metrics


def test_independent_sample_scores_like_real_baseline(result_with_target):
    assert result_with_target.privacy_flagged is False
    assert result_with_target.verdict.startswith("No leak found")
    for name in ("detection", "prediction", "pcd"):
        metric = result_with_target.metrics["utility"][name]
        distance_to_real = abs(metric["synthetic"]["value"] - metric["real"]["value"])
        distance_to_shuffled = abs(metric["synthetic"]["value"] - metric["shuffled"]["value"])
        assert distance_to_real < distance_to_shuffled / 2
    assert "sets of 300" in result_with_target.format_summary()


def test_paper_scores_match_full_evaluation(result_with_target):
    paper_metrics = paper_scores(INDEPENDENT, **REAL_TABLES, target="admitted")
    full_metrics = result_with_target.metrics
    metric_names = ("log_cluster", "sra", "pcd", "dimension", "detection")
    assert paper_metrics["utility"] == {name: full_metrics["utility"][name] for name in metric_names}
    assert paper_metrics["probabilities"] == full_metrics["probabilities"]


def test_metrics_ignore_index_column_order_and_dtypes(metrics_without_target):
    def reverse_columns_and_index(frame):
        return frame[frame.columns[::-1]].set_index(np.arange(len(frame))[::-1])

    retyped = INDEPENDENT.astype({"diabetes": bool, "admitted": float, "sex": "category", "age": str})
    result = evaluate(reverse_columns_and_index(retyped), train=reverse_columns_and_index(TRAIN), holdout=HOLDOUT)
    for section in ("utility", "privacy", "columns", "pairs"):
        assert result.metrics[section] == metrics_without_target[section]


def test_streamed_shards_match_in_memory_metrics(metrics_without_target, tmp_path, monkeypatch):
    def map_with_pickling(function, items):
        return [pickle.loads(pickle.dumps(function))(pickle.loads(pickle.dumps(item))) for item in items]

    for start in (0, 300):
        INDEPENDENT[start : start + 300].to_parquet(tmp_path / f"part-{start:03}.parquet", row_group_size=150)
    monkeypatch.setattr(partitions, "STREAMING_ROW_THRESHOLD", 0)
    monkeypatch.setattr(partitions, "BLOCK_ROW_COUNT", 100)
    assert len(partitions.PartitionedTable.from_data(tmp_path).partitions) == 4
    metrics = evaluate(tmp_path, **REAL_TABLES, mapper=map_with_pickling).metrics
    assert metrics | {"provenance": None} == metrics_without_target | {"provenance": None}


def test_streamed_directory_keeps_partition_column(tmp_path, monkeypatch):
    INDEPENDENT.to_parquet(tmp_path, partition_cols=["sex"], index=False)
    monkeypatch.setattr(partitions, "STREAMING_ROW_THRESHOLD", 0)
    source = partitions.PartitionedTable.from_data(tmp_path)
    tables = [table for partition in source.partitions for table in partition.iterate_tables()]
    assert [value for table in tables for value in table["sex"].to_pylist()] == sorted(INDEPENDENT["sex"])


def test_undefined_metric_reports_reason(metrics_without_target):
    assert metrics_without_target["utility"]["sra"]["synthetic"] == {"undefined": "it needs a --target"}
    assert metrics_without_target["utility"]["regression"] == {"undefined": "it needs a --target"}


def test_corrupted_columns_pair_and_constraint_rank_first():
    constraint = {"rule": "order", "columns": ["arrived", "left"]}
    corrupted = INDEPENDENT.assign(systolic=INDEPENDENT["systolic"] + 30, left=INDEPENDENT["left"].to_numpy()[::-1])
    corrupted = pd.concat([corrupted, corrupted]).drop(columns="triage").assign(extra=1)
    corrupted["complaint"] = corrupted["complaint"].str.upper()
    result = evaluate(corrupted, **REAL_TABLES, schema=Schema(rules=[constraint]), privacy_tests=False)
    metrics = result.metrics
    assert [column["name"] for column in metrics["columns"][:2]] == ["complaint", "systolic"]
    assert metrics["pairs"][0]["names"] == ["arrived", "left"]
    assert metrics["pairs"][0]["train"] == pytest.approx(1, abs=0.01)
    assert metrics["rules"][0]["synthetic"] == (corrupted["left"] < corrupted["arrived"]).mean()
    assert metrics["rules"][0]["real"] == 0
    assert result.privacy_flagged is None
    assert "not assessed" in result.verdict
    summary = result.format_summary()
    for expected_text in ("too narrow", "format in 'complaint'", "'triage'", "'extra'"):
        assert expected_text in summary


@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame({"only": [1.5, 2.5, 3.5, None] * 30}),
        pd.DataFrame({"empty": [None] * 120, "constant": "a", "number": 7}),
        simulate_emergency_visits(9),
    ],
    ids=["one column", "empty and constant", "three rows"],
)
def test_degenerate_tables_produce_inconclusive_report(frame, tmp_path):
    result = evaluate(frame[::3], train=frame[1::3], holdout=frame[2::3])
    result.write_metrics(tmp_path / "metrics.json")
    result.write_report(tmp_path / "report.html")
    assert result.verdict.startswith("Too few patients to tell")


@pytest.mark.parametrize(
    ("target", "covariates", "expected_message"),
    [
        ("admited", [], "Did you mean 'admitted'"),
        ("complaint=nothing", [], "matches no patient"),
        ("systolic=high", [], "matches no patient"),
        ("patient_id=1", [], "withheld"),
        ("admitted", ["admitted"], "cannot be a covariate"),
        ("admitted", ["weight"], "--covariates names the column 'weight'"),
        (None, ["age"], "needs a --target"),
    ],
)
def test_validate_target_rejects_invalid_arguments(target, covariates, expected_message):
    with pytest.raises(ScoehrError, match=expected_message):
        validate_target(TRAIN, None, target, covariates)


@pytest.mark.parametrize(
    ("target", "time", "covariates", "expected_message"),
    [
        (None, "age", [], "--time needs a --target"),
        ("admitted", "agee", [], "--time names the column 'agee'"),
        ("admitted", "complaint", [], "must be a numeric column of durations"),
        ("age", "age", [], "must be the event indicator"),
        ("systolic", "age", [], "does not have two values"),
        ("admitted", "age", ["age"], "is the follow-up time, so it cannot be a covariate"),
    ],
)
def test_validate_target_rejects_invalid_time(target, time, covariates, expected_message):
    with pytest.raises(ScoehrError, match=expected_message):
        validate_target(TRAIN, None, target, covariates, time=time)


def test_multiclass_target_defaults_to_most_frequent_class():
    frame = pd.DataFrame({"readmitted": ["<30", "NO", "NO", "NO", ">30", ">30"] * 20, "x": [0, 1] * 60})
    metrics = evaluate(frame, train=frame, holdout=frame, target="readmitted", privacy_tests=False).metrics
    assert "readmitted = NO" in str(metrics)


def test_target_expression_may_contain_equals_signs():
    frame = pd.DataFrame({"bmi>=30": ["<=30", ">30", "NO"] * 20, "x": [0, 1] * 30, "stage": [0, 1, 2] * 20})
    for target, expected_name in (("bmi>=30=<=30", "bmi>=30 = <=30"), ("stage=2", "stage = 2")):
        assert evaluate(frame, train=frame, holdout=frame[:9], target=target).metrics["target"] == expected_name


def test_quality_penalizes_shuffling_and_detects_memorization():
    rng = np.random.default_rng(0)
    shuffled = INDEPENDENT.apply(lambda column: rng.permutation(column.to_numpy()))
    independent_quality = quality(INDEPENDENT, train=TRAIN, validation=HOLDOUT)
    shuffled_quality = quality(shuffled, train=TRAIN, validation=HOLDOUT)
    copy_quality = quality(TRAIN, train=TRAIN, validation=HOLDOUT)
    assert independent_quality.score + 0.2 < shuffled_quality.score
    assert independent_quality.memorises is False
    assert shuffled_quality.memorises is False
    assert copy_quality.memorises is True


def test_command_writes_outputs_without_overwriting(scoehr, tmp_path):
    for name, frame in REAL_TABLES.items():
        frame.to_csv(tmp_path / f"{name}.csv", index=False)
    TRAIN.to_parquet(tmp_path / "copy.parquet")
    arguments = ["evaluate", tmp_path / "copy.parquet", "--out", tmp_path / "out"]
    arguments += ["--train", tmp_path / "train.csv", "--holdout", tmp_path / "holdout.csv"]
    command_result = scoehr(*arguments)
    assert command_result.code == 0
    assert "Do not release" in command_result.out
    metrics = json.loads((tmp_path / "out/metrics.json").read_text())
    assert metrics["privacy_flagged"] is True
    assert metrics["privacy"]["tests"]["unique_copies"]["attack"] == 1
    assert metrics["provenance"]["data_sha256"] in (tmp_path / "out/report.html").read_text()
    assert "--overwrite" in scoehr(*arguments).err
