"""Mine the columns that are parts of a date, the dates that are split into parts, and concatenated texts."""

import math
from collections import Counter
from collections.abc import Collection
from itertools import groupby, product

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scoehr.common.limits import MAX_CARDINALITY
from scoehr.schema.column_types import CategoryType, CodeListType, DateType, FlagType
from scoehr.schema.constraints import CheckConstraint, ExpressionConstraint, ParsedTable
from scoehr.schema.constraints.arithmetic import is_numeric_type
from scoehr.schema.constraints.formulas.evaluation import FormulaEvaluator, read_column_numbers, read_column_texts
from scoehr.schema.constraints.formulas.syntax import format_column_name, format_literal, parse_formula
from scoehr.schema.table_schema import Schema
from scoehr.schema_inference.column_types.value_types import is_unrecognized_text
from scoehr.schema_inference.constraints.miner import MIN_SUPPORT_COUNT, ConstraintMiner

_SUBSAMPLE_SIZE = 2_000
_DATE_PART_FORMULAS = (
    "year({0})",
    "month({0})",
    "day({0})",
    "hour({0})",
    "quarter({0})",
    "100 * year({0}) + month({0})",
)
_TRUNCATED_DATE_FORMULAS = ("date(year({0}), month({0}), 1)", "date(year({0}), 1, 1)")
_MIN_MATCH_FRACTION = 0.9
_YEAR_RANGE = (1800, 2200)
_MAX_PART_DISTANCE = 2
"""The year, month and day of one date are adjacent columns, in any order."""
_TEMPLATE_ROW_COUNT = 40
_MIN_TEMPLATE_LABEL_COUNT = 6
_MAX_LABEL_LENGTH = 200
_TEXT_FORMULAS = ("{0}", "upper({0})", "lower({0})")
_NUMBER_FORMULAS = ("{0}", "fixed({0}, 1)", "fixed({0}, 2)", "pad({0}, 2)", "pad({0}, 3)", "pad({0}, 4)")
_DATE_TEXT_FORMULAS = ("{0}", "year({0})", "pad(month({0}), 2)", "month({0})", "pad(day({0}), 2)", "quarter({0})")


def _read_integer_columns(miner: ConstraintMiner, table: ParsedTable) -> dict[str, np.ndarray]:
    """Return the numbers of the columns of `table` that have several numbers, all of them non-negative integers."""
    columns = {}
    for name, column_type in miner.column_types.items():
        if isinstance(column_type, DateType | FlagType | CodeListType) or name in miner.code_set_columns:
            continue
        numbers = read_column_numbers(table, name)
        present_numbers = numbers[~np.isnan(numbers)]
        if (
            len(present_numbers)
            and np.ptp(present_numbers)
            and (present_numbers == np.abs(present_numbers).round()).all()
        ):
            columns[name] = numbers
    return columns


def mine_date_part_formulas(miner: ConstraintMiner) -> None:
    """Add to `miner` the columns that repeat part of a date, and a check of each date that is split into parts."""
    subsample = miner.get_subsample(_SUBSAMPLE_SIZE)
    integer_columns = _read_integer_columns(miner, subsample)
    evaluator = FormulaEvaluator(subsample)
    date_columns = {name: read_column_numbers(subsample, name) for name in miner.date_columns}
    naive_dates = {name: days for name, days in date_columns.items() if not subsample.get_zone(name)}
    # A date is derived only from a finer one, so the finest are tried first.
    date_names = sorted(date_columns, key=lambda name: -len(subsample.columns[name].distinct_numbers))
    for templates, columns in ((_TRUNCATED_DATE_FORMULAS, naive_dates), (_DATE_PART_FORMULAS, integer_columns)):
        if not columns:
            continue
        values = np.array(list(columns.values()))
        for date_name, template in product(date_names, templates):
            formula = template.format(format_column_name(date_name))
            parts = evaluator.evaluate_number(parse_formula(formula))
            if np.array_equal(parts, date_columns[date_name], equal_nan=True):
                continue
            complete_counts = (~np.isnan(values + parts)).sum(1)
            is_match = (values == parts).sum(1) > _MIN_MATCH_FRACTION * complete_counts
            for name in np.array(list(columns), object)[is_match]:
                if name != date_name:
                    constraint = ExpressionConstraint(column=name, formula=formula)
                    miner.evaluate_formula_candidate(constraint, len(columns) * len(date_names) * len(templates))
    _mine_split_dates(
        miner, {name: numbers for name, numbers in integer_columns.items() if name not in miner.derived_columns}
    )


