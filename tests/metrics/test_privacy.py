"""The privacy tests flag leaks, pass independent samples, and match reference implementations."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import fisher_exact, permutation_test
from sklearn.metrics.pairwise import cosine_similarity

from scoehr.datasets.simulated import simulate_emergency_visits
from scoehr.io.partitions import PartitionedTable
from scoehr.metrics.data.context import EvaluationContext
from scoehr.metrics.data.matrices import build_feature_matrix
from scoehr.metrics.privacy import cosine_membership
from scoehr.metrics.privacy.hypothesis_tests import AttackResult
from scoehr.metrics.suite import compute_privacy_metrics

COHORT = simulate_emergency_visits(2500)
TRAIN = COHORT[:1000]
HOLDOUT = COHORT[1000:1500]
INDEPENDENT = COHORT[1500:]
"""Other patients from the same distribution, which is what an ideal generator would produce."""


def run_privacy_tests(synthetic, train=TRAIN, holdout=HOLDOUT, keep_identifiers=False):
    if not keep_identifiers:
        synthetic = synthetic.drop(columns="patient_id", errors="ignore")
    source = PartitionedTable.from_data(synthetic)
    return compute_privacy_metrics(source, EvaluationContext.from_data(source, train, holdout))


def get_flagged_tests(result):
    return {name for name, test in result["tests"].items() if test.get("flagged")}


def test_exact_copy_fails_every_test():
    result = run_privacy_tests(TRAIN, keep_identifiers=True)
    assert result["flagged"] is True
    assert get_flagged_tests(result) == set(result["tests"])
    tests = result["tests"]
    assert tests["exact_copies"]["attack"] == 0.5  # The member sample is half of TRAIN.
    assert tests["exact_copies"]["control"] == 0
    assert tests["unique_copies"]["attack"] == tests["reused_identifiers"]["attack"] == 1
    assert tests["membership_auc"]["attack"] > 0.99


def test_noisy_copy_is_flagged_without_exact_matches():
    rng = np.random.default_rng(0)
    noisy_columns = {
        name: TRAIN[name] + rng.choice([-2, -1, 1, 2], len(TRAIN)) for name in ("age", "systolic", "heart_rate")
    }
    result = run_privacy_tests(TRAIN.assign(**noisy_columns))
    assert result["tests"]["exact_copies"]["attack"] == 0
    assert {"near_copies", "membership_auc", "membership_tpr", "attribute_inference"} <= get_flagged_tests(result)


def test_five_percent_copied_rows_are_flagged():
    result = run_privacy_tests(pd.concat([INDEPENDENT[50:], TRAIN[:50]]))
    assert {"exact_copies", "unique_copies"} <= get_flagged_tests(result)
    assert result["tests"]["unique_copies"]["attack"] == 0.05


def test_mode_collapse_onto_one_patient_is_flagged():
    assert run_privacy_tests(pd.concat([INDEPENDENT, TRAIN.iloc[[0] * 100]]))["flagged"] is True


def test_real_identifiers_on_independent_rows_are_flagged():
    synthetic = INDEPENDENT.assign(patient_id=TRAIN["patient_id"].to_numpy())
    assert get_flagged_tests(run_privacy_tests(synthetic, keep_identifiers=True)) == {"reused_identifiers"}


def test_independent_samples_have_low_false_positive_rate():
    p_values = []
    for seed in range(8):
        cohort = COHORT.sample(1250, random_state=seed)
        result = run_privacy_tests(cohort[750:], cohort[:500], cohort[500:750], keep_identifiers=True)
        assert result["flagged"] is not True
        p_values += [test["p"] for test in result["tests"].values()]
    assert np.mean(np.array(p_values) < 0.05) < 0.1


def test_common_records_split_ties_and_pass():
    column_names = ["sex", "diabetes", "admitted"]
    result = run_privacy_tests(INDEPENDENT[column_names], TRAIN[column_names], HOLDOUT[column_names])
    assert result["flagged"] is False
    for name in ("exact_copies", "closer_to_training"):
        test = result["tests"][name]
        assert test["attack"] + test["control"] == pytest.approx(1)
        assert test["attack"] == pytest.approx(0.5, abs=0.02)


def test_inference_and_singling_out_match_known_rates():
    """Ten patients in each group have a unique pair of values. The synthetic table copies the members' pairs."""

    def build_table(shift):
        unique_values = [f"v{number}" for number in range(10)]
        return pd.DataFrame(
            {"a": unique_values + ["usual"] * 30, "b": [*np.roll(unique_values, shift)] + ["usual"] * 30}
        )

    source = PartitionedTable.from_data(build_table(0))
    context = EvaluationContext.from_data(source, build_table(0), build_table(1), min_patient_count=1)
    tests = compute_privacy_metrics(source, context)["tests"]
    for name in ("attribute_inference", "singling_out"):
        assert (tests[name]["attack"], tests[name]["control"]) == (10 / 40, 0)


