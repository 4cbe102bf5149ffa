"""Find the inputs at which a formula has a required result: within its clip bounds, or an observed value."""

import numpy as np

from scoehr.common.parsed_column import ParsedColumn, ParsedColumns
from scoehr.preprocessing.column_encoder import ColumnEncoder
from scoehr.preprocessing.quantile_function import QuantileFunction
from scoehr.preprocessing.transforms import TransformPipeline
from scoehr.preprocessing.transforms.expressions import ExpressionTransform
from scoehr.privacy.disclosure_control import ColumnBounds
from scoehr.schema.column_types import ModeledType
from scoehr.schema.constraints import ExpressionConstraint, ParsedTable
from scoehr.schema.constraints.arithmetic import is_numeric_type

_NEWTON_ITERATION_COUNT = 8
_RELATIVE_STEP = 1e-6
_INWARD_FRACTIONS = (0, 0.003, 0.01, 0.03, 0.1)
"""The distances from a bound, as fractions of the range, that are targeted until the rounded result is within it."""
_KEY_GRID_SIZE = 4001


def list_solvable_inputs(
    constraint: ExpressionConstraint, encoders: dict[str, ColumnEncoder]
) -> dict[str, QuantileFunction]:
    """Return the distribution of each input of `constraint` that has numbers in `encoders`, the finest grid first."""
    functions = {
        name: function
        for name in constraint.input_columns
        if name in encoders and (function := encoders[name].quantile_function)
    }
    return dict(sorted(functions.items(), key=lambda item: -len(item[1].point_masses) - len(item[1].knots)))


def solve_formula_input(
    constraint: ExpressionConstraint,
    table: ParsedTable,
    name: str,
    quantile_function: QuantileFunction,
    targets: np.ndarray,
) -> np.ndarray:
    """Solve a formula for one input by Newton's method. The caller must check each solution.

    Args:
        constraint: A formula with a numeric result.
        table: The other inputs, and the initial values.
        name: The input to solve for.
        quantile_function: The distribution of that input. Solutions are snapped to its support.
        targets: The required results, shape (row_count,).

    Returns:
        The input's values, shape (row_count,).
    """
    lower_bound, median, upper_bound = quantile_function.compute_inverse_cdf(np.array([0, 0.5, 1]))
    step = _RELATIVE_STEP * (upper_bound - lower_bound)
    numbers = np.nan_to_num(table.get_numbers(name), nan=median)
    for _ in range(_NEWTON_ITERATION_COUNT):
        results = constraint.compute_results(table, {name: numbers})
        with np.errstate(all="ignore"):
            slopes = (constraint.compute_results(table, {name: numbers + step}) - results) / step
            corrections = (targets - results) / slopes
        numbers = (numbers + np.where(np.isfinite(corrections), corrections, 0)).clip(lower_bound, upper_bound)
    if not quantile_function.knots:
        return quantile_function.snap_to_support(numbers)
    # Unlike `snap_to_support`, this does not prefer a frequent value to a nearer one.
    return quantile_function.compute_inverse_cdf(np.mean(quantile_function.compute_cdf_intervals(numbers), axis=0))


