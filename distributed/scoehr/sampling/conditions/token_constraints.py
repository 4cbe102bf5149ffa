"""Compile conditions on table columns to constraints on the model's features.

The constraints are necessary but not always sufficient, so decoded rows are also checked against the conditions.
"""

from collections.abc import Sequence

import numpy as np

from scoehr.common.parsed_column import Label, ParsedColumn
from scoehr.preprocessing.codec import TableCodec
from scoehr.preprocessing.transforms.base import ColumnTransform
from scoehr.sampling.conditions.column_domain import NUMERIC_PLACEHOLDER_LABELS
from scoehr.sampling.conditions.predicates import (
    CodeCondition,
    Condition,
    ConditionRejectedError,
    Intervals,
    ValueCondition,
    format_conditions,
    intersect_intervals,
    overlaps_intervals,
)
from scoehr.sampling.conditions.token_masks import build_token_mask, iterate_constraint_arcs, map_to_determinant_column


class TokenConstraints:
    """The token masks and quantile intervals that some conditions imply.

    Attributes:
        token_masks: The allowed tokens of each constrained token column, as booleans of shape (tokens,).
        any_of_mask_groups: Groups of masks by column. A row must satisfy at least one mask of each group, because a
            code can occur in several columns.
        quantile_intervals: The allowed quantiles of each constrained Gaussianized column.
        conditioned_columns: The columns whose masks come directly from a condition. The other masks follow from
            schema rules, which the model mostly satisfies without guidance.
    """

    def __init__(self, conditions: Sequence[Condition], codec: TableCodec) -> None:
        """Compile `conditions` for `codec`, and raise `ConditionRejectedError` if they are unsatisfiable."""
        self._codec = codec
        self.token_masks: dict[str, np.ndarray] = {}
        self.any_of_mask_groups: list[dict[str, np.ndarray]] = []
        self.quantile_intervals: dict[str, Intervals] = {}
        for condition in conditions:
            if isinstance(condition, ValueCondition):
                self._add_value_condition(condition)
            elif condition.must_contain:
                self._add_code_condition(condition)
        self.conditioned_columns = set(self.token_masks)
        self._propagate_constraints()
        if not all(mask.any() for mask in self.token_masks.values()) or not all(self.quantile_intervals.values()):
            raise ConditionRejectedError(f"no row can satisfy {format_conditions(conditions)} under the table's rules")

    def _restrict_tokens(self, feature_name: str, mask: np.ndarray) -> bool:
        """Intersect the mask of `feature_name` with `mask`, and return whether that removed a token."""
        feature_name, mask = map_to_determinant_column(self._codec, feature_name, mask)
        current_mask = self.token_masks.get(feature_name, True)
        has_changed = bool((current_mask & ~mask).any())
        if has_changed:
            self.token_masks[feature_name] = current_mask & mask
        return has_changed

    def _restrict_quantiles(self, feature_name: str, intervals: Intervals) -> None:
        current_intervals = self.quantile_intervals.get(feature_name, [(0, 1)])
        self.quantile_intervals[feature_name] = intersect_intervals(current_intervals, intervals)

    def _add_value_condition(self, condition: ValueCondition) -> None:
        column_name = condition.column_name
        transform = self._codec.transform_pipeline.transform_by_column.get(column_name)
        if encoder := self._codec.column_encoders.get(column_name):
            point_mass_labels = {
                label
                for label, number in (transform.get_numbers_by_label() if transform else {}).items()
                if any(lower <= number <= upper for lower, upper in condition.intervals)
            }
            allowed_labels = condition.labels | point_mass_labels
            output_values = transform.get_output_values(column_name) if transform else []
            if condition.intervals or not condition.labels.isdisjoint(output_values):
                allowed_labels = allowed_labels.union(NUMERIC_PLACEHOLDER_LABELS)
            bin_mask = overlaps_intervals(condition.intervals, *encoder.compute_bin_bounds())
            self._restrict_tokens(column_name, build_token_mask(encoder, bin_mask, allowed_labels.__contains__))
            if (
                encoder.quantile_function
                and encoder.output_head == "score"
                and (transform is None or transform.supports_quantile_conditions)
                and not condition.labels
                and not point_mass_labels
            ):
                lower_cdf, upper_cdf = encoder.quantile_function.compute_cdf_intervals(np.array(condition.intervals))
                intervals = list(zip(lower_cdf[:, 0].tolist(), upper_cdf[:, 1].tolist(), strict=True))
                self._restrict_quantiles(column_name, intervals)
        if transform and transform.features_apply_to_all_rows:
            self._restrict_derived_features(condition, transform)

    def _restrict_derived_features(self, condition: ValueCondition, transform: ColumnTransform) -> None:
        numbers = transform.enumerate_numbers(condition.intervals)
        if numbers is None:
            return
        value_count = len(numbers) + len(condition.labels)
        if not value_count:
            return
        matching_values = ParsedColumn(numbers, tuple(condition.labels), np.arange(value_count))
        masks, quantile_ranges = self._codec.encode_condition(condition.column_name, matching_values)
        for feature_name, mask in masks.items():
            self._restrict_tokens(feature_name, mask)
        for feature_name, (lower, upper) in quantile_ranges.items():
            self._restrict_quantiles(feature_name, [(float(lower), float(upper))])

    def _add_code_condition(self, condition: CodeCondition) -> None:
        any_of_masks: dict[str, np.ndarray] = {}
        for feature_name, labels in self._find_code_labels(condition).items():
            encoder = self._codec.column_encoders.get(feature_name)
            if not encoder or encoder.quantile_function:
                return
            label_mask = build_token_mask(encoder, False, labels.__contains__)
            determinant_name, mask = map_to_determinant_column(self._codec, feature_name, label_mask)
            if mask.all():
                return
            if mask.any():
                any_of_masks[determinant_name] = any_of_masks.get(determinant_name, False) | mask
        if len(any_of_masks) == 1:
            self._restrict_tokens(*any_of_masks.popitem())
        elif any_of_masks:
            self.any_of_mask_groups.append(any_of_masks)

    def _find_code_labels(self, condition: CodeCondition) -> dict[str, frozenset[Label]]:
        """Return, for each feature that can encode a code of `condition`, the labels that do so."""
        transform = self._codec.transform_pipeline.transform_by_column.get(condition.column_names[0])
        if transform and transform.encodes_code_set:
            return transform.find_code_labels(condition.codes)
        return dict.fromkeys(condition.column_names, condition.codes)

    def _propagate_constraints(self) -> None:
        """Enforce arc consistency: remove tokens that are compatible with no allowed token of another column."""
        has_changed = True
        while has_changed:
            has_changed = False
            for source_name, target_name, is_compatible in iterate_constraint_arcs(self._codec):
                if source_name in self.token_masks:
                    supported_tokens = is_compatible[self.token_masks[source_name]].any(0)
                    has_changed |= self._restrict_tokens(target_name, supported_tokens)
