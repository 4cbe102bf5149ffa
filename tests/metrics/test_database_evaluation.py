"""The evaluation of a database tells new real patients from broken links, and shows nothing of fewer than k people."""

import json

import numpy as np
import pandas as pd
import pytest

from database_samples import attach_labs, get_part, replace_keys, select_patients
from scoehr import ScoehrError, evaluate
from scoehr.config.root import Config
from scoehr.datasets.simulated_database import SIMULATED_DATABASE_SCHEMA
from scoehr.io.database import load_database
from scoehr.metrics.database.context import DatabaseContext
from scoehr.metrics.database.structure import check_structure
from scoehr.metrics.database.trajectories import compare_trajectories
from scoehr.preprocessing.database import prepare_database


def evaluate_database(synthetic, train=None, **options):
    return evaluate(
        synthetic,
        train=train or get_part("train"),
        holdout=get_part("holdout"),
        schema=SIMULATED_DATABASE_SCHEMA,
        **options,
    )


@pytest.fixture(scope="module")
def create_context():
    train = prepare_database(get_part("train"), SIMULATED_DATABASE_SCHEMA, Config())

    def create(synthetic, holdout=None):
        holdout_tables = load_database(holdout or get_part("holdout")).tables
        return DatabaseContext.from_tables(
            load_database(synthetic).tables, train.tables, holdout_tables, train.schema, 5, 0
        )

    return create


@pytest.fixture(scope="module")
def fresh_result():
    covariates = ["age", "labs.value[creatinine]: mean"]
    return evaluate_database(replace_keys(get_part("fresh")), target="died", covariates=covariates)


def get_slopes(metrics):
    return {entry["table"]: entry["slope"] for entry in metrics["database"]["cross_table"]}


def test_new_real_patients_score_like_real_ones(fresh_result):
    metrics = fresh_result.metrics
    assert metrics["privacy_status"] == "passed"
    assert metrics["utility"]["detection"]["synthetic"]["value"] < 0.56
    assert get_slopes(metrics) == pytest.approx({"patients": 1, "stays": 1}, abs=0.06)
    assert not any(check["failed"] for check in metrics["database"]["structure"])


def test_child_counts_equal_those_of_the_tables(fresh_result):
    labs = next(entry for entry in fresh_result.metrics["database"]["child_counts"] if entry["table"] == "labs")
    histories = next(
        entry for entry in fresh_result.metrics["database"]["child_counts"] if entry["table"] == "histories"
    )
    for group, part in {"synthetic": "fresh", "train": "train", "holdout": "holdout"}.items():
        tables = get_part(part)
        assert labs[group]["mean"] == pytest.approx(len(tables["labs"]) / len(tables["stays"]), rel=1e-5)
        assert histories[group]["childless"] == pytest.approx(
            1 - len(tables["histories"]) / len(tables["patients"]), rel=1e-5
        )


def test_the_regression_has_the_rows_of_the_targets_table(fresh_result):
    metrics = fresh_result.metrics
    assert metrics["database"]["analysis_table"] == "stays"
    assert metrics["utility"]["regression"]["covariates"] == ["patients.age", "labs.value[creatinine]: mean"]
    term = metrics["utility"]["regression"]["terms"][1]
    assert term["term"].endswith("per 0.1 units")
    assert term["train"]["low"] < np.exp(0.7) < term["train"]["high"]  # the simulator's coefficient is 7


def test_the_report_has_the_sections_of_a_database_and_is_rendered_from_json(fresh_result):
    report = type(fresh_result)(json.loads(json.dumps(fresh_result.metrics, allow_nan=False))).render_report()
    for text in ("Rows per parent", "Correlations between tables", "labs.value[ph]", "Copied series", "stays.admitted"):
        assert text in report
    assert "passes all" in fresh_result.format_summary()


def test_series_that_are_shuffled_among_parents_lose_their_links():
    fresh = replace_keys(get_part("fresh"))
    metrics = evaluate_database(attach_labs(fresh, fresh), target="stays.died", privacy_tests=False).metrics
    assert metrics["utility"]["detection"]["synthetic"]["value"] > 0.85
    assert get_slopes(metrics)["stays"] < 0.3
    assert [check["kind"] for check in metrics["database"]["structure"] if check["failed"]][:1] == ["outside_parent"]