def move_results_into_bounds(
    table: ParsedTable,
    clipped_mask: np.ndarray,
    pipeline: TransformPipeline,
    encoders: dict[str, ColumnEncoder],
    column_bounds: dict[str, ColumnBounds],
) -> ParsedColumns:
    """Change one input in each row whose numeric formula exceeds a clip bound, so that the result is at that bound.

    Rejecting those rows would remove both tails of the result, where clipping only moves them to the bounds.

    Args:
        table: The reconstructed columns.
        clipped_mask: The rows in which any column was clipped, shape (row_count,).
        pipeline: Provides the formulas. Only an input that no transform replaces or compares with is changed.
        encoders: The encoder of each feature.
        column_bounds: The clip bounds of each reconstructed column.

    Returns:
        The changed input columns. Every derived column must be computed again from them.
    """
    constraints = [
        transform.constraint
        for transform in pipeline.transforms
        if isinstance(transform, ExpressionTransform)
        and is_numeric_type(table.column_types[transform.constraint.column])
    ]
    if not constraints or not clipped_mask.any():
        return {}
    fixed_columns = set(pipeline.transform_by_column)
    for transform in pipeline.transforms:
        fixed_columns.update(transform.dependency_columns if transform.precedes_order_repair else ())
    clipped_rows = table.take_rows(np.flatnonzero(clipped_mask))
    moved_names = []
    for constraint in constraints:
        for name, quantile_function in list_solvable_inputs(constraint, encoders).items():
            if name not in fixed_columns and _move_input(
                constraint, clipped_rows, name, quantile_function, column_bounds[constraint.column]
            ):
                moved_names.append(name)
    source_indices = np.cumsum(clipped_mask) - 1
    return {
        name: table.columns[name].replace_rows(clipped_mask, clipped_rows.columns[name].take_rows(source_indices))
        for name in moved_names
    }


def _move_input(
    constraint: ExpressionConstraint,
    table: ParsedTable,
    name: str,
    quantile_function: QuantileFunction,
    bounds: ColumnBounds,
) -> bool:
    """Change column `name` of `table` in place where that brings the result within `bounds`. Return whether it did."""
    if bounds.lower_bound is None or bounds.upper_bound is None:
        return False
    original_column = table.columns[name]
    for fraction in _INWARD_FRACTIONS:
        results = constraint.compute_expected_values(table)
        is_outside = (results < bounds.lower_bound) | (results > bounds.upper_bound)
        if not is_outside.any():
            break
        margin = fraction * (bounds.upper_bound - bounds.lower_bound)
        targets = results.clip(bounds.lower_bound + margin, bounds.upper_bound - margin)
        solutions = ParsedColumn.from_numbers(solve_formula_input(constraint, table, name, quantile_function, targets))
        results = constraint.compute_expected_values(ParsedTable(table.columns | {name: solutions}, table.column_types))
        is_solved = is_outside & (results >= bounds.lower_bound) & (results <= bounds.upper_bound)
        table.columns[name] = table.columns[name].replace_rows(is_solved, solutions)
    return table.columns[name] is not original_column


def find_formula_keys(
    name: str,
    values: ParsedColumn,
    pipeline: TransformPipeline,
    encoders: dict[str, ColumnEncoder],
    column_types: dict[str, ModeledType],
) -> tuple[str, ParsedColumn]:
    """Convert a condition on a step function, such as an age group, to a condition on its input.

    Args:
        name: The column of the condition.
        values: One row for each value that satisfies the condition.
        pipeline: Provides the formula of `name`.
        encoders: The encoder of each feature.
        column_types: The types of the table's modeled columns.

    Returns:
        The input and a dense grid of its matching numbers, or `name` and `values` if the condition has no conversion.
    """
    transform = pipeline.transform_by_column.get(name)
    if not isinstance(transform, ExpressionTransform) or transform.key_column not in encoders:
        return name, values
    key_name = transform.dependency_columns[0]
    quantile_function = encoders[key_name].quantile_function
    labels = {values.distinct_labels[index] for index in np.unique(values.value_indices)}
    if (
        not quantile_function
        or key_name in pipeline.transform_by_column
        or not labels <= {*transform.get_output_values(name)}
    ):
        return name, values
    grid = quantile_function.compute_inverse_cdf(np.linspace(0, 1, _KEY_GRID_SIZE))
    keys = ParsedColumn.from_numbers(np.union1d(grid, quantile_function.point_masses))
    results = transform.compute_column(ParsedTable({key_name: keys}, column_types))
    is_match = np.any([results.has_label(label) for label in labels], axis=0)
    return (key_name, keys.take_rows(is_match)) if is_match.any() else (name, values)
