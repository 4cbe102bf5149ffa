"""The model's input specification, and the order in which the autoregressive decoder samples columns."""

import re
from collections import defaultdict
from collections.abc import Hashable, Mapping
from functools import cached_property
from itertools import chain
from typing import Self

import numpy as np
from pydantic import Field

from scoehr.common.frozen_model import FrozenModel

MAX_BLOCK_COUNT = 24
MAX_COLUMN_ENTROPY_WEIGHT = 0.5
"""Caps a column's entropy in nats when blocks are filled, so that one column does not use several blocks' budget."""
HIGH_CARDINALITY_THRESHOLD = 100
MIN_NUMERIC_TOKEN_COUNT = 6
MAX_FLAG_LIKE_CARDINALITY = 4
MAX_DEDICATED_BLOCK_COUNT = 16
MIN_DEDICATED_BLOCK_CARDINALITY = 10
"""The low-cardinality columns with the most tokens each start a block. Within a block, columns interact only through
pairwise weights, which are sparse."""
MIN_REFERENCE_TOKEN_FREQUENCY = 0.75
MIN_SAME_PREFIX_FLAG_COUNT = 5
MIN_SAME_LABELS_FLAG_COUNT = 15
SERIES_FEATURE_COUNT = 22
RECENT_ITEM_CLASS_COUNT = 6


class ContextSpec(FrozenModel):
    """The additional inputs of a child table's model.

    A *series* is a column or a category that is followed through a parent's steps, such as a laboratory test. The
    leading series are the continuous columns.
    """

    size: int
    """The length of the vector that describes the parent, the ancestors and the step's position."""
    series_count: int
    series_tokens: list[tuple[int, int, int, int]]
    """A series, an output, a token column and a token. Output 0 is the series' presence, and 1 an exact repeat."""
    item_column: int | None
    """The token column whose recent tokens are biased, such as a diagnosis."""
    effective_row_count: int
    """The size of a table of independent rows that needs the same regularization."""


