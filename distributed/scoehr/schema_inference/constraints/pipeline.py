"""Validate the user's declared constraints and run the mining passes that discover the others."""

import pyarrow as pa

from scoehr.common.errors import ScoehrError, require_columns
from scoehr.schema.column_types import CodeListType
from scoehr.schema.constraints import (
    AnyConstraint,
    CodeListConstraint,
    ExpressionConstraint,
    ParsedTable,
    get_code_list_constraints,
)
from scoehr.schema.table_schema import Schema
from scoehr.schema_inference.constraints import (
    arithmetic,
    combinations,
    composite_values,
    exclusions,
    flag_groups,
    functional_dependencies,
    level_conditions,
    numeric_formulas,
    thresholds,
)
from scoehr.schema_inference.constraints.code_lists import apply_declared_code_lists, infer_code_lists
from scoehr.schema_inference.constraints.miner import ConstraintMiner

_MINING_PASSES = (
    composite_values.mine_date_part_formulas,
    arithmetic.mine_elapsed_time_constraints,
    arithmetic.mine_equality_constraints,
    arithmetic.mine_sum_constraints,
    numeric_formulas.mine_numeric_formulas,
    thresholds.mine_threshold_formulas,
    composite_values.mine_concatenation_formulas,
    functional_dependencies.mine_functional_dependencies,
    flag_groups.mine_one_hot_constraints,
    flag_groups.mine_any_of_constraints,
    arithmetic.mine_order_constraints,
    exclusions.mine_co_missingness_constraints,
    combinations.mine_allowed_combinations,
    exclusions.mine_exclusion_constraints,
    combinations.mine_branching_constraints,
    level_conditions.mine_level_conditions,
)
"""Passes that remove a column from the model run first, so that later passes can skip that column."""


def infer_constraints(table: pa.Table, schema: Schema, declared_schema: Schema) -> Schema:
    """Return `schema` with the declared constraints and, unless mining is disabled, the mined ones.

    Args:
        table: The real data.
        schema: The schema with complete column types and the patient key.
        declared_schema: The user's schema.

    Raises:
        ScoehrError: If a declared constraint is not applicable to its columns.
    """
    schema = apply_declared_code_lists(schema, declared_schema)
    constraints = [
        _complete_formula(constraint, table, schema) if isinstance(constraint, ExpressionConstraint) else constraint
        for constraint in declared_schema.rules
        if _check_constraint_applicability(constraint, schema)
    ]
    schema = schema.model_copy(update={"rules": constraints})
    should_mine = declared_schema.should_mine_constraints
    schema = infer_code_lists(table, schema, declared_schema, should_mine_constraints=should_mine)
    if should_mine and schema.modeled_columns:
        miner = ConstraintMiner(table, schema)
        for run_pass in _MINING_PASSES:
            run_pass(miner)
        schema = schema.model_copy(update={"rules": miner.constraints})
        schema = composite_values.infer_text_concatenations(table, schema, declared_schema.columns)
    constrained_columns = {constraint.columns[0] for constraint in get_code_list_constraints(schema.rules)}
    default_code_list_constraints = [
        CodeListConstraint(columns=[name])
        for name, column_type in schema.columns.items()
        if isinstance(column_type, CodeListType) and name not in constrained_columns
    ]
    return schema.model_copy(update={"rules": [*schema.rules, *default_code_list_constraints]})


def _complete_formula(constraint: ExpressionConstraint, table: pa.Table, schema: Schema) -> ExpressionConstraint:
    """Infer the precision of a formula that the user wrote. Raise `ScoehrError` if it applies to no row of `table`."""
    if constraint.why is not None:
        return constraint
    column_types = schema.modeled_columns
    columns = {name: column_types[name].parse_column(table[name]) for name in constraint.column_names}
    parsed_table = ParsedTable(columns, column_types)
    if not constraint.find_applicable_rows(parsed_table).any():
        raise ScoehrError(
            f"The schema's 'formula' rule for {constraint.column!r} applies to no row: its `when` is never true, or "
            "an input is always missing or not a number."
        )
    return numeric_formulas.infer_formula_precision(constraint, parsed_table)


def _check_constraint_applicability(constraint: AnyConstraint, schema: Schema) -> bool:
    """Return whether `constraint` is applicable to the column types of `schema`.

    A previously mined constraint (one with a `why`) is discarded when one of its columns changes type. An
    inapplicable constraint that the user wrote raises `ScoehrError`.
    """
    column_types = schema.modeled_columns
    column_names = constraint.column_names
    require_columns(column_names, schema.columns, f"The schema's {constraint.rule!r} rule")
    unmodeled_columns = [name for name in column_names if name not in column_types]
    if unmodeled_columns:
        error_message: str | None = f"{unmodeled_columns[0]!r} is not learned"
    elif len(set(column_names)) < len(column_names):
        error_message = "it names a column twice"
    else:
        error_message = constraint.validate_column_types(column_types)
    if error_message and constraint.why is None:
        raise ScoehrError(
            f"The schema's {constraint.rule!r} rule on {', '.join(column_names)} cannot apply: {error_message}."
        )
    return not error_message
