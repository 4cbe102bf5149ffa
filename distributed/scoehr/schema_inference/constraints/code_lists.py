"""Detect code lists: numbered columns with a common vocabulary, and delimited lists within a cell."""

import re
from collections import Counter, defaultdict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scoehr.common.missing_values import is_blank_label
from scoehr.common.parsed_column import get_value_dtype, is_string_dtype
from scoehr.schema.column_types import (
    AnyColumnType,
    CategoryType,
    CodeListType,
    CodeType,
    ContinuousType,
    DateType,
    FlagType,
    PseudonymType,
)
from scoehr.schema.column_types.categorical import ICD10_CATEGORY_PATTERN, ICD10_SUFFIX_PATTERN
from scoehr.schema.constraints import CodeListConstraint, ParsedTable, get_code_list_constraints
from scoehr.schema.table_schema import Schema
from scoehr.schema_inference.constraints.miner import MAX_VIOLATION_RATIO, sample_one_row_per_patient

_MAX_SAMPLE_ROW_COUNT = 20_000
_MAX_SPLIT_CELL_COUNT = 2_000
_MIN_VOCABULARY_SIZE = 10
_MIN_DELIMITED_CELL_FRACTION = 0.1
_MIN_PADDED_DELIMITER_FRACTION = 0.05
"""Above this fraction of cells with a space after the delimiter, the space is part of the separator."""
_MIN_CODE_FRACTION = 0.95
_MAX_TOLERATED_VIOLATION_COUNT = 4
_CODE_VALUE_PATTERN = (
    rf"({ICD10_CATEGORY_PATTERN}(\.?[\dA-Z]{{1,4}})?{ICD10_SUFFIX_PATTERN}|E?\d{{3}}(\.?\d{{1,2}})?|\d[\dA-Z]{{6}})-*"
)
_CODE_NAME_PATTERN = r"(?i)(^|[^a-z])(dx|diag|icd|proc|cpt|code|condition|comorbid|problem)"
_NUMBERED_DIAGNOSIS_PATTERN = r"(?i)(dx|diag|diagnosis|icd|icd9)[_ ]?(code|cd)?[_ ]?\d+"
_PRINCIPAL_CODE_NAME_PATTERN = r"(?i)princ|primary|main"
_DELIMITED_CODES_REASON = "delimited list of codes in each cell"


def apply_declared_code_lists(schema: Schema, declared_schema: Schema) -> Schema:
    """Return `schema` with `CodeType` for the columns of each multi-column `codes` rule in `declared_schema`.

    The rule overrides the inferred type of such a column, unless that type is already categorical.
    """
    column_types = dict(schema.columns)
    for constraint in get_code_list_constraints(declared_schema.rules):
        if len(constraint.column_names) < 2:
            continue
        for name in constraint.column_names:
            is_inferred = name in column_types and name not in declared_schema.columns
            if is_inferred and not isinstance(column_types[name], CategoryType):
                column_types[name] = CodeType(why="listed in a `codes` rule")
    return schema.model_copy(update={"columns": column_types})


def infer_code_lists(table: pa.Table, schema: Schema, declared_schema: Schema, should_mine_constraints: bool) -> Schema:
    """Return `schema` with the column types and constraints of the code lists in `table`.

    Args:
        table: The real data.
        schema: The schema so far. Columns that its constraints use are skipped.
        declared_schema: The user's schema. Its column types are kept.
        should_mine_constraints: Whether to add `codes` constraints. A delimited list is a column type, so it is
            detected in either case.
    """
    sample_indices = np.sort(sample_one_row_per_patient(table, schema, _MAX_SAMPLE_ROW_COUNT))
    constrained_columns = {name for constraint in schema.rules for name in constraint.column_names}
    column_types = dict(schema.columns)
    for name, column_type in schema.columns.items():
        if (
            name in declared_schema.columns
            or name in constrained_columns
            or name == schema.patient_key
            or isinstance(column_type, FlagType | DateType | PseudonymType)
        ):
            continue
        if is_string_dtype(get_value_dtype(table[name].type)):
            cells = table[name].take(sample_indices).cast(pa.string())
            column_types[name] = _detect_delimited_code_list(name, cells, column_type) or column_type
    if not should_mine_constraints:
        return schema.model_copy(update={"columns": column_types})

    constraints = list(schema.rules)
    column_groups = [[name] for name, column_type in column_types.items() if isinstance(column_type, CodeListType)]
    column_groups += _find_numbered_column_groups(column_types)
    for column_names in column_groups:
        group_types = _unify_column_types(column_names, column_types, declared_schema)
        if not group_types or not constrained_columns.isdisjoint(column_names):
            continue
        parsed_columns = {
            name: group_type.parse_column(table[name].take(sample_indices)) for name, group_type in group_types.items()
        }
        if constraint := _infer_code_list_constraint(column_names, ParsedTable(parsed_columns, dict(group_types))):
            constraints.append(constraint)
            column_types |= group_types
    return schema.model_copy(update={"columns": column_types, "rules": constraints})