class FeatureSpec(FrozenModel):
    """The model's inputs. A row has a token for each token column and a Gaussianized value for each continuous one."""

    token_frequencies: list[list[float]]
    """For each token column, the fraction of rows that have each token."""
    continuous_indicator_columns: list[int]
    """For each continuous column, the token column whose token 0 marks a numeric value, or -1 if all are numeric."""
    low_cardinality_blocks: list[list[int]]
    """The low-cardinality token columns in sampling order, partitioned into blocks of about equal entropy."""
    high_cardinality_columns: list[int]
    """The high-cardinality token columns, which are sampled last."""
    numeric_token_counts: dict[int, int] = Field(default_factory=dict)
    """For each numeric token column, how many of its leading tokens are numbers. They are in ascending order."""
    flag_groups: list[list[int]] = Field(default_factory=list)
    """Flag columns whose names start with the same word, or else that have the same labels, in sampling order."""
    has_visits: bool = False
    """Whether each row is accompanied by its patient's history."""
    context: ContextSpec | None = None
    """With `has_visits`: set for a child table, whose plan and not a column determines where a history ends."""
    code_tokens: list[tuple[int, int, int]] = Field(default_factory=list)
    """The column, token and code index of each token that represents a medical code."""
    code_prefix_groups: list[tuple[int, int]] = Field(default_factory=list)
    """For each code index, the indices of its two-character and one-character prefix groups."""
    terminal_tokens: list[tuple[int, int]] = Field(default_factory=list)
    """With `has_visits`: the (column, token) pairs that end a history. The last column says whether a visit follows."""
    visit_group_boundaries: list[int] = Field(default_factory=list)
    """With `has_visits`: the first visit number of each group that has its own embedding and termination rate."""
    token_coordinates: dict[int, list[list[float] | None]] = Field(default_factory=dict)
    """For the paper's encoding: the coordinates in [0, 1] of each token of a numeric or cyclic column."""
    quantile_curves: list[tuple[list[float], list[float]]] = Field(default_factory=list)
    """For the paper's encoding: each continuous column's quantile levels, and its min-max scaled values at them."""

    @classmethod
    def from_token_frequencies(
        cls,
        token_frequencies: list[list[float]],
        continuous_indicator_columns: list[int],
        numeric_token_counts: dict[int, int] | None = None,
    ) -> Self:
        """Create a specification, and choose the sampling order and the blocks of its token columns.

        Args:
            token_frequencies: For each token column, the fraction of rows that have each token.
            continuous_indicator_columns: For each continuous column, its indicator token column, or -1.
            numeric_token_counts: The number of numeric tokens by column. A column with fewer than
                `MIN_NUMERIC_TOKEN_COUNT` is treated as categorical.
        """
        entropies = _compute_entropies(token_frequencies)
        cardinalities = [len(frequencies) for frequencies in token_frequencies]
        numeric_counts = {
            column: count for column, count in (numeric_token_counts or {}).items() if count >= MIN_NUMERIC_TOKEN_COUNT
        }

        def get_sampling_rank(column: int) -> tuple[float, ...]:
            """Order numbers, then categories, then flags: an outcome is learned best after its predictors."""
            cardinality = cardinalities[column]
            if column in numeric_counts:
                return 0, -cardinality, -entropies[column]
            if cardinality > MAX_FLAG_LIKE_CARDINALITY:
                return 1, cardinality, -entropies[column]
            return 2, -cardinality, -entropies[column]

        columns = range(len(token_frequencies))
        high_cardinality_columns = [column for column in columns if cardinalities[column] > HIGH_CARDINALITY_THRESHOLD]
        high_cardinality_columns.sort(key=lambda column: column not in numeric_counts)
        low_cardinality_columns = sorted(set(columns) - set(high_cardinality_columns), key=get_sampling_rank)
        return cls(
            token_frequencies=token_frequencies,
            continuous_indicator_columns=continuous_indicator_columns,
            low_cardinality_blocks=_partition_into_blocks(low_cardinality_columns, cardinalities, entropies),
            high_cardinality_columns=high_cardinality_columns,
            numeric_token_counts=numeric_counts,
        )

    @cached_property
    def column_blocks(self) -> list[list[int]]:
        """All token columns in sampling order. Each high-cardinality column is a block of its own."""
        return self.low_cardinality_blocks + [[column] for column in self.high_cardinality_columns]

    @cached_property
    def reference_tokens(self) -> list[int]:
        """Each column's reference token, whose logit is fixed at 0, or its cardinality if it has none.

        A reference token has no weights, which makes sparse rows cheap. Its effects must then be learned as the
        absence of every other token, which fails if the other tokens are numerous and frequent.
        """
        return [_select_reference_token(frequencies) for frequencies in self.token_frequencies]

    @property
    def column_entropies(self) -> np.ndarray:
        """The entropy of each token column, in nats."""
        return _compute_entropies(self.token_frequencies)

    def find_flag_groups(self, column_names: list[str], column_labels: list[list[str | None]]) -> list[list[int]]:
        """Return the value for `flag_groups`.

        Every low-cardinality column with a reference token is a flag, including a count that is mostly 0.

        Args:
            column_names: The name of each token column.
            column_labels: The label of each token of each token column.
        """
        flag_columns = [
            column
            for column in chain(*self.low_cardinality_blocks)
            if self.reference_tokens[column] < len(self.token_frequencies[column])
        ]
        prefixes = {column: re.split(r"[\W_\d]", column_names[column])[0] for column in flag_columns}
        prefix_groups = _group_columns_by_key(prefixes, MIN_SAME_PREFIX_FLAG_COUNT)
        grouped_columns = set(chain(*prefix_groups))
        label_sets = {
            column: frozenset(column_labels[column]) for column in flag_columns if column not in grouped_columns
        }
        return prefix_groups + _group_columns_by_key(label_sets, MIN_SAME_LABELS_FLAG_COUNT)

    def is_high_cardinality(self, column: int) -> bool:
        """Return whether the token column with index `column` is a high-cardinality column."""
        return column in self.high_cardinality_columns


def _partition_into_blocks(columns: list[int], cardinalities: list[int], entropies: np.ndarray) -> list[list[int]]:
    """Split `columns` into consecutive blocks of about equal capped entropy."""
    largest_columns = sorted(columns, key=lambda column: -cardinalities[column])[:MAX_DEDICATED_BLOCK_COUNT]
    weights = np.minimum(entropies, MAX_COLUMN_ENTROPY_WEIGHT)
    block_budget = weights[columns].sum() / MAX_BLOCK_COUNT
    blocks: list[list[int]] = []
    block_weight = np.inf
    for column in columns:
        starts_block = column in largest_columns and cardinalities[column] >= MIN_DEDICATED_BLOCK_CARDINALITY
        if starts_block or block_weight + weights[column] / 2 >= block_budget:
            blocks.append([])
            block_weight = 0
        blocks[-1].append(column)
        block_weight += weights[column]
    return blocks


def _select_reference_token(frequencies: list[float]) -> int:
    if len(frequencies) == 2 or max(frequencies) >= MIN_REFERENCE_TOKEN_FREQUENCY:
        return int(np.argmax(frequencies))
    return len(frequencies)


def _group_columns_by_key(keys_by_column: Mapping[int, Hashable], min_group_size: int) -> list[list[int]]:
    groups = defaultdict(list)
    for column, key in keys_by_column.items():
        groups[key].append(column)
    return [group for group in groups.values() if len(group) >= min_group_size]


def _compute_entropies(token_frequencies: list[list[float]]) -> np.ndarray:
    return np.array([-np.dot(frequencies, np.log(np.maximum(frequencies, 1e-12))) for frequencies in token_frequencies])
