"""Mine formulas between numeric columns: weighted sums, constant totals, and products of powers such as ratios."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from scoehr.common.parsed_column import ParsedColumn
from scoehr.common.rounding import get_exponent
from scoehr.schema.constraints import ExpressionConstraint, ParsedTable
from scoehr.schema.constraints.arithmetic import is_numeric_type
from scoehr.schema.constraints.formulas.syntax import format_column_name, format_literal, iterate_nodes, parse_formula
from scoehr.schema_inference.constraints.arithmetic import MAX_NUMERIC_COLUMN_COUNT
from scoehr.schema_inference.constraints.linear_relations import (
    MAX_TERM_COUNT,
    LinearRelation,
    find_constant_totals,
    find_linear_relations,
)
from scoehr.schema_inference.constraints.miner import ConstraintMiner

_MAX_CANDIDATE_VIOLATION_FRACTION = 0.1
_MAX_EXACT_VIOLATION_FRACTION = 0.03
"""A formula with more violations is assumed to have rounded inputs."""
_NEGLIGIBLE_VIOLATION_FRACTION = 0.004
_MAX_TIE_FRACTION = 0.2
_SUBSAMPLE_SIZE = 3_000
_MIN_RESULT_VALUE_COUNT = 8
"""A column with fewer distinct numbers is left to a lookup table."""
_MAX_DECIMALS = 8
_MIN_EXACT_FRACTION = 0.98
_COEFFICIENT_TOLERANCES = (0.05, 0.01, 2e-3, 3e-4, 3e-5, 1e-6)
_CONSTANT_TOLERANCES = (1, 0.2, 0.04, 0.004)
"""The changes to a formula's constant that are tried, as fractions of the rounding error of its result."""
_CONSTANT_STANDARD_ERROR_COUNT = 6
_MAX_DENOMINATOR = 12
_MAX_SIGNIFICANT_DIGITS = 8


def infer_decimals(column: ParsedColumn) -> int | None:
    """Return the number of decimals to which almost all numbers of `column` are rounded, or None if there is none."""
    numbers = column.distinct_numbers[
        np.unique(column.value_indices[column.value_indices < len(column.distinct_numbers)])
    ]
    is_float32 = (numbers.clip(-1e38, 1e38).astype(np.float32) == numbers).all()
    tolerances = (1e-7 if is_float32 else 1e-13) * np.abs(numbers)
    for decimals in range(_MAX_DECIMALS + 1):
        if (np.abs(numbers.round(decimals) - numbers) <= tolerances).sum() >= _MIN_EXACT_FRACTION * len(numbers):
            return decimals
    return None


def infer_formula_precision(constraint: ExpressionConstraint, table: ParsedTable) -> ExpressionConstraint:
    """Return the declared `constraint` with its unset `decimals` and `input_decimals` inferred from `table`."""
    if not is_numeric_type(table.column_types[constraint.column]):
        return constraint
    if constraint.decimals is None:
        constraint = constraint.model_copy(update={"decimals": infer_decimals(table.columns[constraint.column])})
    if constraint.input_decimals is not None or _is_exact(constraint, table):
        return constraint
    return _allow_rounded_inputs(constraint, table)


def _compute_violation_fraction(constraint: ExpressionConstraint, table: ParsedTable) -> float:
    return float(constraint.find_violations(table).sum() / max(constraint.find_applicable_rows(table).sum(), 1))


def _is_exact(constraint: ExpressionConstraint, table: ParsedTable) -> bool:
    return _compute_violation_fraction(constraint, table) <= _MAX_EXACT_VIOLATION_FRACTION


def _allow_rounded_inputs(constraint: ExpressionConstraint, table: ParsedTable) -> ExpressionConstraint:
    input_decimals = {
        name: decimals
        for name in constraint.input_columns
        if is_numeric_type(table.column_types[name]) and (decimals := infer_decimals(table.columns[name])) is not None
    }
    return constraint.model_copy(update={"input_decimals": input_decimals or None})


