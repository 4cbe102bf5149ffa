"""Tests that relationships between the columns of a row are mined, and hold in the samples of any model."""

import numpy as np
import pandas as pd
import pytest

import scoehr
from scoehr.io.dataframes import convert_frame_to_arrow
from scoehr.schema.table_schema import Schema
from scoehr.schema_inference.infer import infer_schema
from tiny import TINY

ROW_COUNT = 600


@pytest.fixture
def rng():
    return np.random.default_rng(3)


def simulate_measurements(rng, row_count=ROW_COUNT):
    height = rng.normal(170, 10, row_count)
    systolic = rng.normal(130, 18, row_count)
    return pd.DataFrame(
        {
            "height": height,
            "weight": rng.normal(27, 5, row_count) * (height / 100) ** 2,
            "sbp": systolic,
            "dbp": 0.4 * systolic + rng.normal(25, 8, row_count),
            "wbc": rng.lognormal(2, 0.4, row_count),
            "percent": rng.uniform(30, 90, row_count),
            "celsius": rng.normal(37, 0.8, row_count),
        }
    )


INPUT_DECIMALS = {"height": 0, "weight": 1, "sbp": 0, "dbp": 0, "wbc": 1, "percent": 0, "celsius": 1}
FORMULAS = {
    "weight / (height / 100) ** 2": 1,
    "(sbp + 2 * dbp) / 3": 0,
    "wbc * percent / 100": 2,
    "wbc / percent": 3,
    "(height * weight / 3600) ** 0.5": 2,
    "celsius * 1.8 + 32": 1,
}


@pytest.mark.parametrize("defect", ["none", "rounded_inputs", "missing_inputs", "typing_errors"])
@pytest.mark.parametrize(("formula", "decimals"), FORMULAS.items())
def test_numeric_formula_holds_to_column_precision(fit_table, rng, formula, decimals, defect):
    unrounded = simulate_measurements(rng)
    frame = unrounded.round(INPUT_DECIMALS)
    if defect == "missing_inputs":
        frame = frame.mask(rng.random(frame.shape) < 0.15)
    frame["result"] = (unrounded if defect == "rounded_inputs" else frame).eval(formula).round(decimals)
    if defect == "typing_errors":
        for name in frame:
            frame.loc[rng.choice(ROW_COUNT, 3), name] *= 10
    fitted = fit_table(frame)
    assert [rule.column for rule in fitted.schema.rules if rule.rule == "formula"] == ["result"]
    synthetic = fitted.sample_independent_rows()
    expected = synthetic.eval(formula)
    assert (synthetic.result.isna() == expected.isna()).all()
    assert (synthetic.result - expected).abs().max() <= 0.501 * 10.0**-decimals