def test_values_that_are_shuffled_within_an_item_lose_their_autocorrelation(create_context):
    fresh = get_part("fresh")
    rng = np.random.default_rng(0)
    fresh["labs"]["value"] = fresh["labs"].groupby("test").value.transform(lambda values: rng.permutation(values))
    series = {entry["name"]: entry for entry in compare_trajectories(create_context(fresh))}["labs.value[sodium]"]
    assert series["synthetic"]["autocorrelation"] == pytest.approx(0, abs=0.05)
    assert series["holdout"]["autocorrelation"] == pytest.approx(0.8, abs=0.05)
    assert series["train"]["means"] == pytest.approx([139] * len(series["times"]), abs=1)


def break_structure(database, fault):
    labs = database["labs"]
    stays = database["stays"]
    match fault:
        case "orphan":
            database["diagnoses"].loc[0, "stay_id"] = 1
        case "duplicate_key":
            database["histories"] = pd.concat([database["histories"], database["histories"][:1]], ignore_index=True)
        case "key_conflict":
            labs.loc[0, "patient_id"] = labs.patient_id.iloc[-1]
        case "outside_parent":
            labs.loc[0, "charttime"] -= pd.Timedelta(days=100)
        case "after_death":
            stays.loc[stays.patient_id.duplicated(keep="last").idxmax(), "died"] = True
        case "item_range":
            labs.loc[labs.test == "ph", "value"] = 139.0
    return database


@pytest.mark.parametrize(
    "fault", ["orphan", "duplicate_key", "key_conflict", "outside_parent", "after_death", "item_range"]
)
def test_each_structural_fault_fails_only_its_check(create_context, fault):
    checks = check_structure(create_context(break_structure(get_part("fresh"), fault)))
    assert [check["kind"] for check in checks if check["failed"]] == [fault]


def test_statistics_of_fewer_than_k_real_patients_are_suppressed(create_context):
    holdout = get_part("holdout")
    holdout = select_patients(holdout, holdout["patients"].patient_id[:12])
    labs = holdout["labs"]
    labs.loc[labs.patient_id.isin(labs.patient_id.unique()[:4]), "charttime"] -= pd.Timedelta(days=100)
    context = create_context(get_part("fresh"), holdout)
    assert [check["kind"] for check in check_structure(context) if check["holdout"] is None][:1] == ["outside_parent"]
    assert all(np.isnan(series["holdout"]["means"]).all() for series in compare_trajectories(context))


def test_a_rare_item_is_not_named_and_invalid_rows_are_noted():
    train = get_part("train")
    train["labs"].loc[train["labs"].patient_id.isin(train["labs"].patient_id.unique()[:4]), "test"] = "zirconium"
    train["diagnoses"].loc[:1, "stay_id"] = 3
    synthetic = replace_keys(get_part("fresh"))
    synthetic["diagnoses"] = synthetic["diagnoses"][:0]
    synthetic["patients"] = synthetic["patients"].drop(columns="sex")
    result = evaluate_database(synthetic, train)
    report = result.render_report()
    assert "zirconium" not in report + json.dumps(result.metrics)
    assert "has fewer than 5 rows whose &#39;stay_id&#39; is not in" in report
    assert result.metrics["notes"] == [
        "Synthetic tables without rows: 'diagnoses'.",
        "Not in the synthetic database, so not measured: 'patients.sex'.",
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("patient_id", None, []), "'patient_id' is in several tables"),
        (("stays.nothing", None, []), "stays.nothing"),
        (("died", None, ["value"]), r"no single value for a row of 'stays'. Name one of its statistics: 'labs.value\["),
    ],
)
def test_an_unusable_column_of_the_analysis_is_named(create_context, arguments, message):
    with pytest.raises(ScoehrError, match=message):
        create_context(get_part("fresh")).compare_analysis(*arguments)


def test_an_absent_table_or_key_is_named(create_context):
    fresh = get_part("fresh")
    with pytest.raises(ScoehrError, match="lacks the training table 'labs'"):
        create_context({name: table for name, table in fresh.items() if name != "labs"})
    with pytest.raises(ScoehrError, match=r"lacks the column 'labs\.stay_id'"):
        create_context(fresh | {"labs": fresh["labs"].drop(columns="stay_id")})
    with pytest.raises(ScoehrError, match="the synthetic data is not a database"):
        evaluate_database(fresh["patients"])
