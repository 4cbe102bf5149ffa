"""Tests of constraint mining, and of the validation of declared constraints."""

import numpy as np
import pandas as pd
import pytest

from scoehr.common.errors import ScoehrError
from scoehr.datasets.simulated import simulate_emergency_visits
from scoehr.io.dataframes import convert_frame_to_arrow
from scoehr.io.files import read_table
from scoehr.schema.table_schema import Schema
from scoehr.schema_inference.infer import infer_schema

ROW_COUNT = 2000


@pytest.fixture
def rng():
    return np.random.default_rng(1)


def sample_flags(rng, probability, row_count=ROW_COUNT):
    return (rng.random(row_count) < probability).astype(int)


def test_simulated_cohort_constraints_are_mined(fit_table):
    fitted = fit_table(simulate_emergency_visits(3000))
    assert set(fitted.describe_constraints()) == {
        "complaint follows from diagnosis",
        "arrived <= left",
        "lactate is filled when lactate_tested is 1, and empty when lactate_tested is 0",
        "never pregnant = 1 with sex = M",
    }
    synthetic = fitted.sample_independent_rows()
    assert (synthetic.lactate.notna() == (synthetic.lactate_tested == 1)).all()
    assert synthetic.pregnant[synthetic.sex == "M"].sum() == 0 < synthetic.pregnant.sum()
    assert "lactate" not in fitted.codec.token_columns
    assert fitted.codec.pairwise_masks["sex", "pregnant"].sum() == 3


@pytest.mark.parametrize(
    ("row_count", "flag_count", "probability"), [(3000, 600, 0.01), (100, 300, 0.1), (40, 60, 0.5)]
)
def test_independent_columns_yield_no_constraints(rng, row_count, flag_count, probability):
    frame = pd.DataFrame({f"has_{index}": sample_flags(rng, probability, row_count) for index in range(flag_count)})
    counts = {f"n_{index}": rng.poisson(0.1 + index / 4, row_count) for index in range(8)}
    labs = {
        f"lab_{suffix}": np.where(sample_flags(rng, 0.3, row_count), np.nan, rng.normal(5, 1, row_count).round(1))
        for suffix in "abcdef"
    }
    wards = {f"ward_{suffix}": rng.choice(list("pqrstuvw"), row_count) for suffix in "abc"}
    assert infer_schema(convert_frame_to_arrow(frame.assign(**counts, **labs, **wards))).rules == []


def test_repeated_visits_are_not_independent_evidence(rng):
    patient_ids = np.repeat(np.arange(30), 100)
    frame = pd.DataFrame({"patient_id": patient_ids, "male": patient_ids % 2, "gout": (patient_ids == 3).astype(int)})
    assert infer_schema(convert_frame_to_arrow(frame)).rules == []
    assert infer_schema(convert_frame_to_arrow(frame.drop(columns="patient_id"))).rules != []


def test_order_constraint_tolerates_violations_and_preserves_precision(fit_table, rng):
    low = 5 * rng.normal(16, 3, ROW_COUNT).round()
    high = low + rng.gamma(3, 6, ROW_COUNT).round() + 0.5
    high[:5] = low[:5] - 9.5
    fitted = fit_table({"low": low, "high": high})
    assert [(str(constraint), constraint.why) for constraint in fitted.schema.rules] == [
        ("low <= high", "holds in all but a few of 2,000 rows")
    ]
    assert "a few" not in fitted.codec.model_dump_json()
    synthetic = fitted.sample_independent_rows()
    assert (synthetic.low <= synthetic.high).all()
    assert len(synthetic) > 0.97 * 4000
    assert (synthetic.low % 5 == 0).mean() > 0.99
    assert (synthetic.high % 1 == 0.5).mean() > 0.97


def test_order_expected_by_chance_is_omitted(fit_table, rng):
    assert (
        fit_table(
            {"temperature": rng.normal(37, 1, ROW_COUNT).round(1), "pulse": rng.normal(90, 9, ROW_COUNT).round()}
        ).describe_constraints()
        == []
    )