def test_truncated_result_is_mined(fit_table, rng):
    frame = simulate_measurements(rng).round()[["sbp", "dbp"]]
    synthetic = fit_table(frame.assign(mean=(frame.sbp + 2 * frame.dbp) // 3)).sample_independent_rows()
    assert (synthetic["mean"] == (synthetic.sbp + 2 * synthetic.dbp) // 3).all()


def test_result_beyond_clip_bounds_is_moved_instead_of_rejected(fit_table, rng):
    frame = simulate_measurements(rng, 200).round(INPUT_DECIMALS)[["height", "weight"]]
    frame["bmi"] = (frame.weight / (frame.height / 100) ** 2).round(1)
    fitted = fit_table(frame)
    synthetic = fitted.sample_independent_rows(4000)
    assert len(synthetic) > 3990
    assert frame.bmi.nsmallest(5).max() <= synthetic.bmi.min() <= synthetic.bmi.max() <= frame.bmi.nlargest(5).min()


@pytest.mark.parametrize(("part_count", "total", "decimals"), [(3, 100, 0), (5, 100, 1), (10, 1, 3)])
def test_parts_sum_to_constant_total(fit_table, rng, part_count, total, decimals):
    parts = total * rng.dirichlet([30, *[3] * (part_count - 1)], ROW_COUNT)
    synthetic = fit_table(pd.DataFrame(parts.round(decimals)).add_prefix("part_")).sample_independent_rows()
    assert np.allclose(synthetic.sum(axis=1), total)
    assert synthetic.min().min() >= 0


@pytest.mark.parametrize("row_count", [30, 100, 1000])
def test_correlated_columns_yield_no_new_rule(rng, row_count):
    factors = rng.normal(size=(row_count, 3)) @ rng.normal(size=(3, 40)) + 0.3 * rng.normal(size=(row_count, 40))
    frame = pd.DataFrame((20 + factors).round(1)).add_prefix("lab_")
    for index in range(12):
        noisy = factors[:, index] / factors[:, index].std() + 0.5 * rng.normal(size=row_count)
        frame[f"grade_{index}"] = np.array(list("ABCDE"))[np.digitize(noisy, [-1.2, -0.4, 0.4, 1.2])]
    rules = infer_schema(convert_frame_to_arrow(frame)).rules
    assert [str(rule) for rule in rules if rule.rule in ("formula", "check", "allowed")] == []


@pytest.mark.parametrize(
    ("edges", "labels", "is_right_closed"),
    [
        ([18.5, 25, 30], ["<18.5", "18.5-25", "25-30", "30+"], False),
        ([22, 31], ["<=22", "(22, 31]", ">31"], True),
        ([20, 32], ["abnormal", "normal", "abnormal"], False),
        ([24, 28], [1, 2, 3], False),
    ],
)
def test_group_follows_thresholds(fit_table, rng, edges, labels, is_right_closed):
    def assign_groups(numbers):
        return np.array(labels)[np.digitize(numbers, edges, right=is_right_closed)]

    numbers = rng.normal(26, 5, 2000).round(1)
    groups = assign_groups(numbers)
    groups[:3] = groups[3:6]
    frame = pd.DataFrame({"bmi": numbers, "group": groups}).mask(pd.Series(rng.random(2000) < 0.1), axis=0)
    synthetic = fit_table(frame).sample_independent_rows()
    assert (synthetic.bmi.isna() == synthetic.group.isna()).all()
    synthetic = synthetic.dropna()
    assert (synthetic.group == assign_groups(synthetic.bmi)).all()


def test_threshold_and_label_of_few_patients_are_not_stored(fit_table, stored_bytes, rng):
    numbers = np.append(rng.normal(50, 10, 297).round(2), [191.37, 192.41, 193.53])
    median = np.sort(numbers)[150]
    groups = np.select([numbers > 190, numbers >= median], ["extreme", "high"], "low")
    fitted = fit_table({"level": numbers, "group": groups})
    (description,) = fitted.describe_constraints("formula")
    assert f" {median}," not in description
    assert b"extreme" not in stored_bytes(fitted.codec)
    assert set(fitted.sample_independent_rows().group) == {"low", "high"}


def test_date_parts_follow_their_date(fit_table, rng):
    dates = pd.Timestamp("2018-01-01") + pd.to_timedelta(rng.integers(0, 1400, 200), "D")
    fitted = fit_table({"date": dates.strftime("%Y-%m-%d"), "y": dates.year, "m": dates.month, "d": dates.day})
    synthetic = fitted.sample_independent_rows()
    parts = synthetic[["y", "m", "d"]].set_axis(["year", "month", "day"], axis=1)
    assert (pd.to_datetime(parts) == pd.to_datetime(synthetic.date)).all()


def test_split_date_exists(fit_table, rng):
    dates = pd.Timestamp("2018-01-01") + pd.to_timedelta(rng.integers(0, 1400, ROW_COUNT), "D")
    synthetic = fit_table({"day": dates.day, "month": dates.month, "year": dates.year}).sample_independent_rows()
    assert pd.to_datetime(synthetic, errors="coerce").notna().all()


@pytest.mark.parametrize("template", ["{}-{}{}", "{} / {} ({:02d})", "{}{}_{}"])
def test_concatenation_matches_its_parts(fit_table, rng, template):
    frame = pd.DataFrame(
        {
            "unit": rng.choice(["Cardio", "Neuro", "Ortho"], 1500),
            "wing": rng.choice(list("ABCD"), 1500),
            "bay": rng.integers(1, 13, 1500),
        }
    )
    frame["location"] = [template.format(*row) for row in frame.itertuples(index=False)]
    synthetic = fit_table(frame).sample_independent_rows()
    expected = pd.Series([template.format(*row) for row in synthetic[["unit", "wing", "bay"]].itertuples(index=False)])
    assert (expected.map(frame.location.value_counts()) < 5).any()
    assert (synthetic.location == expected).all()


def simulate_pressures(rng, row_count=ROW_COUNT):
    frame = simulate_measurements(rng, row_count)[["sbp", "dbp"]].round().astype(int)
    frame["map"] = ((frame.sbp + 2 * frame.dbp) / 3).round()
    frame["is_high"] = (frame.sbp >= 140).astype(int)
    frame["bp"] = frame.sbp.astype(str) + "/" + frame.dbp.astype(str)
    return frame


def test_nearly_unique_concatenation_is_computed_and_not_stored(fit_table, stored_bytes, rng):
    frame = simulate_pressures(rng)
    fitted = fit_table(frame)
    assert fitted.schema.patient_key is None
    synthetic = fitted.sample_independent_rows()
    assert (synthetic.bp == synthetic.sbp.astype(str) + "/" + synthetic.dbp.astype(str)).all()
    counts = frame.bp.value_counts()
    stored = stored_bytes(fitted.codec)
    assert not any(f'"{label}"'.encode() in stored for label in counts.index[counts < 5])


@pytest.mark.parametrize(
    "schema_yaml", ["columns: {dbp: {kind: identifier}}", "columns: {bp: {kind: text}}", "rules: []"]
)
def test_concatenation_stays_withheld_without_modeled_parts_and_a_rule(fit_table, rng, schema_yaml):
    fitted = fit_table(simulate_pressures(rng)[["sbp", "dbp", "bp"]], schema_yaml + "\npatient_key: null")
    assert set(fitted.sample_independent_rows(100).bp) == {"(withheld)"}


def test_rare_concatenations_are_released_without_a_finding(rng):
    frame = simulate_pressures(rng)[["sbp", "dbp", "bp"]]
    frame["unit"] = rng.choice(["Cardio", "Neuro", "Ortho"], ROW_COUNT)
    frame["bay"] = rng.integers(1, 40, ROW_COUNT)
    frame["location"] = pd.Categorical(frame.unit + "-" + frame.bay.astype(str))
    result = scoehr.run(frame, config=TINY, quiet=True, seed=0)
    synthetic = result.synthetic
    assert (synthetic.location == synthetic.unit + "-" + synthetic.bay.astype(str)).all()
    assert synthetic.bp.map(frame.bp.value_counts()).eq(1).any()
    assert "holds levels that fewer than" not in str(result.evaluation.metrics)

    # A rare real value that is not computed from its own row is still reported.
    train = frame[:450]
    evaluation = scoehr.evaluate(synthetic[:450].assign(bp=train.bp.to_numpy()), train=train, holdout=frame[450:])
    assert "holds levels that fewer than" in str(evaluation.metrics)


@pytest.mark.parametrize("row_count", [700, 20_000])
def test_absent_combinations_are_excluded(fit_table, rng, row_count):
    treatments = np.array([rng.choice(60, 6, replace=False) for _ in range(15)])
    departments = rng.integers(15, size=row_count)
    frame = pd.DataFrame(
        {
            "department": [f"unit {index}" for index in departments],
            "treatment": [f"therapy_{index}" for index in treatments[departments, rng.integers(6, size=row_count)]],
        }
    )
    fitted = fit_table(frame)
    synthetic = fitted.sample_independent_rows(4000)
    assert len(synthetic) == 4000
    pair_counts = frame.value_counts()
    assert pd.MultiIndex.from_frame(synthetic[synthetic.treatment != "(rare)"]).isin(pair_counts.index).all()
    (rule,) = fitted.codec.table_schema.rules
    stored_counts = [pair_counts[level, value] for case in rule.cases for level in case.when for value in case.values]
    assert min(stored_counts) >= 5


@pytest.mark.parametrize(
    ("levels", "untreated_levels"),
    [
        (["placebo", "active"], ["placebo"]),
        (["placebo", "sham", "low", "high"], ["placebo", "sham"]),
        (["X", None], [None]),
    ],
)
@pytest.mark.parametrize("doses", [np.arange(10, 80, 0.5), [10, 20, 40]], ids=["continuous", "discrete"])
def test_level_fixes_number(fit_table, rng, levels, untreated_levels, doses):
    arm = pd.Series(rng.choice(np.array(levels, object), 300))
    dose = np.where(arm.isin(untreated_levels), 0, rng.choice(doses, 300))
    fitted = fit_table({"arm": arm, "dose": dose})
    assert not fitted.describe_constraints("formula")
    synthetic = fitted.sample_independent_rows(4000)
    is_untreated = synthetic.arm.isin(untreated_levels) | synthetic.arm.isna()
    assert len(synthetic) == 4000
    assert (is_untreated == (synthetic.dose == 0)).all()


@pytest.mark.parametrize("outcomes", [[1, 0], ["died", "hospice", "home", "ward"]])
def test_equality_holds_under_condition(fit_table, rng, outcomes):
    outcome = rng.choice(outcomes, ROW_COUNT)
    ending_outcomes = outcomes[: len(outcomes) // 2]
    stay = rng.gamma(2, 8, ROW_COUNT).round() + 1
    follow_up = stay + np.where(np.isin(outcome, ending_outcomes), 0, rng.gamma(1, 200, ROW_COUNT).round() + 1)
    fitted = fit_table({"outcome": outcome, "stay": stay, "follow up": follow_up})
    assert "follow up" in fitted.codec.token_columns
    synthetic = fitted.sample_independent_rows(4000)
    has_ended = synthetic.outcome.isin(ending_outcomes)
    assert len(synthetic) > 3950
    assert (synthetic["follow up"] == synthetic.stay)[has_ended].all()
    assert (synthetic["follow up"] == synthetic.stay)[~has_ended].mean() < 0.05
    assert (synthetic["follow up"] >= synthetic.stay).all()


def test_branching_is_mined_in_small_table(fit_table, rng):
    has_diabetes = rng.random(90) < 0.2
    has_cancer = rng.random(90) < 0.5
    site = np.where(has_cancer, rng.integers(1, 5, 90), 0)
    frame = pd.DataFrame(
        {
            "dm": has_diabetes.astype(int),
            "dm_type": np.where(has_diabetes, rng.choice(["one", "two"], 90), None),
            "cancer": has_cancer.astype(int),
            **{f"site___{index}": (site == index).astype(int) for index in (1, 2, 3)},
        }
    )
    synthetic = fit_table(frame).sample_independent_rows()
    assert synthetic.dm_type[synthetic.dm == 0].isna().all()
    assert synthetic.dm_type.notna().any()
    assert synthetic.filter(like="site")[synthetic.cancer == 0].sum().sum() == 0 < synthetic.site___1.sum()


def test_patient_constant_is_not_computed_from_visit_columns(rng):
    baseline = np.repeat(rng.normal(80, 12, 200).round(1), 4)
    weight = (baseline + rng.normal(0, 6, 800)).round(1)
    frame = pd.DataFrame(
        {"patient_id": np.repeat(np.arange(200), 4), "weight": weight, "ratio": weight / baseline, "baseline": baseline}
    )
    rules = infer_schema(convert_frame_to_arrow(frame)).rules
    assert [rule.column for rule in rules if rule.rule == "formula"] in (["ratio"], ["weight"])


def test_declared_formulas_hold_and_reload(fit_table, rng):
    dates = pd.Timestamp("2018-01-01") + pd.to_timedelta(rng.integers(0, 1400, ROW_COUNT), "D")
    age = rng.uniform(20, 90, ROW_COUNT)
    frame = pd.DataFrame(
        {"sex": rng.choice(["F", "M"], ROW_COUNT), "serum creatinine": rng.lognormal(0, 0.3, ROW_COUNT)}
    )
    frame["clearance"] = ((140 - age) / frame["serum creatinine"] * np.where(frame.sex == "F", 0.85, 1)).round(1)
    frame = frame.round(2).assign(
        age=age.round(), y=dates.year, m=dates.month, d=dates.day, seen=dates.strftime("%d.%m.%Y")
    )
    frame["eligible"] = (frame.age >= 65) & (frame.sex == "F")
    fitted = fit_table(
        frame,
        """
        rules:
        - {rule: formula, column: clearance, formula: '(140 - age) / `serum creatinine` * if(sex == "F", 0.85, 1)'}
        - {rule: formula, column: seen, formula: 'date(y, m, d)'}
        - {rule: formula, column: eligible, formula: 'age >= 65 and sex == "F"'}
        - {rule: check, condition: 'age + 10 * `serum creatinine` < 104'}
        """,
    )
    assert Schema.from_yaml(fitted.schema.to_yaml(), "schema.yaml").rules == fitted.schema.rules
    synthetic = fitted.sample_independent_rows()
    expected = (140 - synthetic.age) / synthetic["serum creatinine"] * np.where(synthetic.sex == "F", 0.85, 1)
    assert (synthetic.clearance - expected).abs().max() < 0.0501
    parts = synthetic[["y", "m", "d"]].set_axis(["year", "month", "day"], axis=1)
    assert (pd.to_datetime(parts).dt.strftime("%d.%m.%Y") == synthetic.seen).all()
    assert (synthetic.eligible == ((synthetic.age >= 65) & (synthetic.sex == "F"))).all()
    assert (synthetic.age + 10 * synthetic["serum creatinine"] < 104).all()


def test_declared_condition_reads_flag_as_number(fit_table, rng):
    treated = rng.choice(["yes", "no"], ROW_COUNT)
    weight = rng.normal(80, 10, ROW_COUNT).round()
    dose = np.where(treated == "yes", 1.5 * weight, rng.uniform(0, 20, ROW_COUNT).round(1))
    rules_yaml = "rules: [{rule: formula, column: dose, formula: 1.5 * weight, when: treated == 1}]"
    synthetic = fit_table({"treated": treated, "weight": weight, "dose": dose}, rules_yaml).sample_independent_rows()
    assert ((synthetic.dose == 1.5 * synthetic.weight) == (synthetic.treated == "yes")).all()


def test_interval_of_fewer_than_k_patients_is_not_stored(fit_table, rng):
    numbers = np.append(rng.uniform(10, 90, 400).round(1), rng.uniform(0, 3, 7).round(1))
    fitted = fit_table({"level": numbers, "flag": np.where((numbers < 5) | (numbers >= 60), "out", "in")}, k=10)
    assert fitted.describe_constraints("formula")[0].count("level") == 2
    assert fitted.codec.table_schema.rules[0].formula.count("level") == 1