def _mine_split_dates(miner: ConstraintMiner, integer_columns: dict[str, np.ndarray]) -> None:
    """Add a check for adjacent columns that have the ranges of a month, a day and optionally a year.

    Under 2% of independent parts form a nonexistent date, so in a small table only the ranges are evidence.
    """
    positions = {name: index for index, name in enumerate(miner.column_types)}
    ranges = {
        name: np.nanquantile(numbers, [0.01, 0.99], method="nearest") for name, numbers in integer_columns.items()
    }
    years = [name for name, (low, high) in ranges.items() if _YEAR_RANGE[0] <= low and high <= _YEAR_RANGE[1]]
    months = [name for name, (low, high) in ranges.items() if 1 <= low <= 2 and 11 <= high <= 12]
    days = [name for name, (low, high) in ranges.items() if 1 <= low <= 3 and 28 <= high <= 31]
    used_names: set[str] = set()
    triples = [
        [name for name in triple if name is not None]
        for triple in product([*years, None], months, days)
        if np.ptp([positions[name] for name in triple if name is not None]) <= _MAX_PART_DISTANCE - (triple[0] is None)
    ]
    for names in sorted(triples, key=lambda names: (-len(names), max(map(positions.__getitem__, names)))):
        if not used_names.isdisjoint(names) or not all(
            map(_is_nearly_uniform, (integer_columns[name] for name in names[-2:]))
        ):
            continue
        arguments = [*(["2000"] if len(names) == 2 else []), *map(format_column_name, names)]  # 2000 was a leap year
        constraint = CheckConstraint(condition=f"is_date({', '.join(arguments)})")
        tolerated_count = miner.sample_size // 200
        if miner.evaluate_candidate(constraint, 1, 0, tolerated_count, evidence_bits=math.inf):
            used_names.update(names)


def _is_nearly_uniform(numbers: np.ndarray) -> bool:
    """Return whether `numbers` spread over their range as months and days do, unlike counts and scores."""
    return bool(np.abs(np.nanmean(numbers) / np.nanquantile(numbers, 0.99) - 0.53) < 0.12)


def mine_concatenation_formulas(miner: ConstraintMiner) -> None:
    """Add to `miner` the categories that join other columns with fixed texts, such as `Cardiology-B`.

    A category in which every label is frequent is skipped. Its parts follow from it through lookup tables, which also
    keeps their joint distribution.
    """
    _mine_concatenations(miner, miner.underived_columns, ())


def infer_text_concatenations(table: pa.Table, schema: Schema, declared_columns: Collection[str]) -> Schema:
    """Return `schema` with a category and a formula for each withheld text that only joins modeled columns.

    An example is a blood pressure of `120/80`. A text that contains a date stays withheld, as it may be a patient key.

    Args:
        table: The real data.
        schema: The schema with its other constraints.
        declared_columns: The columns whose types the user declared. They are not changed.
    """
    categories = {
        name: CategoryType(why="joins the values of other columns")
        for name, column_type in schema.columns.items()
        if is_unrecognized_text(column_type)
        and name not in (*declared_columns, *schema.key_columns)
        and pc.count_distinct(table[name].cast(pa.string())).as_py() <= MAX_CARDINALITY
    }
    if not categories:
        return schema
    miner = ConstraintMiner(table, schema.model_copy(update={"columns": schema.columns | categories}))
    _mine_concatenations(miner, list(categories), {*categories, *miner.date_columns})
    categories = {name: category for name, category in categories.items() if name in miner.derived_columns}
    completed_types = {name: category.infer_parameters(table[name]) for name, category in categories.items()}
    return schema.model_copy(update={"columns": schema.columns | completed_types, "rules": miner.constraints})