def test_order_constraint_chain_preserves_ties(fit_table, rng):
    readings = np.sort(rng.normal(80, 12, (ROW_COUNT, 3)).round(1))
    has_one_reading = sample_flags(rng, 0.4) == 1
    readings[has_one_reading] = readings[has_one_reading, 1:2]
    fitted = fit_table(dict(zip(["lowest", "median", "highest"], readings.T, strict=True)))
    assert fitted.describe_constraints() == ["lowest <= median", "median <= highest"]
    assert (fitted.decode_training_rows().nunique(axis=1) == 1).mean() == pytest.approx(0.4, abs=0.03)
    assert len(fitted.sample_independent_rows()) > 0.9 * 4000


def test_dependent_column_is_derived_after_sampling(fit_table, rng):
    age = rng.normal(55, 15, ROW_COUNT).clip(1).astype(int)
    ward = rng.choice(["ICU", "CCU", "A", "B", "C"], ROW_COUNT)
    wing = np.where(np.char.endswith(ward, "CU"), "critical", "general")
    wing[:3] = np.where(wing[:3] == "general", "critical", "general")
    fitted = fit_table({"age": age, "band": np.char.add((age // 20 * 20).astype(str), "s"), "ward": ward, "wing": wing})
    assert set(fitted.describe_constraints()) == {
        'band = if(age < 20, "0s", age < 40, "20s", age < 60, "40s", age < 80, "60s", "80s")',
        "wing follows from ward",
    }
    assert "wing" not in fitted.codec.column_encoders
    synthetic = fitted.sample_independent_rows()
    assert (synthetic.ward.str.endswith("CU") == (synthetic.wing == "critical")).all()
    assert (synthetic.band == (synthetic.age // 20 * 20).astype(str) + "s").mean() > 0.995


def test_lookup_table_omits_rare_keys(fit_table, rng):
    drug = np.where(
        sample_flags(rng, 0.05),
        [f"orphan-{index}" for index in range(ROW_COUNT)],
        rng.choice(["aspirin", "statin", "insulin"], ROW_COUNT),
    )
    route = np.where(np.isin(drug, ["aspirin", "statin"]), "oral", np.where(drug == "insulin", "needle", "drip"))
    fitted = fit_table({"drug": drug, "route": route})
    assert fitted.describe_constraints() == ["route follows from drug"]
    assert "orphan" not in fitted.codec.model_dump_json()
    assert set(fitted.sample_independent_rows().query("drug == '(rare)'").route) == {"drip"}


def test_summary_flags_hold_by_construction(fit_table, rng):
    drugs = pd.DataFrame({name: rng.choice(["No", "Steady", "Up"], ROW_COUNT, p=[0.8, 0.14, 0.06]) for name in "abcd"})
    drug_count = (drugs != "No").sum(axis=1)
    changed = (drug_count > 1) | (drugs == "Up").any(axis=1)
    fitted = fit_table(
        drugs.assign(changed=np.where(changed, "Ch", "No"), treated=np.where(drug_count > 0, "Yes", "No"))
    )
    assert fitted.describe_constraints("any") == ["treated means any of a, b, c and d"]
    synthetic = fitted.sample_independent_rows()
    drug_count = (synthetic[list("abcd")] != "No").sum(axis=1)
    assert ((drug_count > 0) == (synthetic.treated == "Yes")).all()
    assert (((drug_count > 1) | (synthetic[list("abcd")] == "Up").any(axis=1)) == (synthetic.changed == "Ch")).all()


def test_sums_of_flags_and_numbers_hold(fit_table, rng):
    frame = pd.DataFrame({"paid": rng.gamma(4, 50, ROW_COUNT).round(2), "pulse": rng.normal(80, 9, ROW_COUNT).round()})
    frame = frame.assign(owed=rng.gamma(2, 20, ROW_COUNT).round(2), **{name: sample_flags(rng, 0.3) for name in "abc"})
    fitted = fit_table(frame.assign(n_conditions=frame.a + frame.b + frame.c, bill=(frame.paid + frame.owed).round(2)))
    assert fitted.describe_constraints() == [
        "n_conditions is the sum of a, b and c",
        "bill is the sum of paid and owed",
    ]
    synthetic = fitted.sample_independent_rows()
    assert (synthetic.n_conditions == synthetic.a + synthetic.b + synthetic.c).all()
    assert np.allclose(synthetic.bill, synthetic.paid + synthetic.owed, atol=1e-6)
    real_totals = np.sort(frame.paid + frame.owed)
    assert real_totals[4] <= synthetic.bill.min() < synthetic.bill.max() <= real_totals[-5]


def test_imputed_copy_equals_its_source(fit_table, rng):
    score = np.where(sample_flags(rng, 0.4), np.nan, rng.normal(50, 10, ROW_COUNT).round(1))
    fitted = fit_table(
        {"score": score, "imputed": np.where(np.isnan(score), rng.normal(50, 2, ROW_COUNT).round(3), score)}
    )
    assert fitted.describe_constraints() == ["imputed = score where both are filled"]
    synthetic = fitted.sample_independent_rows()
    assert (synthetic.imputed == synthetic.score)[synthetic.score.notna()].all()
    assert synthetic.imputed[synthetic.score.isna()].std() == pytest.approx(2, abs=0.3)


@pytest.mark.parametrize("drop_first", [False, True])
def test_one_hot_group_becomes_one_category(fit_table, rng, drop_first):
    race = pd.Series(rng.choice(list("abcd"), ROW_COUNT, p=[0.4, 0.3, 0.2, 0.1]))
    frame = pd.get_dummies(race, prefix="race", drop_first=drop_first).assign(smoker=sample_flags(rng, 0.3))
    fitted = fit_table(frame)
    synthetic = fitted.sample_independent_rows()
    assert len(fitted.describe_constraints("one_hot")) == 1
    assert len(fitted.codec.token_columns) == 2
    assert set(synthetic.filter(like="race").sum(axis=1)) == ({0, 1} if drop_first else {1})
    assert np.allclose(synthetic.mean(), frame.mean(), atol=0.03)
    assert synthetic.dtypes.equals(frame.dtypes)


def test_jointly_missing_columns_use_one_token(fit_table, rng):
    is_measured = sample_flags(rng, 0.7)
    fitted = fit_table(
        {
            name: np.where(is_measured, rng.normal(100, 20, ROW_COUNT).round(), np.nan)
            for name in ("hr", "sbp", "glucose")
        }
    )
    assert fitted.describe_constraints() == ["hr, sbp and glucose are filled or empty together"]
    assert fitted.codec.token_columns == ["hr"]
    synthetic = fitted.sample_independent_rows()
    assert set(synthetic.isna().sum(axis=1)) == {0, 3}
    assert len(synthetic) == 4000


def test_skipped_question_stays_missing(fit_table, rng):
    diabetic = rng.choice(["yes", "no"], ROW_COUNT)
    diabetes_type = np.where(
        (diabetic == "yes") & (sample_flags(rng, 0.8) == 1), rng.choice(["type 1", "type 2"], ROW_COUNT), None
    )
    fitted = fit_table({"diabetic": diabetic, "kind": diabetes_type})
    assert fitted.describe_constraints() == ["kind is empty when diabetic is no"]
    synthetic = fitted.sample_independent_rows()
    assert synthetic.kind[synthetic.diabetic == "no"].isna().all()
    assert len(synthetic) == 4000


def test_constraints_can_be_removed_added_and_reloaded(fit_table):
    frame = simulate_emergency_visits(1500)
    inferred_schema = fit_table(frame).schema
    assert fit_table(frame, inferred_schema.to_yaml(exclude_none=True)).schema == inferred_schema
    assert fit_table(frame, "rules: []").describe_constraints() == []
    declared_yaml = "rules: [{rule: never, values: {heart_failure: [yes], triage: [5], sex: [F]}}]"
    fitted = fit_table(frame, declared_yaml)
    assert len(fitted.describe_constraints()) == 1
    assert fitted.sample_independent_rows().query("heart_failure == 1 and triage == 5 and sex == 'F'").empty
    assert (
        len(fit_table(frame, declared_yaml + "\nfind_rules: true").describe_constraints())
        == len(inferred_schema.rules) + 1
    )


def test_mined_constraint_is_dropped_with_its_column(fit_table):
    frame = simulate_emergency_visits(1500)
    inferred_schema = fit_table(frame).schema
    assert (
        "arrived <= left"
        not in fit_table(
            frame.drop(columns="left"), inferred_schema.drop_columns(["left"]).to_yaml()
        ).describe_constraints()
    )
    edited_fields = inferred_schema.model_dump(exclude_none=True)
    edited_fields["columns"]["left"] = {"kind": "text"}
    assert "arrived <= left" not in fit_table(frame, Schema(**edited_fields).to_yaml()).describe_constraints()


@pytest.mark.parametrize(
    ("rules_yaml", "message"),
    [
        ("{rule: order, columns: [age, systolik]}", "Did you mean 'systolic'"),
        ("{rule: order, columns: [age, arrived]}", "two columns of numbers or two of dates"),
        ("{rule: order, columns: [systolic, age]}", "fails in 9|fails in 100%"),
        ("{rule: order, columns: [age, age]}", "names a column twice"),
        ("{rule: equal, column: age, to: patient_id}", "'patient_id' is not learned"),
        ("{rule: sort, columns: [age, left]}", "rules.0"),
        ("{rule: determined, column: complaint, by: diagnosis}, " * 2, "another rule also computes"),
    ],
)
def test_invalid_declared_constraint_raises_with_cause(fit_table, rules_yaml, message):
    with pytest.raises(ScoehrError, match=message):
        fit_table(simulate_emergency_visits(300), f"rules: [{rules_yaml}]")


def test_stored_constraint_omits_rare_values(fit_table, rng):
    frame = {"job": ["astronaut"] * 2 + ["clerk", "nurse"] * 99, "sex": ["M"] * 2 + ["F", "M"] * 99}
    fitted = fit_table(frame, "rules: [{rule: never, values: {job: [astronaut, nurse], sex: [F]}}]")
    assert "astronaut" not in fitted.codec.model_dump_json()
    assert str(fitted.codec.table_schema.rules[0]) == "never job = nurse with sex = F"


def test_violations_are_counted_against_reference_table(fit_table):
    frame = simulate_emergency_visits(1500)
    fitted = fit_table(frame)
    corrupted = frame.copy()
    corrupted["complaint"] = corrupted.complaint.replace("fever", "injury")
    corrupted.loc[:6, "left"] = "2001-01-01"
    counts = dict(
        zip(
            fitted.describe_constraints(),
            fitted.schema.count_violations(convert_frame_to_arrow(corrupted), fitted.table),
            strict=True,
        )
    )
    assert counts.pop("arrived <= left") == 7
    assert counts.pop("complaint follows from diagnosis") == (frame.complaint == "fever").sum()
    assert not any(counts.values())


def test_diabetes130_known_constraints_are_mined(real_data):
    constraints = infer_schema(read_table(real_data / "diabetes130/diabetic_data.csv.gz")).rules
    constraints_by_column = {(constraint.rule, constraint.column_names[0]): constraint for constraint in constraints}
    assert (
        len(constraints_by_column["any", "diabetesMed"].of) == len(constraints_by_column["summary", "change"].of) == 23
    )
    assert constraints_by_column["codes", "diag_1"].repeats
    assert constraints_by_column["codes", "diag_1"].holes