def mine_numeric_formulas(miner: ConstraintMiner) -> None:
    """Add to `miner` a formula for one column of each linear or multiplicative relation between numeric columns."""
    subsample = miner.get_subsample(_SUBSAMPLE_SIZE)
    names = [
        name
        for name, column_type in miner.column_types.items()
        if is_numeric_type(column_type) and len(subsample.columns[name].distinct_numbers) > 1
    ][:MAX_NUMERIC_COLUMN_COUNT]
    if len(names) < 2:
        return
    values = np.column_stack([subsample.get_numbers(name) for name in names])
    values[np.abs(values) > 1e100] = np.nan  # their squares would overflow
    decimals = {name: infer_decimals(subsample.columns[name]) for name in names}
    errors = np.array([0 if count is None else 0.5 * 10.0**-count for count in decimals.values()])
    target_indices = [
        index
        for index, name in enumerate(names)
        if len(subsample.columns[name].distinct_numbers) >= _MIN_RESULT_VALUE_COUNT
        and name not in miner.derived_columns
    ]
    positive_values = np.where(values > 0, values, np.nan)
    searches = (
        (False, find_constant_totals(values, errors)),
        (True, find_linear_relations(np.log(positive_values), errors / positive_values, target_indices[::-1])),
        (False, find_linear_relations(values, np.broadcast_to(errors, values.shape), target_indices[::-1])),
    )
    candidate_lists: dict[tuple[int, ...], list[ExpressionConstraint]] = {}
    for is_product, relations in searches:
        for relation in relations:
            key = (is_product, *relation.column_indices)
            if not candidate_lists.get(key):
                columns = {names[index]: subsample.columns[names[index]] for index in relation.column_indices}
                relation_values = (positive_values if is_product else values)[:, relation.column_indices]
                solver = _RelationSolver(
                    ParsedTable(columns, miner.column_types), relation, is_product, relation_values, decimals
                )
                candidate_lists[key] = list(solver.iterate_candidates(miner.derived_columns))
    # Over a narrow range, a product of powers can match a weighted sum, and conversely. The true one is the simpler.
    related_column_sets: list[set[str]] = []
    for candidates in sorted(
        filter(None, candidate_lists.values()), key=lambda formulas: _measure_complexity(formulas[0])
    ):
        column_set = set(candidates[0].column_names)
        if any(related <= column_set for related in related_column_sets):
            continue
        candidate_count = len(names) ** min(len(column_set), MAX_TERM_COUNT)
        if any(miner.evaluate_formula_candidate(candidate, candidate_count) for candidate in candidates):
            related_column_sets.append(column_set)


def _measure_complexity(constraint: ExpressionConstraint) -> int:
    """Return the number of significant digits in the constants of `constraint`, plus a cost for each input."""
    numbers = [node for node in iterate_nodes(parse_formula(constraint.formula)) if isinstance(node, float)]
    digit_count = sum(len(format_literal(abs(number)).replace(".", "").strip("0")) for number in numbers)
    return digit_count + len(constraint.input_columns)


