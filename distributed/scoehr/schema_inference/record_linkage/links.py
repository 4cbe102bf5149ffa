"""Key links, each of which groups rows by patient. Patients are the connected components of a table's links."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from scoehr.schema_inference.record_linkage.factorized_columns import (
    MISSING_CODE,
    FactorizedColumn,
    combine_codes,
    forward_fill_codes,
)

PLACEHOLDER_FREQUENCY_RATIO = 5
"""A placeholder is at least this many times as frequent as the median value."""
_PLACEHOLDER_KEY_PATTERN = r"(?i)^([0\W]+|[9\W]{5,}|[1\W]{7,}|[x\W]+|-\d+(\.0)?|123\W?45\W?6789)$"

type ColumnGetter = Callable[[str], FactorizedColumn]


@dataclass(frozen=True)
class KeyLink:
    """Assigns rows with equal values of `column` and `additional_key_columns` to the same patient."""

    column: str
    additional_key_columns: tuple[str, ...] = ()
    is_forward_filled: bool = False
    """Whether `column` is present only in each patient's first row."""
    stable_columns: tuple[str, ...] = ()
    """The columns that are constant within a patient."""

    @property
    def scope_columns(self) -> list[str]:
        """The columns, such as the site, within which the values of `column` restart."""
        return [name for name in self.additional_key_columns if name not in self.stable_columns]

    def compute_group_ids(self, get_column: ColumnGetter) -> np.ndarray:
        """Return each row's group, or `MISSING_CODE` if its key is missing or a placeholder, shape (row_count,).

        Args:
            get_column: Returns the table's column with a given name.
        """
        column = get_column(self.column)
        group_ids = column.codes.astype(np.int64)
        for code in find_placeholder_codes(column):
            group_ids[group_ids == code] = MISSING_CODE
        if self.is_forward_filled:
            group_ids = forward_fill_codes(group_ids)
        if not self.additional_key_columns:
            return group_ids
        composite_codes = combine_codes([group_ids, *(get_column(name).codes for name in self.additional_key_columns)])
        return np.where(group_ids == MISSING_CODE, MISSING_CODE, composite_codes)


def find_placeholder_codes(column: FactorizedColumn) -> list[int]:
    """Return the codes of values in `column`, such as 000-00-0000, that denote a missing key and must not link rows."""
    if len(column.distinct_values) < 2 or "binary" in str(column.distinct_values.type):
        return []
    frequent_codes = np.flatnonzero(column.value_counts >= PLACEHOLDER_FREQUENCY_RATIO * np.median(column.value_counts))
    is_placeholder = pc.match_substring_regex(
        column.distinct_values.take(frequent_codes).cast(pa.string()), _PLACEHOLDER_KEY_PATTERN
    )
    return frequent_codes[is_placeholder.to_numpy(zero_copy_only=False)].tolist()


def compute_connected_components(groupings: Iterable[np.ndarray], row_count: int) -> np.ndarray:
    """Merge groupings transitively: two rows are connected if any grouping has them in the same group.

    Args:
        groupings: Arrays of group IDs, with `MISSING_CODE` for ungrouped rows, each of shape (row_count,).
        row_count: The number of rows.

    Returns:
        Each row's connected component, numbered from 0 in order of first appearance, shape (row_count,).
    """
    sources = [np.arange(row_count)]
    targets = [np.arange(row_count)]
    for group_ids in groupings:
        row_indices = np.flatnonzero(group_ids != MISSING_CODE)
        _, first_indices, inverse = np.unique(group_ids[row_indices], return_index=True, return_inverse=True)
        sources.append(row_indices)
        targets.append(row_indices[first_indices][inverse])
    edges = (np.concatenate(sources), np.concatenate(targets))
    graph = sparse.coo_array((np.ones(len(edges[0]), bool), edges), shape=(row_count, row_count))
    return connected_components(graph, directed=False)[1].astype(np.int64)
