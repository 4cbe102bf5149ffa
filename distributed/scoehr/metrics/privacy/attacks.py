"""The privacy attacks, and the decision whether each one shows a leak.

To add a test, write a method of `PrivacyAttackSuite` and list it in `PRIVACY_TESTS`.
"""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from sklearn.metrics import roc_curve

from scoehr.io.partitions import PartitionedTable
from scoehr.metrics.data.blocks import BlockAggregates, BlockAggregator
from scoehr.metrics.data.context import EvaluationContext, create_named_rng
from scoehr.metrics.data.encoded_table import EncodedTable, UndefinedMetricError
from scoehr.metrics.data.matrices import (
    DISTANCE_RATIO_OFFSET,
    SquaredDistanceIndex,
    build_bin_indicator_matrix,
    build_one_hot_matrix,
)
from scoehr.metrics.privacy.hypothesis_tests import AttackResult
from scoehr.metrics.privacy.identifier_reuse import convert_to_bytes, find_reused_values
from scoehr.metrics.privacy.imputation_attack import ImputeFunction, measure_imputation_leakage
from scoehr.metrics.privacy.nearest_neighbors import (
    AttributeInferenceAttack,
    MembershipSample,
    compute_neighbor_statistics,
    count_exact_matches,
)
from scoehr.metrics.privacy.sequence_membership import compute_sequence_membership_scores
from scoehr.metrics.privacy.status import FLAGGED, INCONCLUSIVE, NOT_APPLICABLE, PASSED, add_overall_status
from scoehr.metrics.sequences import VisitSequenceSample, build_sequence_aggregators
from scoehr.metrics.utility.tasks import try_compute_metric
from scoehr.schema.patient_groups import count_distinct_patients

FAMILYWISE_ERROR_RATE = 0.01
"""The maximum probability that any test flags a table without a leak, controlled by the Bonferroni correction."""
MIN_PATIENTS_PER_GROUP = 200
"""With fewer members or controls, a table with 5% copied rows could pass."""
ATTRIBUTE_INFERENCE_ROW_COUNT = 2_000
MAX_PREDICATE_COUNT = 5_000
MAX_PREDICATE_COLUMN_COUNT = 4

_DISTANCE_PAIR_BUDGET = 200_000_000
"""The search costs real rows times synthetic rows, so a smaller synthetic table is compared with more real rows."""
_MIN_ROWS_PER_GROUP = 5_000
_MAX_ROWS_PER_GROUP = 20_000
_PREDICATE_BATCH_SIZE = 250
_ROC_POINT_COUNT = 60


