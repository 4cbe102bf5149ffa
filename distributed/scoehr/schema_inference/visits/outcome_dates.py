"""Constrain the date of a terminal outcome to be present exactly when that outcome occurs.

The constraint miner samples one row per patient, so with long histories it sees too few last visits to find this.
"""

import numpy as np

from scoehr.common.missing_values import is_missing_label
from scoehr.schema.constraints import AnyConstraint, ConditionalPresenceConstraint, ParsedTable
from scoehr.schema.visit_spec import VisitSpec
from scoehr.schema_inference.constraints.miner import NO_VIOLATIONS_REASON
from scoehr.schema_inference.visits.event_missingness import MIN_EXPECTED_COUNT


def add_terminal_event_constraints(
    constraints: list[AnyConstraint], table: ParsedTable, visit_spec: VisitSpec
) -> list[AnyConstraint]:
    """Return `constraints` with a `present` constraint for each terminal date that coincides with an outcome.

    Args:
        constraints: The constraints so far. A pair of columns that already has a constraint is skipped.
        table: All visits.
        visit_spec: Its `last` field lists the terminal dates and outcome values.
    """
    constraints = list(constraints)
    date_columns = [name for name, values in visit_spec.last.items() if values == "filled"]
    for date_column in date_columns:
        is_present = table.is_present(date_column)
        if is_present.sum() < MIN_EXPECTED_COUNT:
            continue
        for outcome_column, values in visit_spec.last.items():
            if isinstance(values, str) or not np.array_equal(is_present, table.match_values(outcome_column, values)):
                continue
            if any(set(constraint.column_names) == {date_column, outcome_column} for constraint in constraints):
                continue
            other_labels = [label for label in table.columns[outcome_column].distinct_labels if label not in values]
            presence_constraint = ConditionalPresenceConstraint(
                column=date_column,
                when=outcome_column,
                filled_at=values,
                empty_at=list(dict.fromkeys(None if is_missing_label(label) else label for label in other_labels)),
                why=NO_VIOLATIONS_REASON,
            )
            constraints.append(presence_constraint)
    return constraints
