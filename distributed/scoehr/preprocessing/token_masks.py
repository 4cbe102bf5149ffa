"""Compile pairwise constraints to masks of allowed token pairs, and repair the samples that violate them."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import product

import numpy as np

from scoehr.common.parsed_column import ParsedColumn
from scoehr.preprocessing.column_encoder import ColumnEncoder
from scoehr.schema.column_types import ModeledType
from scoehr.schema.constraints import Constraint, OrderConstraint, ParsedTable

_MAX_MASK_ELEMENTS = 4_000_000
_MAX_ORDER_REPAIR_PASSES = 3

_PairwiseMasks = dict[tuple[str, str], np.ndarray]


class ConstraintMasks:
    """The token-level form of the constraints between two features.

    Args:
        constraints: The constraints to compile. Only their pairwise implications are used.
        encoders: The encoder of each feature.
        column_types: The types of the table's modeled columns.
        derived_values: For each column that is not a feature but a function of one feature's token, that feature and
            the column's value for each of its tokens.
        sampled_features: Features that remain token columns even if another feature determines their token.
    """

    def __init__(
        self,
        constraints: Sequence[Constraint],
        encoders: dict[str, ColumnEncoder],
        column_types: dict[str, ModeledType],
        derived_values: Mapping[str, tuple[str, ParsedColumn]],
        sampled_features: Collection[str],
    ) -> None:
        self._token_frequencies = {name: np.array(encoder.token_frequencies) for name, encoder in encoders.items()}
        direct_masks: _PairwiseMasks = {}
        for constraint in constraints:
            for pairwise in constraint.to_pairwise_constraints():
                other_column = next(name for name in pairwise.column_names if name != pairwise.repair_column)
                names = (other_column, pairwise.repair_column)
                features = [derived_values[name][0] if name in derived_values else name for name in names]
                token_counts = [len(self._token_frequencies.get(feature, ())) for feature in features]
                is_maskable = min(token_counts) > 1 and token_counts[0] * token_counts[1] <= _MAX_MASK_ELEMENTS
                if not is_maskable or features[0] == features[1]:
                    continue
                other_values, repair_values = (
                    [derived_values[name][1]]
                    if name in derived_values
                    else _build_representative_values(encoders[name])
                    for name in names
                )
                is_allowed = _compute_pairwise_mask(pairwise, other_column, other_values, repair_values, column_types)
                _intersect_mask(direct_masks, features[0], features[1], is_allowed)

        self.dependent_columns: dict[str, tuple[str, np.ndarray]] = {}
        """For each feature that another determines, so that it is not sampled: the determinant and the token map."""
        for (determinant, dependent), is_allowed in direct_masks.items():
            if (
                (is_allowed.sum(1) == 1).all()
                and dependent not in self.dependent_columns
                and dependent not in sampled_features
                and self.find_root_determinant(determinant)[0] != dependent
            ):
                self.dependent_columns[dependent] = (determinant, is_allowed.argmax(1))
        self.dependent_columns = {name: self.find_root_determinant(name) for name in self.dependent_columns}

        self.pairwise_masks: _PairwiseMasks = {}
        """For features (a, b), `is_allowed[token of a, token of b]`. On a violation, b is resampled."""
        for (first_column, second_column), is_allowed in direct_masks.items():
            first_root, first_token_map = self.find_root_determinant(first_column)
            second_root, second_token_map = self.find_root_determinant(second_column)
            if first_root == second_root:
                continue
            root_mask = is_allowed[np.ix_(first_token_map, second_token_map)]
            if not root_mask.all():
                _intersect_mask(self.pairwise_masks, first_root, second_root, root_mask)

    def find_root_determinant(self, name: str) -> tuple[str, np.ndarray]:
        """Return the sampled feature that determines `name`, and the token of `name` for each of its tokens."""
        if name not in self.dependent_columns:
            return name, np.arange(len(self._token_frequencies[name]))
        determinant, token_map = self.dependent_columns[name]
        root, determinant_token_map = self.find_root_determinant(determinant)
        return root, token_map[determinant_token_map]

    def resample_invalid_tokens(self, tokens_by_name: dict[str, np.ndarray], rng: np.random.Generator) -> None:
        """Resample in place, from the marginal frequencies, the tokens that are unknown (-1) or violate a mask.

        Args:
            tokens_by_name: The tokens of each token column, shape (row_count,). A token is left unchanged if the
                masks allow no alternative.
            rng: The generator to sample with.
        """
        for name, tokens in tokens_by_name.items():
            if tokens.min(initial=0) < 0:
                is_unknown = tokens < 0
                frequencies = self._token_frequencies[name]
                tokens[is_unknown] = rng.choice(len(frequencies), is_unknown.sum(), p=frequencies)
        masks_by_repair_column = defaultdict(list)
        for (other_column, repair_column), is_allowed in self.pairwise_masks.items():
            masks_by_repair_column[repair_column].append((tokens_by_name[other_column], is_allowed))
        for name, masks in masks_by_repair_column.items():
            tokens = tokens_by_name[name]
            is_valid = np.logical_and.reduce([is_allowed[other_tokens, tokens] for other_tokens, is_allowed in masks])
            invalid_rows = np.flatnonzero(~is_valid)
            if not len(invalid_rows):
                continue
            is_candidate = np.logical_and.reduce(
                [is_allowed[other_tokens[invalid_rows]] for other_tokens, is_allowed in masks]
            )
            cumulative_weights = np.cumsum(is_candidate * self._token_frequencies[name], axis=1)
            thresholds = rng.random((len(invalid_rows), 1)) * cumulative_weights[:, -1:]
            sampled_tokens = (cumulative_weights <= thresholds).sum(1)
            tokens[invalid_rows] = np.where(cumulative_weights[:, -1] > 0, sampled_tokens, tokens[invalid_rows])


def repair_order_violations(
    table: ParsedTable, constraints: Sequence[Constraint], encoders: dict[str, ColumnEncoder]
) -> None:
    """Swap the two numbers that violate an order constraint, and snap each to its new column's support.

    Rejection would instead underrepresent the patients who have both numbers, and those whose numbers are close.

    Args:
        table: The decoded rows, which are modified in place.
        constraints: Only the order constraints between two numeric features are repaired.
        encoders: The encoder of each feature.
    """
    quantile_functions = {
        name: encoder.quantile_function for name, encoder in encoders.items() if encoder.quantile_function
    }
    order_constraints = [
        constraint
        for constraint in constraints
        if isinstance(constraint, OrderConstraint) and all(name in quantile_functions for name in constraint.columns)
    ]
    # In a chain such as min <= median <= max, a swap can violate the adjacent constraint.
    pass_count = min(len(order_constraints), _MAX_ORDER_REPAIR_PASSES)
    for constraint in order_constraints * pass_count:
        violation_mask = constraint.find_violations(table)
        if not violation_mask.any():
            continue
        violating_values = [table.columns[name].to_numbers()[violation_mask] for name in constraint.columns]
        for name, swapped_values in zip(constraint.columns, reversed(violating_values), strict=True):
            numbers = np.full(len(violation_mask), np.nan)
            numbers[violation_mask] = quantile_functions[name].snap_to_support(swapped_values)
            table.columns[name] = table.columns[name].replace_rows(violation_mask, ParsedColumn.from_numbers(numbers))


def _intersect_mask(masks: _PairwiseMasks, first_column: str, second_column: str, is_allowed: np.ndarray) -> None:
    """Intersect `is_allowed` into `masks`, in whichever orientation the pair of columns is already stored."""
    if (second_column, first_column) in masks:
        masks[second_column, first_column] = masks[second_column, first_column] & is_allowed.T
    else:
        masks[first_column, second_column] = masks.get((first_column, second_column), True) & is_allowed


def _compute_pairwise_mask(
    constraint: Constraint,
    other_column: str,
    other_representatives: list[ParsedColumn],
    repair_representatives: list[ParsedColumn],
    column_types: dict[str, ModeledType],
) -> np.ndarray:
    """Return the token pairs for which at least one pair of representative values satisfies `constraint`."""
    shape = (len(other_representatives[0]), len(repair_representatives[0]))
    other_tokens, repair_tokens = np.indices(shape).reshape(2, -1)
    violation_masks = []
    for other_values, repair_values in product(other_representatives, repair_representatives):
        columns = {
            other_column: other_values.take_rows(other_tokens),
            constraint.repair_column: repair_values.take_rows(repair_tokens),
        }
        violation_masks.append(constraint.find_violations(ParsedTable(columns, column_types)))
    return ~np.logical_and.reduce(violation_masks).reshape(shape)


def _build_representative_values(encoder: ColumnEncoder) -> list[ParsedColumn]:
    """Return columns with one value per token. A numeric bin is represented by its bounds and a non-round interior."""
    lower_bounds, upper_bounds = encoder.compute_bin_bounds()
    representatives = [lower_bounds]
    if not (lower_bounds == upper_bounds).all():
        representatives += [upper_bounds, lower_bounds + (upper_bounds - lower_bounds) / np.pi]
    labels = [*[None] * len(lower_bounds), *encoder.labels]
    label_padding = np.full(len(encoder.labels), np.nan)
    return [
        ParsedColumn.from_values(np.concatenate([numbers, label_padding]), labels, np.arange(len(labels)))
        for numbers in representatives
    ]