def _compute_substring_fraction(cells: pa.ChunkedArray, substring: str) -> float:
    return pc.mean(pc.match_substring(cells, substring).cast(pa.int8())).as_py()


def _detect_delimited_code_list(name: str, cells: pa.ChunkedArray, column_type: AnyColumnType) -> CodeListType | None:
    """Return a `CodeListType` if the string `cells` are delimited lists of codes or of category labels."""
    cells = cells.drop_null()
    if not len(cells):
        return None
    for delimiter in ";|, ":
        if _compute_substring_fraction(cells, delimiter) < _MIN_DELIMITED_CELL_FRACTION:
            continue
        is_padded = _compute_substring_fraction(cells, f"{delimiter} ") > _MIN_PADDED_DELIMITER_FRACTION
        list_type = CodeListType(separator=f"{delimiter} " if is_padded and delimiter != " " else delimiter)
        sampled_cells = cells[:_MAX_SPLIT_CELL_COUNT].to_pylist()
        entry_lists = [list_type.split_codes(cell) for cell in sampled_cells if not is_blank_label(cell)]
        entry_counts = Counter(entry for entries in entry_lists for entry in entries)
        codes = [entry for entry in entry_counts if re.fullmatch(_CODE_VALUE_PATTERN, entry)]
        is_mostly_codes = sum(entry_counts[code] for code in codes) >= _MIN_CODE_FRACTION * entry_counts.total() > 0
        # Phone numbers, postal codes and blood pressures have a constant number of parts, and no ICD-10 format.
        modal_length_count = max(Counter(map(len, entry_lists)).values(), default=0)
        has_variable_length = modal_length_count < 0.9 * len(entry_lists)
        has_code_name = bool(re.search(_CODE_NAME_PATTERN, name))
        has_icd10_format = sum(bool(re.match(r"([A-Z]\d|QA)\d", code)) for code in codes) > 0.5 * len(entry_counts)
        if is_mostly_codes and has_code_name + has_variable_length + has_icd10_format >= 2:
            return list_type.model_copy(update={"why": _DELIMITED_CODES_REASON})
        # Other entries form a list only if the column would be modeled anyway and they occur in many combinations.
        has_many_combinations = len(set(map(tuple, entry_lists))) > 2 * len(entry_counts)
        is_category_list = isinstance(column_type, CategoryType) and delimiter in ";|"
        if is_category_list and has_variable_length and has_many_combinations:
            return list_type.model_copy(update={"why": "delimited list of labels from one vocabulary in each cell"})
    return None