class PrivacyAttackSuite:
    """Runs the privacy attacks on one synthetic table.

    The constructor samples the real tables and builds `aggregators`. The caller runs these over the synthetic table,
    adds a random sample of its rows under the key `sample`, and passes the result to `evaluate_attacks`.
    """

    def __init__(
        self,
        context: EvaluationContext,
        source: PartitionedTable,
        impute_function: ImputeFunction | None = None,
        tests: "Mapping[str, PrivacyTest] | None" = None,
    ) -> None:
        """Prepare the attacks. `aggregators` stays empty if a group has fewer than two patients.

        Args:
            context: The real tables.
            source: The synthetic table.
            impute_function: The model's imputation. Without it, the imputation attack is skipped.
            tests: The tests to run, by name. The default is `PRIVACY_TESTS`.
        """
        self.context = context
        self.synthetic_row_count = source.row_count
        self.impute_function = impute_function
        self.tests = {
            name: test
            for name, test in (tests or PRIVACY_TESTS).items()
            if context.schema.visits or not test.requires_visit_sequences
        }
        if not impute_function:
            del self.tests["completion"]
        rng = create_named_rng(context.seed, "privacy")
        rows_per_group = np.clip(_DISTANCE_PAIR_BUDGET // source.row_count, _MIN_ROWS_PER_GROUP, _MAX_ROWS_PER_GROUP)
        self.membership_sample = MembershipSample.from_context(context, int(rows_per_group), rng)
        self.patients_per_group = self.membership_sample.patients_per_group
        self.sampled_train_fraction = len(self.membership_sample.source_row_indices[0]) / len(context.train)
        self.aggregators: dict[str, BlockAggregator] = {}
        self.attribute_attacks: dict[str, AttributeInferenceAttack] = {}
        self.withheld_values: dict[str, pa.Array] = {}
        self.untested_columns: list[str] = []
        if self.patients_per_group < 2:
            return
        self._prepare_record_matching(rng)
        self._prepare_attribute_inference(rng)
        self._prepare_identifier_matching(source)
        self.aggregators |= build_sequence_aggregators(context, source.row_count)

    def _prepare_record_matching(self, rng: np.random.Generator) -> None:
        self.reference_distances = self.membership_sample.compute_reference_distances(rng)
        distance_index = SquaredDistanceIndex.from_encoded_table(self.membership_sample.encoded_table)
        self.aggregators["neighbors"] = partial(compute_neighbor_statistics, distance_index, self.reference_distances)
        real_hashes = np.append(self.context.train.compute_row_hashes(), self.context.holdout.compute_row_hashes())
        self.unique_row_hashes, self.row_hash_indices = np.unique(real_hashes, return_inverse=True)
        self.aggregators["exact_matches"] = partial(count_exact_matches, self.unique_row_hashes)

    def _prepare_attribute_inference(self, rng: np.random.Generator) -> None:
        self.attribute_inference_sample = MembershipSample.from_context(
            self.context, ATTRIBUTE_INFERENCE_ROW_COUNT, rng
        )
        table = self.attribute_inference_sample.encoded_table
        first_half, second_half = np.array_split(rng.permutation(len(table.columns)), 2)
        if len(second_half):
            self.attribute_attacks = {
                "second_half_inference": AttributeInferenceAttack.from_encoded_table(table, first_half, second_half),
                "first_half_inference": AttributeInferenceAttack.from_encoded_table(table, second_half, first_half),
            }
        self.aggregators.update(self.attribute_attacks)

    def _prepare_identifier_matching(self, source: PartitionedTable) -> None:
        member_rows, control_rows = self.membership_sample.source_row_indices
        first_block = next(source.partitions[0].iterate_tables())
        for name in self.context.schema.unmodeled_columns:
            if name in self.context.absent_column_names:
                continue
            member_values = convert_to_bytes(self.context.train_table[name].take(member_rows))
            control_values = convert_to_bytes(self.context.holdout_table[name].take(control_rows))
            if member_values is None or control_values is None or convert_to_bytes(first_block[name]) is None:
                self.untested_columns.append(name)
            else:
                self.withheld_values[name] = pa.concat_arrays([member_values, control_values])
        self.aggregators["reused_values"] = partial(find_reused_values, self.withheld_values)

    def _compute_membership_scores(self, aggregates: BlockAggregates) -> np.ndarray:
        """Return each patient's calibrated distance-to-closest-record score, shape (2, patients_per_group).

        A row's score is its distance to the nearest other real patient, divided by its distance to the nearest
        synthetic row. A patient's score is the maximum over their rows.
        """
        real_distances = self.reference_distances + DISTANCE_RATIO_OFFSET
        synthetic_distances = aggregates["neighbors"].min_distances + DISTANCE_RATIO_OFFSET
        return self.membership_sample.compute_max_by_patient(real_distances / synthetic_distances)

    def _compare_row_matches(self, match_counts: np.ndarray) -> AttackResult:
        """Test whether more synthetic rows match members than controls, given each real row's `match_counts`."""
        member_counts, control_counts = self.membership_sample.sum_by_patient(match_counts)
        return AttackResult.from_patient_successes(member_counts, control_counts, self.synthetic_row_count)

    def _compare_patient_counts(self, member_count: int, control_count: int) -> AttackResult:
        return AttackResult.from_counts(member_count, self.patients_per_group, control_count, self.patients_per_group)

    def measure_membership_auc(self, aggregates: BlockAggregates) -> AttackResult:
        """Measure the AUC of distance-based membership inference from `aggregates`."""
        return AttackResult.from_scores(*self._compute_membership_scores(aggregates))

    def measure_membership_tpr(self, aggregates: BlockAggregates) -> AttackResult:
        """Measure membership inference from `aggregates` by its true positive rate at 1% false positives or fewer."""
        member_scores, control_scores = self._compute_membership_scores(aggregates)
        max_false_positives = self.patients_per_group // 100
        threshold = np.sort(control_scores)[-1 - max_false_positives]
        return self._compare_patient_counts((member_scores > threshold).sum(), (control_scores > threshold).sum())

    def measure_sequence_membership(self, aggregates: BlockAggregates) -> AttackResult:
        """Measure the AUC of distance-based membership inference on the whole visit sequences in `aggregates`."""
        synthetic_sample = VisitSequenceSample.from_synthetic_aggregates(self.context, aggregates)
        return AttackResult.from_scores(*compute_sequence_membership_scores(self.membership_sample, synthetic_sample))

    def measure_exact_copies(self, aggregates: BlockAggregates) -> AttackResult:
        """Measure the exact match rate from `aggregates`. A match is divided equally among identical real rows."""
        member_rows, control_rows = self.membership_sample.source_row_indices
        hash_indices = self.row_hash_indices[np.append(member_rows, len(self.context.train) + control_rows)]
        duplicate_counts = np.bincount(hash_indices)[hash_indices]
        return self._compare_row_matches(aggregates["exact_matches"][hash_indices] / duplicate_counts)

    def measure_near_copies(self, aggregates: BlockAggregates) -> AttackResult:
        """Measure the rate of near copies from `aggregates`, by a nearest-neighbor distance ratio test."""
        return self._compare_row_matches(aggregates["neighbors"].near_copy_counts)

    def measure_nearest_neighbor_rate(self, aggregates: BlockAggregates) -> AttackResult:
        """Run the holdout distance-to-closest-record test on `aggregates`: how often the nearest row is a member's."""
        return self._compare_row_matches(aggregates["neighbors"].nearest_neighbor_counts)

    def measure_unique_record_copies(self, aggregates: BlockAggregates) -> AttackResult:
        """Measure the rate of replicated uniques from `aggregates`: rows equal to a record of exactly one patient.

        This test uses the whole training table. The control is the same rate among holdout patients' rows.
        """
        train = self.context.train
        train_hash_indices = self.row_hash_indices[: len(train)]
        holdout_hash_indices = self.row_hash_indices[len(train) :]
        control_hash_indices = holdout_hash_indices[~np.isin(self.context.holdout.patient_ids, train.patient_ids)]
        is_unique = count_distinct_patients(train_hash_indices, train.patient_ids, len(self.unique_row_hashes)) == 1
        copy_count = aggregates["exact_matches"][is_unique].sum()
        control_count = is_unique[control_hash_indices].sum()
        return AttackResult.from_counts(copy_count, self.synthetic_row_count, control_count, len(control_hash_indices))

    def measure_attribute_inference(self, aggregates: BlockAggregates) -> AttackResult:
        """Measure nearest-neighbor attribute inference from `aggregates`.

        The result is the fraction of a patient's non-modal cells that are inferred from the other half of the columns.
        """
        if not self.attribute_attacks:
            raise UndefinedMetricError("it needs two columns")
        correct_counts = sum(aggregates[name].correct_counts for name in self.attribute_attacks)
        target_counts = sum((attack.target_bins >= 0).sum(axis=0) for attack in self.attribute_attacks.values())
        return self.attribute_inference_sample.compare_accuracies(np.array(correct_counts), np.array(target_counts))

    def measure_imputation_attack(self, aggregates: BlockAggregates) -> AttackResult:
        """Measure attribute inference by the model's own imputation, which does not use `aggregates`."""
        assert self.impute_function
        return measure_imputation_leakage(self.context, self.impute_function)

    def measure_singling_out(self, aggregates: BlockAggregates) -> AttackResult:
        """Measure predicate singling out: the fraction of predicates that match exactly one real patient.

        Each predicate is the conjunction of the rarest cells of one synthetic row in `aggregates`.
        """
        rng = create_named_rng(self.context.seed, "predicates")
        sample: EncodedTable = aggregates["sample"].sample_rows(MAX_PREDICATE_COUNT, rng)
        bin_counts = [column.bin_count for column in sample.columns]
        bin_offsets = np.cumsum([0, *bin_counts[:-1]])[:, None]
        global_bins = sample.compute_bin_indices() + bin_offsets
        cell_frequencies = np.bincount(global_bins.ravel())[global_bins]
        term_count = min(MAX_PREDICATE_COLUMN_COUNT, len(sample.columns))
        rarest_columns = np.argsort(cell_frequencies, axis=0, kind="stable")[:term_count]
        predicate_bins = np.take_along_axis(global_bins, rarest_columns, axis=0)
        predicates = sum(build_one_hot_matrix(term_bins, sum(bin_counts)) for term_bins in predicate_bins)

        real_table = self.membership_sample.encoded_table
        patient_count = 2 * self.patients_per_group
        bin_to_row_matrix = build_bin_indicator_matrix(real_table).T.tocsr()
        row_to_patient_matrix = build_one_hot_matrix(real_table.patient_ids, patient_count)
        success_counts = np.zeros(patient_count)
        for start in range(0, len(sample), _PREDICATE_BATCH_SIZE):
            batch = predicates[start : start + _PREDICATE_BATCH_SIZE]  # type: ignore[index]
            row_matches = batch @ bin_to_row_matrix == term_count
            patient_matches = row_matches.astype(np.float32) @ row_to_patient_matrix
            has_single_match = np.diff(patient_matches.indptr) == 1
            success_counts += np.bincount(patient_matches[has_single_match].indices, minlength=patient_count)
        member_counts, control_counts = success_counts.reshape(2, self.patients_per_group)
        return AttackResult.from_patient_successes(member_counts, control_counts, len(sample))

    def measure_identifier_reuse(self, aggregates: BlockAggregates) -> AttackResult:
        """Measure exact identifier matching from `aggregates`: the fraction of patients whose withheld value recurs.

        The result is that of the column with the largest excess, with a Bonferroni correction for the column count.
        """
        if not self.withheld_values and self.untested_columns:
            raise UndefinedMetricError("no identifier or text column has a type that can be compared")
        if not self.withheld_values:
            raise UndefinedMetricError("the synthetic table has no identifier or text column")
        counts_per_column = [
            (self.membership_sample.sum_by_patient(is_reused) > 0).sum(axis=1)
            for is_reused in aggregates["reused_values"]
        ]
        member_count, control_count = max(counts_per_column, key=lambda counts: counts[0] - counts[1])
        result = self._compare_patient_counts(member_count, control_count)
        return replace(result, p=min(1.0, result.p * len(counts_per_column)))

    def detect_reuse_by_column(self, aggregates: BlockAggregates) -> dict[str, bool] | None:
        """Return whether `aggregates` has any member's value in each withheld column, or None if nothing was tested."""
        if not self.aggregators:
            return None
        is_member = self.membership_sample.encoded_table.patient_ids < self.patients_per_group
        return {
            name: bool(is_reused[is_member].any())
            for name, is_reused in zip(self.withheld_values, aggregates["reused_values"], strict=True)
        }

    def evaluate_attacks(self, aggregates: BlockAggregates) -> dict[str, Any]:
        """Return each test's result and `status` from `aggregates`, and the overall `status` and `flagged`."""
        results: dict[str, Any] = {
            "patients_a_side": self.patients_per_group,
            "training_share": self.sampled_train_fraction,
            "tests": {},
        }
        if self.aggregators:
            results["tests"] = {
                name: try_compute_metric(self._run_test, test, aggregates) for name, test in self.tests.items()
            }
            results["roc"] = self._compute_roc_curve(aggregates)
        insufficient_sample = None
        if self.patients_per_group < MIN_PATIENTS_PER_GROUP:
            insufficient_sample = "patients"
        elif self.synthetic_row_count < MIN_PATIENTS_PER_GROUP:
            insufficient_sample = "synthetic rows"
        for name, test_result in results["tests"].items():
            test_result["title"] = self.tests[name].title
            test_result["status"] = self._get_status(name, test_result, is_underpowered=bool(insufficient_sample))
        return add_overall_status(results | {"too_few": insufficient_sample, "untested_columns": self.untested_columns})

    def _compute_roc_curve(self, aggregates: BlockAggregates) -> dict[str, np.ndarray]:
        """Return the membership attack's ROC curve on a logarithmic grid that starts at k false positives."""
        labels = np.repeat([1, 0], self.patients_per_group)
        scores = self._compute_membership_scores(aggregates).ravel()
        false_positive_rates, true_positive_rates, _ = roc_curve(labels, scores)
        min_rate = min(self.context.min_patient_count / self.patients_per_group, 0.5)
        grid = np.geomspace(min_rate, 1, _ROC_POINT_COUNT)
        return {"false_positives": grid, "true_positives": np.interp(grid, false_positive_rates, true_positive_rates)}

    def _get_status(self, test_name: str, test_result: dict[str, Any], is_underpowered: bool) -> str:
        if test_result.get("flagged"):
            return FLAGGED
        if test_name == "reused_identifiers" and self.untested_columns:
            return INCONCLUSIVE
        if test_name == "reused_identifiers" and not self.withheld_values:
            return NOT_APPLICABLE
        if is_underpowered or "undefined" in test_result or test_result["effect"] >= test_result["least_effect"]:
            return INCONCLUSIVE
        return PASSED

    def _run_test(self, test: "PrivacyTest", aggregates: BlockAggregates) -> dict[str, Any]:
        """Run one attack. It is flagged if its excess is significant and reaches the minimum effect size."""
        result = test.attack_function(self, aggregates)
        effect_size = result.attack - result.control
        min_effect_size = test.min_effect_size
        if test.scales_with_sample_fraction:
            min_effect_size *= self.sampled_train_fraction
        is_significant = result.p <= FAMILYWISE_ERROR_RATE / len(self.tests)
        return asdict(result) | {
            "effect": effect_size,
            "least_effect": min_effect_size,
            "beyond_chance": is_significant,
            "flagged": bool(is_significant and effect_size >= min_effect_size),
        }


@dataclass(frozen=True)
class PrivacyTest:
    """An attack, with the threshold at which it shows a leak."""

    title: str
    attack_function: Callable[[PrivacyAttackSuite, BlockAggregates], AttackResult]
    min_effect_size: float
    """The smallest excess over the control that counts as a leak."""
    scales_with_sample_fraction: bool = False
    """Whether the test counts matches to sampled members only, so that `min_effect_size` scales with their fraction."""
    requires_visit_sequences: bool = False
    """Whether the test applies only to tables in which patients have several visits."""


PRIVACY_TESTS = {
    "membership_auc": PrivacyTest("membership (AUC)", PrivacyAttackSuite.measure_membership_auc, 0.05),
    "membership_tpr": PrivacyTest("membership at 1% false positives", PrivacyAttackSuite.measure_membership_tpr, 0.02),
    "whole_histories": PrivacyTest(
        "membership by whole history (AUC)",
        PrivacyAttackSuite.measure_sequence_membership,
        0.05,
        requires_visit_sequences=True,
    ),
    "exact_copies": PrivacyTest(
        "exact copies", PrivacyAttackSuite.measure_exact_copies, 0.01, scales_with_sample_fraction=True
    ),
    "unique_copies": PrivacyTest("copies of unique records", PrivacyAttackSuite.measure_unique_record_copies, 0.01),
    "near_copies": PrivacyTest(
        "near copies", PrivacyAttackSuite.measure_near_copies, 0.02, scales_with_sample_fraction=True
    ),
    "closer_to_training": PrivacyTest("nearest real patient", PrivacyAttackSuite.measure_nearest_neighbor_rate, 0.2),
    "attribute_inference": PrivacyTest("attribute inference", PrivacyAttackSuite.measure_attribute_inference, 0.05),
    "completion": PrivacyTest("completing a partial row", PrivacyAttackSuite.measure_imputation_attack, 0.05),
    "singling_out": PrivacyTest("singling out", PrivacyAttackSuite.measure_singling_out, 0.05),
    "reused_identifiers": PrivacyTest("reused identifiers and text", PrivacyAttackSuite.measure_identifier_reuse, 0.01),
}
