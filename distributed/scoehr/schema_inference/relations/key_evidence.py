"""Weigh the evidence that one column references another: the inclusion of its values, and the names."""

import re
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

import numpy as np
from scipy.special import bdtrc

from scoehr.schema_inference.column_types.identifiers import PERSON_NOUN_PATTERN, is_patient_key_name
from scoehr.schema_inference.column_types.profile import normalize_column_name
from scoehr.schema_inference.relations.key_columns import NO_ROW, KeyColumn
from scoehr.schema_inference.relations.standards import Standard

MIN_DISTINCT_FRACTION = 0.9
"""A primary key may have this few distinct values per row, because exports repeat rows."""
_MIN_INCLUSION = 0.9
_MIN_NAMED_INCLUSION = 0.5
_MIN_CHANCE_INCLUSION = 0.05
_MAX_P_VALUE = 1e-6
_MIN_WEAK_COVERAGE = 0.5
_MIN_UNNAMED_CARDINALITY = 200
"""A measurement, such as a score from 0 to 100, can span a smaller range of consecutive keys by chance."""
_MIN_PERSON_COUNT = 20
_NEIGHBOR_OFFSETS = (-3, -2, -1, 1, 2, 3)
_KEY_NAME_PATTERN = r"id$|(^|_)(key|no|nr|nbr|num|number|code|ref|csn|identifier)$"
_GENERIC_NAME_PATTERN = r"id|key|no|nr|number|code|record_?id"
_ROW_NUMBER_PATTERN = r"row_?(id|no|num|number|names?)?|index(_level.*)?|unnamed.*|"


class Evidence(IntEnum):
    """The kinds of evidence for a foreign key, from the weakest."""

    RANGE = 1
    """Consecutive integers that span the same range. It is used only for tables that nothing else links."""
    VALUES = 2
    NAME = 3
    NAME_AND_VALUES = 4
    STANDARD = 5
    DECLARED = 6


@dataclass(frozen=True, eq=False)
class TableColumn:
    """A column that may be a key."""

    table: str
    name: str
    values: KeyColumn

    def __str__(self) -> str:
        return f"{self.table}.{self.name}"

    @cached_property
    def normalized_name(self) -> str:
        return normalize_column_name(self.name)

    @property
    def is_almost_unique(self) -> bool:
        return self.values.distinct_fraction >= MIN_DISTINCT_FRACTION

    @cached_property
    def has_key_name(self) -> bool:
        return bool(re.search(_KEY_NAME_PATTERN, self.normalized_name)) or is_patient_key_name(self.normalized_name)

    @cached_property
    def has_generic_name(self) -> bool:
        return bool(re.fullmatch(_GENERIC_NAME_PATTERN, self.normalized_name))

    @cached_property
    def has_person_name(self) -> bool:
        return is_patient_key_name(self.normalized_name) and not self.has_generic_name

    @property
    def identifies_persons(self) -> bool:
        """Whether the name is that of a patient key, and there are more values than a study's ID has."""
        return self.has_person_name and self.values.cardinality >= _MIN_PERSON_COUNT

    @cached_property
    def is_row_number(self) -> bool:
        return bool(re.fullmatch(_ROW_NUMBER_PATTERN, self.normalized_name))

    def is_named_after(self, table_name: str) -> bool:
        """Return whether this column's name is that of `table_name` with a key suffix, as `stay_id` is for `stays`."""
        stem = normalize_column_name(table_name).replace("_", "").removesuffix("s")
        pattern = rf"{re.escape(stem)}s?({_GENERIC_NAME_PATTERN}|nbr|num|ref)?"
        return bool(re.fullmatch(pattern, self.normalized_name.replace("_", "")))


@dataclass(frozen=True)
class KeyReference:
    """A possible foreign key."""

    source: TableColumn
    target: TableColumn
    evidence: Evidence
    inclusion: float
    """The fraction of the distinct values of `source` that occur in `target`."""
    reason: str

    @property
    def score(self) -> tuple[float, ...]:
        """The sort key among the references of one column. The highest is the most plausible."""
        coverage = self.inclusion * self.source.values.cardinality / self.target.values.cardinality
        return self.evidence, self.source.is_named_after(self.target.table), self.inclusion, round(coverage, 1)