def _mine_concatenations(miner: ConstraintMiner, column_names: list[str], excluded_parts: Collection[str]) -> None:
    sample = miner.sampled_table
    part_names = [
        name
        for name, counts in miner.value_counts.items()
        if name not in miner.code_set_columns
        and name not in excluded_parts
        and not isinstance(miner.column_types[name], CodeListType)
        and counts.max() < _MIN_MATCH_FRACTION * miner.sample_size
    ]
    for name in column_names:
        counts = miner.value_counts[name][miner.value_counts[name] > 0]
        if type(miner.column_types[name]) is not CategoryType or len(counts) < _MIN_TEMPLATE_LABEL_COUNT:
            continue
        if counts.min() >= 2 * MIN_SUPPORT_COUNT:
            continue
        rows = np.flatnonzero(sample.is_present(name))
        rows = rows[np.sort(np.unique(sample.columns[name].value_indices[rows], return_index=True)[1])]
        if formula := _infer_template(sample.take_rows(rows[:_TEMPLATE_ROW_COUNT]), name, part_names):
            miner.evaluate_formula_candidate(ExpressionConstraint(column=name, formula=formula), len(part_names) ** 2)


def _infer_template(table: ParsedTable, name: str, part_names: list[str]) -> str | None:
    """Return the most frequent way to write the labels of column `name` with at least two of `part_names`, if any."""
    labels = [label[:_MAX_LABEL_LENGTH] for label in read_column_texts(table, name)]
    evaluator = FormulaEvaluator(table)
    texts_by_formula = {}
    for part_name in part_names:
        column_type = table.column_types[part_name]
        if part_name == name or not _may_contain_part(table, labels, part_name):
            continue
        templates: tuple[str, ...] = (
            _NUMBER_FORMULAS if is_numeric_type(column_type) else (*_TEXT_FORMULAS, "pad({0}, 2)")
        )
        for template in _DATE_TEXT_FORMULAS if isinstance(column_type, DateType) else templates:
            formula = template.format(format_column_name(part_name))
            texts = evaluator.evaluate_text(parse_formula(formula))
            if _is_substring_in_most_rows(texts, labels):
                texts_by_formula[formula] = texts
    if len(texts_by_formula) < 2:
        return None
    templates_by_row = [
        _split_label(label, {formula: texts[row] for formula, texts in texts_by_formula.items() if texts[row]})
        for row, label in enumerate(labels)
    ]
    candidates = []
    for arguments in Counter(templates_by_row):
        if sum(argument in texts_by_formula for argument in arguments) >= 2:
            formula = f"concat({', '.join(arguments)})"
            match_count = (evaluator.evaluate_text(parse_formula(formula)) == np.array(labels, object)).sum()
            candidates.append((match_count, formula))
    return max(candidates, key=lambda candidate: candidate[0])[1] if candidates else None


def _may_contain_part(table: ParsedTable, labels: list[str], part_name: str) -> bool:
    """Screen a column by the substring that all of its renderings share. A date always passes."""
    if isinstance(table.column_types[part_name], DateType):
        return True
    column = table.columns[part_name]
    number_count = len(column.distinct_numbers)
    texts = [
        format_literal(column.distinct_numbers[index])
        if index < number_count
        else column.distinct_labels[index - number_count]
        for index in column.value_indices.tolist()
    ]
    return _is_substring_in_most_rows([text and text.lower() for text in texts], [label.lower() for label in labels])


def _is_substring_in_most_rows(texts: np.ndarray | list[str | None], labels: list[str]) -> bool:
    matches = [text in label for text, label in zip(texts, labels, strict=True) if text]
    return sum(matches) >= _MIN_MATCH_FRACTION * len(matches) and 2 * len(matches) >= len(labels)


def _split_label(label: str, text_by_formula: dict[str, str]) -> tuple[str, ...]:
    """Return the arguments of `concat` that give `label`, taking the longest matching text at each position."""
    pieces = []
    position = 0
    while position < len(label):
        matches = [formula for formula, text in text_by_formula.items() if label.startswith(text, position)]
        formula = max(matches, key=lambda formula: len(text_by_formula[formula]), default=None)
        pieces.append((formula is None, formula or label[position]))
        position += len(text_by_formula[formula]) if formula else 1
    arguments = []
    for is_literal, group in groupby(pieces, key=lambda piece: piece[0]):
        texts = [text for _, text in group]
        arguments += [format_literal("".join(texts))] if is_literal else texts
    return tuple(arguments)