@dataclass(frozen=True)
class _RelationSolver:
    """Writes a relation as a formula for one of its columns."""

    table: ParsedTable
    """The columns of the relation, in its order."""
    relation: LinearRelation
    is_product: bool
    """Whether the relation is between logarithms."""
    values: np.ndarray
    """Shape (row_count, term_count), with NaN where a number is missing or, in a product, not positive."""
    decimals: dict[str, int | None]

    def iterate_candidates(self, derived_columns: set[str]) -> Iterator[ExpressionConstraint]:
        """Yield formulas for the columns outside `derived_columns`: first the exact ones, then those of rounded inputs.

        The column from which the real table was computed is usually the only one whose formula is exact.
        """
        names = list(self.table.columns)
        formulas_by_index = {
            index: list(self._iterate_formulas(index))
            for index in self._rank_result_columns()
            if names[index] not in derived_columns
            and len(self.table.columns[names[index]].distinct_numbers) >= _MIN_RESULT_VALUE_COUNT
        }
        ranked_indices = list(formulas_by_index)
        # If several formulas are exact, that of the most precise column implies the others, but not conversely.
        exact_order = sorted(ranked_indices, key=self._compute_rounding_contribution)
        rounded_order = sorted(ranked_indices, reverse=True) if self.is_product else ranked_indices
        for has_rounded_inputs, indices in ((False, exact_order), (True, rounded_order)):
            best_formulas = []
            for index in indices:
                formulas = formulas_by_index[index]
                if has_rounded_inputs:
                    formulas = [_allow_rounded_inputs(formula, self.table) for formula in formulas]
                fractions = [_compute_violation_fraction(formula, self.table) for formula in formulas]
                if min(fractions, default=1) <= _MAX_CANDIDATE_VIOLATION_FRACTION:
                    is_best = np.array(fractions) <= min(fractions) + _NEGLIGIBLE_VIOLATION_FRACTION
                    best_formulas.append((min(fractions), formulas[int(is_best.argmax())]))
            min_fraction = min((fraction for fraction, _ in best_formulas), default=0)
            max_fraction = max(1.5 * min_fraction, _MAX_EXACT_VIOLATION_FRACTION)
            best_formulas.sort(key=lambda scored: (scored[0] > max_fraction, self._has_frequent_ties(scored[1])))
            yield from (formula for _, formula in best_formulas)

    def _has_frequent_ties(self, formula: ExpressionConstraint) -> bool:
        """Return whether many results of `formula` are halfway between two values, so that either one matches."""
        if formula.decimals is None or formula.input_decimals:
            return False
        results = formula.compute_results(self.table)
        fractions = results[~np.isnan(results)] * 10.0**formula.decimals % 1
        return bool(np.isclose(fractions, 0.5).sum() > _MAX_TIE_FRACTION * len(fractions))

    def _compute_rounding_contribution(self, index: int) -> float:
        """Return the binary order of magnitude of the error that the rounding of column `index` causes."""
        decimals = self.decimals[list(self.table.columns)[index]]
        if decimals is None:
            return -math.inf
        scale = np.nanmedian(self.values[:, index]) if self.is_product else 1
        weights = np.abs(self.relation.weights)
        return round(math.log2(weights[index] / weights.max() * 10.0**-decimals / scale))

    def _compute_coefficients(self, index: int) -> np.ndarray:
        return np.delete(-self.relation.weights / self.relation.weights[index], index)

    def _rank_result_columns(self) -> list[int]:
        """Return the columns that may be the result, the best conditioned first, and the later of two equal ones.

        A result that is a difference or a ratio of correlated inputs amplifies the model's error in their correlation.
        """
        indices = list(range(self.values.shape[1]))[::-1]
        if not self.is_product:
            spreads = np.abs(self.relation.weights) * np.nanmean(np.abs(self.values - np.nanmedian(self.values, 0)), 0)
            return sorted(indices, key=lambda index: -round(20 * spreads[index] / spreads.max()))
        exponents = {index: self._compute_coefficients(index) for index in indices}
        plausible_indices = [
            index
            for index in indices
            if (exponents[index] > 0).all() or np.allclose(exponents[index], exponents[index].round(), rtol=0.05)
        ]
        return sorted(plausible_indices or indices, key=lambda index: (exponents[index] < 0).any())

    def _iterate_formulas(self, index: int) -> Iterator[ExpressionConstraint]:
        """Yield formulas for column `index`, with the simplest coefficients first."""
        input_names = list(self.table.columns)
        name = input_names.pop(index)
        decimals = self.decimals[name]
        rows = self.values[~np.isnan(self.values).any(1)]
        results = rows[:, index]
        inputs = np.delete(rows, index, axis=1)
        rounding_error = max(0 if decimals is None else 0.5 * 10.0**-decimals, 1e-6 * float(np.median(np.abs(results))))
        fitted = self._compute_coefficients(index)
        coefficient_sets = dict.fromkeys(
            tuple(_simplify_number(value, tolerance * abs(value), not self.is_product) for value in fitted.tolist())
            for tolerance in _COEFFICIENT_TOLERANCES
        )
        formulas = []
        for coefficients in coefficient_sets:
            # An integer result may have been truncated, which lowers it by 0.5 on average.
            for template, shift in (("{}", 0), ("floor({})", 0.5)) if decimals == 0 else (("{}", 0),):
                if self.is_product:
                    with np.errstate(all="ignore"):
                        constant, standard_error = _estimate_constant(
                            (results + shift) / np.prod(inputs**coefficients, axis=1)
                        )
                    tolerance = constant * rounding_error / float(np.median(results))
                else:
                    constant, standard_error = _estimate_constant(results + shift - inputs @ np.array(coefficients))
                    tolerance = rounding_error
                if not math.isfinite(constant + standard_error):
                    continue
                tolerance = max(tolerance, _CONSTANT_STANDARD_ERROR_COUNT * standard_error)
                format_terms = _format_product if self.is_product else _format_sum
                for fraction in _CONSTANT_TOLERANCES[: 1 if shift else None]:
                    simple_constant = _simplify_number(constant, fraction * tolerance)
                    formulas.append(template.format(format_terms(input_names, coefficients, simple_constant)))
        input_decimals = self.decimals[input_names[0]]
        is_coarser_copy = decimals is not None and (input_decimals is None or decimals < input_decimals)
        for formula in dict.fromkeys(formulas):
            # An exact copy is an `equal` rule.
            if is_coarser_copy or formula.removeprefix("floor(").removesuffix(")") != format_column_name(
                input_names[0]
            ):
                yield ExpressionConstraint(column=name, formula=formula, decimals=decimals)


