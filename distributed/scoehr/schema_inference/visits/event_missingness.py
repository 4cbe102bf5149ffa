"""Find the columns that are always missing at certain events.

The constraint miner samples one row per patient, so it can lack the evidence for these constraints.
"""

import numpy as np

from scoehr.common.missing_values import is_missing_label
from scoehr.schema.column_types import CategoryType
from scoehr.schema.constraints import AnyConstraint, ConditionalPresenceConstraint, ParsedTable
from scoehr.schema_inference.constraints.miner import NO_VIOLATIONS_REASON
from scoehr.schema_inference.constraints.structural_zeros import find_structural_zeros

MIN_EXPECTED_COUNT = 10
"""The minimum number of violations expected by chance for the absence of violations to be significant."""


def add_event_presence_constraints(
    constraints: list[AnyConstraint], table: ParsedTable, event_columns: list[str]
) -> list[AnyConstraint]:
    """Return `constraints` with a `present` constraint for each column that is always missing at some events.

    Args:
        constraints: The constraints so far. A mined constraint on the same two columns is extended.
        table: All visits.
        event_columns: The columns that identify a visit's event. Only categorical ones are used.
    """
    constraints = list(constraints)
    other_columns = [name for name in table.column_types if name not in event_columns]
    for event_column in event_columns:
        if not isinstance(table.column_types[event_column], CategoryType):
            continue
        events = table.columns[event_column]
        event_counts = np.bincount(events.value_indices, minlength=len(events.distinct_labels))
        for name in other_columns:
            present_counts = np.bincount(events.value_indices, table.is_present(name), len(event_counts))
            # The rate is estimated from the events at which the column is present at least once.
            presence_rate = present_counts.sum() / max(int(event_counts[present_counts > 0].sum()), 1)
            is_always_missing = find_structural_zeros(present_counts, event_counts * presence_rate, MIN_EXPECTED_COUNT)
            labels = [events.distinct_labels[index] for index in np.flatnonzero(is_always_missing)]
            if not labels:
                continue
            base_constraint = _get_or_create_presence_constraint(constraints, name, event_column)
            empty_at = [*base_constraint.empty_at, *(None if is_missing_label(label) else label for label in labels)]
            constraints = [constraint for constraint in constraints if constraint is not base_constraint]
            constraints.append(base_constraint.model_copy(update={"empty_at": list(dict.fromkeys(empty_at))}))
    return constraints


def _get_or_create_presence_constraint(
    constraints: list[AnyConstraint], column: str, event_column: str
) -> ConditionalPresenceConstraint:
    """Return the mined `present` constraint of `column` on `event_column`, or a new one without conditions."""
    for constraint in constraints:
        if (
            isinstance(constraint, ConditionalPresenceConstraint)
            and constraint.column_names == [column, event_column]
            and constraint.why
        ):
            return constraint
    return ConditionalPresenceConstraint(column=column, when=event_column, why=NO_VIOLATIONS_REASON)
