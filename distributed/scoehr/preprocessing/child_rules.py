"""Decide how each rule of a child table is enforced.

The step table has no column for the time, the row number, or a long table's item and values, and it holds the other
times as distances. Its codec cannot enforce a rule on them, so the rule is applied to the output rows.
"""

from collections.abc import Collection

import pyarrow as pa

from scoehr.schema.constraints import AnyConstraint, FormulaConstraint, FunctionalDependencyConstraint
from scoehr.schema.constraints.arithmetic import is_numeric_type
from scoehr.schema.database_schema import TableSchema
from scoehr.schema_inference.relations.time_columns import find_secondary_time_columns


def find_unenforceable_rules(table: pa.Table, schema: TableSchema, is_pivoted: bool) -> list[AnyConstraint]:
    """Return the rules that so few generated rows would satisfy by chance that rejection cannot enforce them.

    Args:
        table: The real rows of a child table.
        schema: Its complete schema.
        is_pivoted: Whether the table is long and has no children.
    """
    time_columns = set()
    if schema.time:
        time_columns = {schema.time.column, *find_secondary_time_columns(table, schema, schema.time)}
    item_columns = set()
    value_columns = set()
    if schema.long and is_pivoted:
        item_columns = {schema.long.item}
        value_columns = {*schema.long.values, *schema.long.attributes}

    def is_enforceable(rule: AnyConstraint) -> bool:
        names = set(rule.column_names)
        if not names & (time_columns | item_columns | value_columns):
            return True
        if len(names) == 2 and names & item_columns and names & value_columns:  # each item has its own distribution
            return not (isinstance(rule, FunctionalDependencyConstraint) and rule.column in item_columns)
        if isinstance(rule, FunctionalDependencyConstraint):
            return False
        if isinstance(rule, FormulaConstraint):
            is_computable = is_numeric_type(schema.modeled_columns[rule.column])
            is_computable &= rule.column not in time_columns | item_columns | value_columns
            return is_computable or names <= time_columns
        return rule.why is None or not names & value_columns

    return [rule for rule in schema.rules if not is_enforceable(rule)]


def select_output_rules(schema: TableSchema, converted_columns: Collection[str]) -> list[AnyConstraint]:
    """Return the rules of `schema` that involve `converted_columns`, or a column that is computed from one of them."""
    rules: list[AnyConstraint] = [rule for rule in schema.rules if not isinstance(rule, FunctionalDependencyConstraint)]
    names = set(converted_columns)
    while True:
        selected_rules = [rule for rule in rules if names & set(rule.column_names)]
        computed_columns = {rule.column for rule in selected_rules if isinstance(rule, FormulaConstraint)}
        if computed_columns <= names:
            return selected_rules
        names |= computed_columns