def _find_numbered_column_groups(column_types: dict[str, AnyColumnType]) -> list[list[str]]:
    """Find columns whose names differ only in a consecutive number, such as `dx1` to `dx9`.

    A principal code column that directly precedes a group becomes its first column.
    """
    groups_by_affixes: dict[tuple[str, str], dict[int, str]] = defaultdict(dict)
    for name in column_types:
        if match := re.fullmatch(r"(.*?)(\d{1,3})(\D*)", name):
            prefix, number, suffix = match.groups()
            groups_by_affixes[prefix, suffix][int(number)] = name
    column_order = list(column_types)
    column_groups = []
    for names_by_number in groups_by_affixes.values():
        numbers = sorted(names_by_number)
        is_consecutive = numbers[-1] - numbers[0] < len(numbers)
        if len(numbers) < 2 or not is_consecutive or numbers[0] > 2:
            continue
        column_names = [names_by_number[number] for number in numbers]
        preceding_column = column_order[max(column_order.index(column_names[0]) - 1, 0)]
        is_principal = (
            preceding_column not in column_names
            and re.search(_PRINCIPAL_CODE_NAME_PATTERN, preceding_column)
            and isinstance(column_types[preceding_column], CodeType)
        )
        column_groups.append([preceding_column, *column_names] if is_principal else column_names)
    return column_groups


def _unify_column_types(
    column_names: list[str], column_types: dict[str, AnyColumnType], declared_schema: Schema
) -> dict[str, CategoryType] | None:
    """Give every column of a group the type of the first, or return None if the group cannot be a code list.

    The last columns of a list are almost entirely missing, so their individually inferred types are unreliable.
    """
    group_type = column_types[column_names[0]]
    if len(column_names) == 1:
        return {column_names[0]: group_type} if isinstance(group_type, CodeListType) else None
    has_numeric_diagnoses = re.fullmatch(_NUMBERED_DIAGNOSIS_PATTERN, column_names[0]) and any(
        type(column_types[name]) is ContinuousType for name in column_names
    )
    has_code_column = any(isinstance(column_types[name], CodeType) for name in column_names)
    if not isinstance(group_type, CodeType) and (has_numeric_diagnoses or has_code_column):
        group_type = CodeType()
    if not isinstance(group_type, CategoryType) or isinstance(group_type, FlagType | CodeListType):
        return None
    unified_types = {}
    for name in column_names:
        column_type = column_types[name]
        if type(column_type) is not type(group_type) and name not in declared_schema.columns:
            reason = f"part of the code list {column_names[0]} to {column_names[-1]}"
            column_type = group_type.model_copy(update={"why": reason})
        if not isinstance(column_type, CategoryType) or isinstance(column_type, CodeListType):
            return None
        unified_types[name] = column_type
    return unified_types


def _infer_code_list_constraint(column_names: list[str], sample: ParsedTable) -> CodeListConstraint | None:
    """Return the `codes` constraint of `column_names`, or None if they do not form a list.

    Numbered questionnaire items also have a common vocabulary, but it is small and its values repeat within a row.
    """
    entries = sample.get_code_entries(column_names)
    repeat_row_count = int(CodeListConstraint(columns=column_names, holes=True).find_violations(sample).sum())
    hole_row_count = int(CodeListConstraint(columns=column_names, repeats=True).find_violations(sample).sum())
    multi_code_row_count = int((np.bincount(entries.row_indices) > 1).sum())
    violation_limit = MAX_VIOLATION_RATIO * multi_code_row_count
    if len(column_names) > 1 and not isinstance(sample.column_types[column_names[0]], CodeType):
        is_odd_position = entries.list_indices % 2 == 1
        is_common_code = np.isin(entries.code_indices[is_odd_position], entries.code_indices[~is_odd_position])
        has_common_vocabulary = is_common_code.sum() > 0.2 * is_odd_position.sum()
        is_ragged = len(entries.row_indices) < 0.9 * len(sample) * len(column_names)
        is_well_formed = max(repeat_row_count, hole_row_count) <= violation_limit
        has_large_vocabulary = len(entries.vocabulary) >= _MIN_VOCABULARY_SIZE
        if not (has_common_vocabulary and is_ragged and is_well_formed and has_large_vocabulary):
            return None
    tolerated_count = min(_MAX_TOLERATED_VIOLATION_COUNT, violation_limit)
    return CodeListConstraint(
        columns=column_names,
        repeats=repeat_row_count > tolerated_count,
        holes=hole_row_count > tolerated_count,
        why="numbered columns with a common vocabulary" if len(column_names) > 1 else _DELIMITED_CODES_REASON,
    )
