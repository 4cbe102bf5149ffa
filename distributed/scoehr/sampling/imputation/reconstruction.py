"""Decode a sample to table columns, restore the observed values, and make derived columns consistent with them."""

from copy import deepcopy

import numpy as np

from scoehr.common.parsed_column import UNKNOWN_LABEL, ParsedColumn, ParsedColumns
from scoehr.common.rounding import compute_rounded_sum
from scoehr.preprocessing.codec import TableCodec
from scoehr.preprocessing.formula_inversion import list_solvable_inputs, solve_formula_input
from scoehr.preprocessing.transforms.expressions import ConditionalExpressionTransform, ExpressionTransform
from scoehr.sampling.conditions.column_domain import ColumnDomain
from scoehr.schema.column_types import DateType, OrderedType
from scoehr.schema.constraints import ExpressionConstraint, ParsedTable
from scoehr.schema.constraints.arithmetic import is_numeric_type
from scoehr.schema.constraints.functional_dependencies import FunctionalDependencyConstraint


def decode_with_observed_values(
    observed_table: ParsedTable,
    tokens: np.ndarray,
    gaussianized_values: np.ndarray,
    codec: TableCodec,
    rng: np.random.Generator,
) -> tuple[ParsedColumns, np.ndarray]:
    """Decode a sample, keeping the observed values.

    Args:
        observed_table: Every modeled column, with `UNKNOWN_LABEL` for unobserved values.
        tokens: Shape (rows, token columns).
        gaussianized_values: Shape (rows, Gaussianized columns).
        codec: The model's codec.
        rng: The generator for decoding.

    Returns:
        The completed columns, and whether a sampled value violates a rule in each row, shape (rows,).
    """
    column_types = observed_table.column_types
    sampled_columns: ParsedColumns = {}

    def decode_rows(fixed_columns: ParsedColumns, decoding_rng: np.random.Generator) -> ParsedTable:
        def restore_fixed_values(name: str, column: ParsedColumn) -> ParsedColumn:
            return column.replace_rows(~fixed_columns[name].has_label(UNKNOWN_LABEL), fixed_columns[name])

        def record_and_restore(name: str, column: ParsedColumn) -> ParsedColumn:
            sampled_columns[name] = column
            return restore_fixed_values(name, column)

        columns, _ = codec.reconstruct_columns(tokens, gaussianized_values, decoding_rng, record_and_restore)
        # The repair of an order violation may have swapped a fixed value, so restore them again.
        return ParsedTable({name: restore_fixed_values(name, columns[name]) for name in fixed_columns}, column_types)

    completed_table = decode_rows(observed_table.columns, deepcopy(rng))
    sampled_table = ParsedTable(sampled_columns, column_types)
    if solved_columns := _solve_unobserved_inputs(observed_table, completed_table, sampled_table, codec):
        completed_table = decode_rows(observed_table.columns | solved_columns, rng)
    return completed_table.columns, find_sampled_violations(observed_table, completed_table, codec)


def find_sampled_violations(observed_table: ParsedTable, completed_table: ParsedTable, codec: TableCodec) -> np.ndarray:
    """Return whether each row violates a constraint that involves an unobserved value."""

    def find_unobserved_rows(column_names: list[str]) -> np.ndarray:
        return np.any([observed_table.columns[name].has_label(UNKNOWN_LABEL) for name in column_names], axis=0)

    violation_mask = np.zeros(len(completed_table), bool)
    for constraint in codec.table_schema.rules:
        if isinstance(constraint, FunctionalDependencyConstraint):
            continue
        has_unobserved = find_unobserved_rows(constraint.column_names)
        if has_unobserved.any():
            violation_mask |= has_unobserved & constraint.find_violations(completed_table)
    for transform in codec.transform_pipeline.transforms:
        is_violated = transform.find_violations(completed_table)
        if is_violated.any():
            column_names = [*transform.source_columns, *transform.dependency_columns]
            violation_mask |= is_violated & find_unobserved_rows(column_names)
    return violation_mask