def has_person_table_name(table_name: str) -> bool:
    """Return whether `table_name` denotes a table of patients."""
    pattern = rf"(^|_)(({PERSON_NOUN_PATTERN}|demographic)s?|people)$"
    return bool(re.search(pattern, normalize_column_name(table_name)))


def evaluate_reference(source: TableColumn, target: TableColumn, standard: Standard | None) -> KeyReference | None:
    """Return the evidence that `source` is a foreign key to `target`, or None if there is too little.

    Args:
        source: A column of the child table.
        target: A possible primary key of another table.
        standard: The data model that the database follows, if any.
    """
    is_matched = source.values.match_labels(target.values) != NO_ROW
    match_count = int(is_matched.sum())
    if not match_count or source.is_row_number or target.values.cardinality < 2:
        return None
    inclusion = float(is_matched.mean())
    summary = f"{match_count:,} of its {len(is_matched):,} values are in {target}"
    if standard and standard.is_foreign_key(source.name, target.table, target.name):
        return KeyReference(source, target, Evidence.STANDARD, inclusion, f"{standard.name} key; {summary}")
    chance = _estimate_chance_inclusion(source.values, target.values)
    is_significant = bdtrc(match_count - 1, len(is_matched), chance) < _MAX_P_VALUE
    has_matching_name = _has_matching_name(source, target)
    if has_matching_name and is_significant:
        evidence = Evidence.NAME_AND_VALUES
        reason = f"{summary}, far beyond chance, and the names match"
    elif has_matching_name and (inclusion >= _MIN_NAMED_INCLUSION or source.is_named_after(target.table)):
        evidence = Evidence.NAME
        reason = f"{summary}, and the names match"
    elif is_significant and inclusion >= _MIN_INCLUSION:
        evidence = Evidence.VALUES
        reason = f"{summary}, against {chance:.0%} by chance"
    elif inclusion >= _MIN_INCLUSION and _spans_key_range(source, target):
        evidence = Evidence.RANGE
        reason = f"unsure: {summary} and span its range, but consecutive integers can do so by chance"
    else:
        return None
    return KeyReference(source, target, evidence, inclusion, reason)


def _estimate_chance_inclusion(source: KeyColumn, target: KeyColumn) -> float:
    """Return the fraction of the integers next to the values of `source` that occur in `target`."""
    if len(source.integers) < source.cardinality / 2:
        return _MIN_CHANCE_INCLUSION
    neighbors = np.add.outer(source.integers, _NEIGHBOR_OFFSETS)
    return max(float(np.isin(neighbors, target.integers).mean()), _MIN_CHANCE_INCLUSION)


def _has_matching_name(source: TableColumn, target: TableColumn) -> bool:
    if target.is_row_number or not target.has_key_name:
        return False
    if source.normalized_name.replace("_", "") == target.normalized_name.replace("_", ""):
        # A unique `id` in each of two tables usually numbers that table's own rows.
        return not (source.has_generic_name and source.is_almost_unique)
    if source.is_named_after(target.table):
        return target.has_generic_name or target.is_named_after(target.table) or target.has_person_name
    is_person_key = target.has_person_name or (target.has_generic_name and has_person_table_name(target.table))
    return source.has_person_name and is_person_key


def _spans_key_range(source: TableColumn, target: TableColumn) -> bool:
    source_integers = source.values.integers
    target_integers = target.values.integers
    if target.is_row_number or not len(source_integers) or not len(target_integers):
        return False
    if source.is_almost_unique:
        is_plausible = source.has_key_name and source.normalized_name == target.normalized_name
    else:
        is_plausible = source.has_key_name or source.values.cardinality >= _MIN_UNNAMED_CARDINALITY
    covers_keys = source.values.cardinality >= _MIN_WEAK_COVERAGE * target.values.cardinality
    return bool(is_plausible and covers_keys and np.ptp(source_integers) >= _MIN_INCLUSION * np.ptp(target_integers))