def test_repeated_visits_count_as_one_patient():
    def repeat_visits(frame):
        return frame.loc[frame.index.repeat(1 + frame["prior_visits"] * 3)]

    result = run_privacy_tests(INDEPENDENT, repeat_visits(TRAIN), repeat_visits(HOLDOUT))
    assert (result["patients_a_side"], get_flagged_tests(result)) == (500, set())
    assert result["tests"]["whole_histories"]["status"] == "inconclusive"  # No synthetic patient has two visits.


def test_training_patients_are_excluded_from_controls():
    assert run_privacy_tests(INDEPENDENT, holdout=pd.concat([HOLDOUT[:300], TRAIN[:200]]))["patients_a_side"] == 300
    assert run_privacy_tests(INDEPENDENT, holdout=TRAIN)["flagged"] is None


def test_small_samples_can_fail_but_not_pass():
    result = run_privacy_tests(INDEPENDENT, TRAIN[:70], HOLDOUT[:30])
    assert (result["flagged"], result["too_few"]) == (None, "patients")
    assert run_privacy_tests(TRAIN[:70], TRAIN[:70], HOLDOUT[:30])["flagged"] is True
    assert run_privacy_tests(INDEPENDENT[:50])["too_few"] == "synthetic rows"


def test_p_values_match_scipy():
    fisher_p_value = fisher_exact([[12, 88], [9, 291]], "greater").pvalue
    assert AttackResult.from_counts(12, 100, 9, 300).p == pytest.approx(fisher_p_value)

    def compute_sum_difference(first, second, axis):
        return first.sum(axis) - second.sum(axis)

    rng = np.random.default_rng(0)
    member_successes = rng.poisson(0.52, 300).astype(float)
    control_successes = rng.poisson(0.5, 300).astype(float)
    permutation_p_value = permutation_test(
        (member_successes, control_successes), compute_sum_difference, alternative="greater", rng=rng
    ).pvalue
    approximate_p_value = AttackResult.from_patient_successes(member_successes, control_successes, 300).p
    assert 0.003 < permutation_p_value <= approximate_p_value < 2 * permutation_p_value


def test_max_cosine_similarities_match_scikit_learn():
    context = EvaluationContext.from_data(PartitionedTable.from_data(INDEPENDENT), TRAIN[:100], HOLDOUT[:100])
    expected = cosine_similarity(build_feature_matrix(context.train), build_feature_matrix(context.holdout)).max(axis=1)
    similarities = cosine_membership.compute_max_similarities(context.train, context.holdout, 3)
    assert similarities.max(axis=0) == pytest.approx(expected, abs=1e-5)


def test_precision_and_recall_match_known_counts():
    member_similarities = np.array([0.85, 0.75, 0.65, 0.1])
    control_similarities = np.array([0.7, 0.6, 0, 0])
    precision, recall = cosine_membership.compute_precision_recall(member_similarities, control_similarities, 1)
    assert precision == pytest.approx([3 / 5, 2 / 3, 1, np.nan], nan_ok=True)
    assert recall.tolist() == [0.75, 0.5, 0.25, 0]
