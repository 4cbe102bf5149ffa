"""Completion and imputation keep observed values, condition on them, and reproduce no training row."""

from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from scoehr import Synthesizer
from scoehr.common.errors import ScoehrError
from scoehr.datasets.simulated import simulate_emergency_visits
from scoehr.io.partitions import PartitionedTable
from scoehr.metrics.data.context import EvaluationContext
from scoehr.metrics.privacy.imputation_attack import measure_imputation_leakage
from scoehr.sampling.factory import complete_table
from scoehr.workflows.run import run_pipeline
from tiny import TINY


def test_given_values_condition_other_columns(trained_synthesizer, reference_table):
    partial_table = pd.DataFrame([{"heart_failure": 1}, {"complaint": "fever"}, {"age": 85}] * 400)
    completed = trained_synthesizer.sample(given=partial_table)
    for start, given_column, name in (
        (0, "heart_failure", "age"),
        (1, "complaint", "temperature"),
        (2, "age", "systolic"),
    ):
        expected = reference_table.loc[
            reference_table[given_column] == partial_table.loc[start, given_column], name
        ].mean()
        assert (completed[given_column][start::3] == partial_table.loc[start, given_column]).all()
        assert abs(completed[name][start::3].mean() - expected) < 0.3 * abs(reference_table[name].mean() - expected)


def test_constraints_propagate_from_derived_to_source_columns(undertrained_synthesizer, mixed_type_table):
    partial_table = pd.DataFrame([{"left": "2024-06-01", "pregnant": "yes"}, {"band": "old", "site": "Elsewhere"}] * 60)
    completed = undertrained_synthesizer.sample(
        given=partial_table.assign(pregnant=partial_table["pregnant"].map({"yes": 1}))
    )
    assert (
        list(completed) == list(mixed_type_table) and completed["pregnant"].dtype == mixed_type_table["pregnant"].dtype
    )
    assert len(completed[::2].query("arrived <= left == '2024-06-01' and sex == 'F'")) == 60
    assert len(completed[1::2].query("age >= 65 and site == 'Elsewhere'")) == 60


def test_imputation_changes_only_missing_values(undertrained_synthesizer, mixed_type_table):
    table = (
        mixed_type_table[:200]
        .assign(note="kept", age=mixed_type_table["age"][:200].astype("Int64"))
        .set_axis(range(500, 700))
    )
    table.loc[500, ["heart_rate", "site"]] = [999.25, "Unique"]
    is_masked = np.random.default_rng(0).random(table.shape) < 0.2
    is_masked[0] = False
    incomplete_table = table.mask(
        is_masked & table.columns.isin(["arrived", "age", "sex", "triage", "heart_rate", "site"])
    )
    imputed_table = undertrained_synthesizer.impute(incomplete_table)
    assert not imputed_table.isna().any(axis=None)
    pd.testing.assert_frame_equal(
        imputed_table.mask(incomplete_table.isna()), incomplete_table, check_categorical=False
    )
    assert not any(
        undertrained_synthesizer.schema.count_violations(
            pa.Table.from_pandas(imputed_table), pa.Table.from_pandas(mixed_type_table)
        )
    )


def test_value_required_missing_by_rule_stays_missing(trained_synthesizer, reference_table):
    table = reference_table[:300].assign(lactate=np.nan)
    assert (trained_synthesizer.impute(table)["lactate"].notna() == (table["lactate_tested"] == 1)).all()


def test_imputations_differ_and_point_estimate_reduces_error(trained_synthesizer, reference_table):
    table = reference_table[:300]
    incomplete_table = table.assign(temperature=np.nan)
    imputations = trained_synthesizer.impute(incomplete_table, draws=2)
    first, second = (group["temperature"] for _, group in imputations.groupby("imputation"))
    point_estimates = trained_synthesizer.impute(incomplete_table, best_guess=True)["temperature"]
    assert (first != second).mean() > 0.8 and (point_estimates == point_estimates.round(1)).all()
    assert (point_estimates - table["temperature"]).std() < 0.8 * min(
        table["temperature"].std(), (first - second).std() * 1.1
    )


def test_command_preserves_formatting_and_warns_of_real_records(scoehr, saved_model_path, tmp_path):
    (tmp_path / "in.csv").write_text("patient_id,age,sex,insured,heart_rate\n007,41.0,F,True,NA\n008,,M,,070\n")
    result = scoehr("impute", saved_model_path, tmp_path / "in.csv", "--out", tmp_path / "out.csv")
    assert result.code == 0 and "real records" in result.out
    _, first, second = (line.split(",") for line in (tmp_path / "out.csv").read_text().splitlines())
    assert first[:4] == ["007", "41.0", "F", "True"] and float(first[4]) > 0
    assert second[::2] == ["008", "M", "070"] and float(second[1]) >= 18 and second[3].lower() in ("true", "false")


def test_invalid_request_reports_reason(undertrained_synthesizer, mixed_type_table):
    for call, expected_message in (
        (partial(undertrained_synthesizer.sample, given=pd.DataFrame({"agee": [3]})), "Did you mean 'age'"),
        (partial(undertrained_synthesizer.sample, 5, given=mixed_type_table), "cannot be combined with --rows"),
        (partial(undertrained_synthesizer.impute, pd.DataFrame({"other": [1]})), "none of the model's columns"),
        (partial(undertrained_synthesizer.impute, mixed_type_table, draws=2, best_guess=True), "one point estimate"),
        (partial(undertrained_synthesizer.impute, mixed_type_table, columns=["patient_id"]), "is not modeled"),
    ):
        with pytest.raises(ScoehrError, match=expected_message):
            call()


def test_imputation_attack_detects_only_memorizing_model(trained_synthesizer, reference_table):
    train = pa.Table.from_pandas(simulate_emergency_visits(12_000)[list(reference_table)])
    context = EvaluationContext.from_data(
        PartitionedTable.from_data(train), train, reference_table[:2000], trained_synthesizer.schema
    )
    model_result = measure_imputation_leakage(context, partial(complete_table, trained_synthesizer.artifact))
    assert model_result.control > 0.1 and abs(model_result.attack - model_result.control) < 0.05

    def look_up_training_rows(partial_rows):
        names = partial_rows.column_names
        matched_rows = partial_rows.to_pandas().merge(train.to_pandas().drop_duplicates(names), "left", names)
        return pa.Table.from_pandas(matched_rows)

    memorizing_result = measure_imputation_leakage(context, look_up_training_rows)
    assert memorizing_result.attack - memorizing_result.control > 0.2 and memorizing_result.p < 1e-6


def test_run_includes_completion_privacy_test(mixed_type_table, tmp_path):
    mixed_type_table[["age", "sex", "triage", "codes"]][:500].to_parquet(tmp_path / "table.parquet")
    evaluation = run_pipeline(Synthesizer(TINY, quiet=True), tmp_path / "table.parquet", tmp_path / "out").evaluation
    assert evaluation.metrics["privacy"]["tests"]["completion"]["flagged"] is False
    assert "Completing a partial row" in (tmp_path / "out" / "release" / "report.html").read_text()