def _estimate_constant(numbers: np.ndarray) -> tuple[float, float]:
    """Return the trimmed mean of `numbers` and its approximate standard error."""
    if not len(numbers):
        return math.nan, math.nan
    tail_count = len(numbers) // 10
    central_numbers = np.sort(numbers)[tail_count : len(numbers) - tail_count]
    return float(central_numbers.mean()), float(central_numbers.std() / math.sqrt(len(central_numbers)))


def _simplify_number(number: float, tolerance: float, allows_reciprocal: bool = True) -> float:
    """Return the simplest number within `tolerance` of `number`: a short decimal, its reciprocal or a fraction."""
    if abs(number) <= tolerance:
        return 0.0
    for digits in range(_MAX_SIGNIFICANT_DIGITS):
        candidates = [round(number, digits - get_exponent(number))]
        if allows_reciprocal:
            candidates.append(1 / round(1 / number, digits - get_exponent(1 / number)))
        fraction = Fraction(number).limit_denominator(_MAX_DENOMINATOR if digits and allows_reciprocal else 3)
        if abs(fraction.numerator) <= _MAX_DENOMINATOR:
            candidates.append(float(fraction))
        nearest = min(candidates, key=lambda candidate: abs(candidate - number))
        if abs(nearest - number) <= tolerance:
            return nearest
    return candidates[0]


def _split_fraction(number: float) -> tuple[str, str]:
    """Return the shortest texts of a numerator and a denominator whose quotient is the positive `number`."""
    fraction = Fraction(number).limit_denominator(_MAX_DENOMINATOR)
    pairs = [(float(f"{number:.12g}"), 1.0), (1.0, float(f"{1 / number:.12g}"))]
    if math.isclose(fraction, number, rel_tol=1e-12):
        pairs.insert(1, (float(fraction.numerator), float(fraction.denominator)))
    texts = [(format_literal(numerator), format_literal(denominator)) for numerator, denominator in pairs]
    return min(texts, key=lambda pair: sum(len(text) + 1 for text in pair if text != "1"))


def _format_quotient(numerators: list[str], denominators: list[str]) -> str:
    numerator = " * ".join(text for text in numerators if text != "1") or "1"
    return " / ".join([numerator, *(text for text in denominators if text != "1")])


def _format_product(names: list[str], exponents: tuple[float, ...], factor: float) -> str:
    if factor <= 0:
        return "0"
    numerator, denominator = _split_fraction(factor)
    numerators = [numerator]
    denominators: list[str] = []
    for name, exponent in zip(names, exponents, strict=True):
        power = format_column_name(name)
        if abs(exponent) != 1:
            power += f"^{format_literal(float(f'{abs(exponent):.12g}'))}"
        (numerators if exponent > 0 else denominators).append(power)
    return _format_quotient(numerators, [*denominators, denominator])


def _format_sum(names: list[str], coefficients: tuple[float, ...], constant: float) -> str:
    terms = []
    for text, coefficient in zip([*map(format_column_name, names), "1"], [*coefficients, constant], strict=True):
        if coefficient:
            numerator, denominator = _split_fraction(abs(coefficient))
            terms.append(("-" if coefficient < 0 else "+", _format_quotient([numerator, text], [denominator])))
    terms.sort(key=lambda term: term[0] == "-")
    return " ".join(f"{sign} {text}" for sign, text in terms).removeprefix("+ ")
