"""Check the `first` and `continues` fields of a schema's `visits` against the real rows, before they are stored."""

import numpy as np

from scoehr.common.errors import ScoehrError
from scoehr.preprocessing.fit import MAX_VIOLATION_FRACTION
from scoehr.preprocessing.transforms import FitContext
from scoehr.schema.parsed_table import ParsedTable
from scoehr.schema.visit_order import VisitOrdering
from scoehr.schema.visit_spec import VisitSpec

_MAX_EXCEPTION_FRACTION = 0.01
_MIN_SUPPORT_COUNT = 20


def sanitize_determined_values(visit_spec: VisitSpec, context: FitContext, ordering: VisitOrdering) -> VisitSpec:
    """Return `visit_spec` without the constants and offsets that fewer than k patients have.

    Args:
        visit_spec: The schema's `visits`.
        context: The rows of `ordering`, in its order.
        ordering: The patient and the visit index of each row.

    Raises:
        ScoehrError: If the real rows contradict an entry.
    """

    def is_common_entry(field: str, name: str, is_match: np.ndarray, row_indices: np.ndarray) -> bool:
        if len(is_match) and np.mean(~is_match) > MAX_VIOLATION_FRACTION:
            raise ScoehrError(
                f"The schema's `visits.{field}` entry for {name!r} fails in more than {MAX_VIOLATION_FRACTION:.0%} "
                "of the visits that it applies to."
            )
        return len(np.unique(ordering.patient_indices[row_indices[is_match]])) >= context.min_patient_count

    first_rows = np.flatnonzero(ordering.visit_indices == 0)
    later_rows = np.flatnonzero(ordering.visit_indices)
    first_values = {
        name: value
        for name, value in visit_spec.first.items()
        if is_common_entry("first", name, visit_spec.match_first_value(context.table, name)[first_rows], first_rows)
    }
    continuations = {}
    for name, continuation in visit_spec.continues.items():
        row_indices = later_rows[context.table.is_present(continuation.previous)[later_rows - 1]]
        is_match = continuation.match_rows(context.table, name, row_indices - 1, row_indices)
        if is_common_entry("continues", name, is_match, row_indices):
            continuations[name] = continuation
    return visit_spec.model_copy(update={"first": first_values, "continues": continuations})


def parse_first_values(visit_spec: VisitSpec, table: ParsedTable) -> dict[str, float | str | None]:
    """Return each value of `visit_spec.first` as the number or label that most often represents it in `table`."""
    parsed_values: dict[str, float | str | None] = {}
    for name in visit_spec.first:
        column = table.columns[name]
        value_index = np.bincount(column.value_indices[visit_spec.match_first_value(table, name)]).argmax()
        numbers, labels = column.get_distinct_values()
        parsed_values[name] = labels[value_index] if np.isnan(numbers[value_index]) else float(numbers[value_index])
    return parsed_values


def find_strictly_increasing_columns(visit_spec: VisitSpec, table: ParsedTable) -> list[str]:
    """Return the time columns that almost always exceed their bound from the previous visit.

    Args:
        visit_spec: The columns with a `first` value, and a numeric order column or interval end, are tested.
        table: The real rows, with `previous_visit_bounds`.
    """
    time_columns = {visit_spec.order, *(entry.previous for entry in visit_spec.continues.values())}
    names = []
    for name, bounds in table.previous_visit_bounds.items():
        if name in visit_spec.first or (name in time_columns and name in visit_spec.rising):
            increments = table.get_numbers(name) - bounds
            if _is_almost_always(increments[~np.isnan(increments)] > 0):
                names.append(name)
    return names


def has_only_terminal_endings(visit_spec: VisitSpec, table: ParsedTable, ordering: VisitOrdering) -> bool:
    """Return whether almost every history in `table`, sorted by `ordering`, ends with a value of `visit_spec.last`."""
    return _is_almost_always(visit_spec.is_terminal_visit(table)[~ordering.has_next_visit])


def _is_almost_always(mask: np.ndarray) -> bool:
    return bool(mask.sum() >= _MIN_SUPPORT_COUNT and np.mean(~mask) <= _MAX_EXCEPTION_FRACTION)