def _solve_unobserved_inputs(
    observed_table: ParsedTable, completed_table: ParsedTable, sampled_table: ParsedTable, codec: TableCodec
) -> ParsedColumns:
    """Solve for the unobserved inputs of observed derived values, such as the admission date of a discharge date.

    Args:
        observed_table: The observed values.
        completed_table: The decoded rows, with the observed values restored.
        sampled_table: The decoded value of each column before its observed values were restored.
        codec: The model's codec.

    Returns:
        The columns in which a value was solved, with their observed values too.
    """
    solved_columns: ParsedColumns = {}
    for transform in reversed(codec.transform_pipeline.transforms):
        if isinstance(transform, ExpressionTransform | ConditionalExpressionTransform):
            fixed_columns = observed_table.columns | solved_columns
            solved_columns |= _solve_formula_inputs(transform.constraint, fixed_columns, completed_table, codec)
        linear_inputs = transform.get_linear_inputs()
        if not linear_inputs:
            continue
        output_name = transform.source_columns[0]
        fixed_table = ParsedTable(observed_table.columns | solved_columns, observed_table.column_types)
        residuals = fixed_table.get_numbers(output_name) - sampled_table.get_numbers(output_name)
        for input_name, slope in linear_inputs:
            column_type = observed_table.column_types[input_name]
            if not isinstance(column_type, OrderedType):
                continue
            bounds = ColumnDomain.from_codec(codec, input_name).numeric_bounds
            if not bounds:
                continue
            solutions = compute_rounded_sum(completed_table.get_numbers(input_name), slope * residuals)
            input_transform = codec.transform_pipeline.transform_by_column.get(input_name)
            if input_transform:
                solutions = input_transform.snap_numbers(solutions)
            if isinstance(column_type, DateType):
                solutions = np.rint(solutions / column_type.unit_seconds)
            input_column = solved_columns.get(input_name, observed_table.columns[input_name])
            is_within_bounds = (bounds[0] <= solutions) & (solutions <= bounds[1])
            is_solved = input_column.has_label(UNKNOWN_LABEL) & (residuals != 0) & is_within_bounds
            if is_solved.any():
                solved_columns[input_name] = input_column.replace_rows(is_solved, ParsedColumn.from_numbers(solutions))
                residuals = np.where(is_solved, 0, residuals)
    return solved_columns


def _solve_formula_inputs(
    constraint: ExpressionConstraint, fixed_columns: ParsedColumns, completed_table: ParsedTable, codec: TableCodec
) -> ParsedColumns:
    """Solve a formula for one unobserved input in each row that has its result, such as the weight for a BMI.

    Args:
        constraint: The formula.
        fixed_columns: The observed and the already solved values.
        completed_table: The decoded rows, which supply the other inputs.
        codec: The model's codec.

    Returns:
        The columns in which a value was solved, with their fixed values too.
    """
    if not is_numeric_type(completed_table.column_types[constraint.column]):
        return {}
    current_columns = {
        name: completed_table.columns[name].replace_rows(
            ~fixed_columns[name].has_label(UNKNOWN_LABEL), fixed_columns[name]
        )
        for name in constraint.column_names
    }
    table = ParsedTable(current_columns, completed_table.column_types)
    targets = fixed_columns[constraint.column].to_numbers()
    is_pending = ~np.isnan(targets) & (constraint.compute_expected_values(table) != targets)
    solved_columns = {}
    for name, quantile_function in list_solvable_inputs(constraint, codec.column_encoders).items():
        is_solvable = is_pending & fixed_columns[name].has_label(UNKNOWN_LABEL)
        if not is_solvable.any():
            continue
        solutions = ParsedColumn.from_numbers(solve_formula_input(constraint, table, name, quantile_function, targets))
        solved_table = ParsedTable(current_columns | {name: solutions}, table.column_types)
        is_solved = (
            is_solvable & constraint.find_applicable_rows(solved_table) & ~constraint.find_violations(solved_table)
        )
        if is_solved.any():
            solved_columns[name] = fixed_columns[name].replace_rows(is_solved, solutions)
            is_pending &= ~is_solved
    return solved_columns
