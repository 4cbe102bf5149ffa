"""Decide which values of a raw table must not appear in a release or a model."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from scoehr.common.formatting import split_tokens
from scoehr.common.missing_values import is_false_label, is_true_label
from scoehr.config.privacy import PrivacyConfig
from scoehr.io.file_metadata import FileMetadata
from scoehr.release.column_values import ColumnValues
from scoehr.release.number_search import NumberSet
from scoehr.release.person_keys import count_distinct_people, find_person_keys
from scoehr.schema.column_types import CategoryType, CodeListType, ColumnType, ContinuousType, UnmodeledType
from scoehr.schema.column_types.categorical import get_icd_category
from scoehr.schema.column_types.pseudonym import is_pseudonym_label
from scoehr.schema.table_schema import Schema, is_withheld

_QUANTITY_PATTERN = r"^[^\pL\d]*\d{1,4}(,\d{3})*([.,]\d+)?( ?(to|-|/) ?<?-?\d{1,3}(\.\d+)?)? ?[^\d]{0,8}$"
"""Matches a number or a range with its unit, which synthetic values and histogram labels equal by chance."""
_MAX_KEY_COUNT = 3
"""People are counted by at most this many keys, because a wide table can have hundreds of person-level columns."""
_MAX_KEY_CARDINALITY_RATIO = 2
"""A key with more than this multiple of another key's values identifies encounters instead of people."""
_MIN_UNIQUE_FRACTION = 0.99
"""An integer column may be an identifier if more than this fraction of its values occur once."""
_MIN_SHARED_LABEL_COUNT = 3
_NORMALIZED_NUMBER_PATTERN = r"-?\d{1,15}|-?[\d.]*\.\d+(e[-+]\d+)?|\de[-+]\d+"
_MIN_DIGIT_COUNT = 7
_MIN_ASCII_CHARACTER_COUNT = 3
_MIN_NON_ASCII_CHARACTER_COUNT = 2


@dataclass(frozen=True)
class ProtectedColumn:
    """The values of one column that must not be disclosed. Text is in the form that `normalize_values` returns."""

    phrases: frozenset[str]
    """Text that is distinctive enough to be searched for everywhere."""
    cell_values: frozenset[str]
    """Values that must not be in the synthetic column of the same name, however short they are."""
    number_set: NumberSet | None
    """Numbers that could identify a person, if the column has any."""


@dataclass(frozen=True)
class ProtectedValues:
    """The protected values of a table. They are real values, so this is never saved or logged."""

    columns: dict[str, ProtectedColumn]
    public_phrases: frozenset[str]
    """Column names, and the labels of modeled columns that at least k people have."""
    schema: Schema
    parts_by_concatenation: dict[str, list[str]] = field(default_factory=dict)
    """The input columns of each of `Schema.concatenations`."""


def collect_protected_values(
    table: pa.Table,
    schema: Schema,
    privacy: PrivacyConfig,
    declared_names: Collection[str] = (),
    person_ids: np.ndarray | None = None,
) -> ProtectedValues:
    """Return the values of withheld and dropped columns, and those of other columns that fewer than k people have.

    Args:
        table: The raw table, before any column is dropped or relabeled.
        schema: The complete schema. A column that it does not list was dropped.
        privacy: Supplies `k`. With `pool_rare` off, only withheld and dropped columns are protected.
        declared_names: The columns whose type the user declared. Their common labels are always public.
        person_ids: Each row's person, shape (row_count,), if foreign keys give it. By default, keys are searched for.
    """
    column_types = schema.columns
    columns = {name: ColumnValues.from_column(table[name]) for name in table.column_names}
    identifier_names = [name for name, column_type in column_types.items() if column_type.kind == "identifier"]
    date_names = {name for name, column_type in column_types.items() if column_type.kind == "date"}
    # A concatenation's parts are constant within its values, whether or not it identifies people.
    parts_by_concatenation = {name: constraint.input_columns for name, constraint in schema.concatenations.items()}
    key_candidates = {name: column for name, column in columns.items() if name not in parts_by_concatenation}
    person_ids_by_key = find_person_keys(key_candidates, identifier_names, date_names) if person_ids is None else {}
    counter = _PeopleCounter(columns, person_ids_by_key, FileMetadata.from_arrow_schema(table.schema), person_ids)
    modeled_names = [name for name, column_type in column_types.items() if not is_withheld(column_type)]
    label_counts = {name: counter.count_people_per_label(name, column_types.get(name)) for name in columns}
    min_person_count = privacy.k if privacy.pool_rare else 0
    withheld_labels = [
        label_counts[name].keys()
        for name, column_type in column_types.items()
        if column_type.kind in ("text", "pseudonym")
    ]
    label_person_counts: Counter[str] = Counter()
    for name in modeled_names:
        if name in declared_names or not any(
            _is_same_vocabulary(label_counts[name], other) for other in withheld_labels
        ):
            label_person_counts.update(label_counts[name])
    public_phrases = {label for label, count in label_person_counts.items() if count >= min_person_count}
    for name in modeled_names:
        if name not in person_ids_by_key:
            public_phrases |= _collect_code_groups(columns[name], column_types[name])
    for name in columns:
        variable_label = counter.file_metadata.get_column_metadata(name).label
        public_phrases |= {" ".join(split_tokens(text or "")) for text in (name, variable_label)}
    public_tokens = {token for phrase in public_phrases for token in phrase.split()}
    constrained_names = {name for constraint in schema.rules for name in constraint.column_names}

    protected_columns = {}
    for name, column in columns.items():
        column_type = column_types.get(name)
        is_modeled = name in modeled_names
        if is_modeled and not privacy.pool_rare:
            continue
        specific_labels = {
            label for label in label_counts[name] if _is_specific_label(label) and not is_pseudonym_label(label, name)
        }
        phrases = {label for label in specific_labels - public_phrases if _is_distinctive_label(label)}
        if name not in person_ids_by_key and not is_withheld(column_type):
            is_quantity = column.match_pattern(_QUANTITY_PATTERN) & np.isnan(column.numbers)
            phrases -= set(column.normalize_values(is_quantity))
        if column_type is None and name not in person_ids_by_key:
            # A generated list of public codes can equal a cell of a dropped column.
            phrases = {phrase for phrase in phrases if not public_tokens.issuperset(phrase.split())}
        cell_values: set[str] = set()
        if is_withheld(column_type):
            cell_values = specific_labels
        elif isinstance(column_type, CategoryType):
            cell_values = specific_labels - public_phrases
        number_set = counter.collect_identifying_numbers(name, column_type, privacy.k, name in constrained_names)
        if phrases or cell_values or number_set:
            protected_columns[name] = ProtectedColumn(frozenset(phrases), frozenset(cell_values), number_set)
    return ProtectedValues(protected_columns, frozenset(public_phrases), schema, parts_by_concatenation)


@dataclass(frozen=True)
class _PeopleCounter:
    """Counts the people who have each value, by the keys that `find_person_keys` returned."""

    columns: Mapping[str, ColumnValues]
    person_ids_by_key: Mapping[str, np.ndarray]
    file_metadata: FileMetadata
    person_ids: np.ndarray | None
    """Each row's person, if it is known. It takes precedence over the keys."""

    def count_people_per_value(self, name: str) -> np.ndarray:
        """Count the people with each value of the column `name`, as the maximum over the keys. Shape (value_count,)."""
        column = self.columns[name]
        if self.person_ids is not None:
            return count_distinct_people(column.value_indices, self.person_ids, len(column.row_counts))
        key_names = list(self.person_ids_by_key)
        if name in self.person_ids_by_key:
            max_cardinality = _MAX_KEY_CARDINALITY_RATIO * len(column.texts)
            key_names = [key for key in key_names if len(self.columns[key].texts) <= max_cardinality]
        # The keys with the most values give the largest counts.
        key_names = sorted(key_names, key=lambda key: -len(self.columns[key].texts))[:_MAX_KEY_COUNT]
        if not key_names:
            return column.row_counts
        counts_by_key = [
            count_distinct_people(column.value_indices, self.person_ids_by_key[key], len(column.row_counts))
            for key in key_names
        ]
        return np.max(counts_by_key, axis=0)

    def count_people_per_label(self, name: str, column_type: ColumnType | None) -> Counter[str]:
        """Count the people with each normalized label, list item and value label of the column `name`."""
        column = self.columns[name]
        is_label = column.is_text
        if isinstance(column_type, ContinuousType) and (column_type.prefix or column_type.suffix):
            is_label = is_label & np.isnan(column_type.to_numbers(column.texts))
        if isinstance(column_type, CategoryType | UnmodeledType):
            is_label = is_label | ~np.isnan(column.numbers)
        value_labels = self.file_metadata.get_column_metadata(name).value_labels
        labels: Counter[str] = Counter()
        if not is_label.any() and not value_labels:
            return labels
        counts = self.count_people_per_value(name)
        if isinstance(column_type, CodeListType):
            for cell, count in zip(column.get_texts(is_label), counts[is_label].tolist(), strict=True):
                labels.update({" ".join(split_tokens(code)): count for code in column_type.split_codes(cell)})
            return labels
        for label, count in zip(column.normalize_values(is_label), counts[is_label].tolist(), strict=True):
            labels[label] += count
        for value, label in value_labels:
            is_value = column.match_pattern(rf"^\Q{value}\E$") if isinstance(value, str) else column.numbers == value
            labels[" ".join(split_tokens(label))] += int(counts[is_value].sum())
        return labels

    def collect_identifying_numbers(
        self, name: str, column_type: ColumnType | None, min_person_count: int, is_constrained: bool
    ) -> NumberSet | None:
        """Return the numbers of a column that could identify a person, or None for a measurement or a date.

        Args:
            name: The column name.
            column_type: The column's type, or None if it was dropped.
            min_person_count: The number of people who make a value of a modeled column public.
            is_constrained: Whether a constraint refers to the column, so that its values may be derived.
        """
        column = self.columns[name]
        numbers = column.numbers
        if isinstance(column_type, ContinuousType) and column_type.prefix:
            numbers = column_type.to_numbers(column.texts)
        is_number = ~np.isnan(numbers)
        if not is_number.any() or (
            column_type is not None and column_type.kind == "date" and name not in self.person_ids_by_key
        ):
            return None
        is_integer = bool(np.all(numbers[is_number] % 1 == 0))
        if is_withheld(column_type) or (column_type is None and (is_integer or name in self.person_ids_by_key)):
            return NumberSet.from_numbers(numbers[is_number], is_modeled=False)
        is_unique = is_integer and np.mean(column.row_counts[is_number] == 1) > _MIN_UNIQUE_FRACTION
        if column_type is None or is_constrained or not (is_unique or name in self.person_ids_by_key):
            return None
        is_rare = self.count_people_per_value(name) < min_person_count
        return NumberSet.from_numbers(numbers[is_number & is_rare], is_modeled=True)


def _is_same_vocabulary(labels: Collection[str], other_labels: Collection[str]) -> bool:
    """Return whether two columns have most of their labels in common, as two columns of the same clinicians do."""
    shared_count = sum(
        _is_distinctive_label(label) and _is_specific_label(label) for label in labels if label in other_labels
    )
    return shared_count >= _MIN_SHARED_LABEL_COUNT and 2 * shared_count > max(len(labels), len(other_labels))


def _collect_code_groups(column: ColumnValues, column_type: ColumnType) -> set[str]:
    """Return the groups that a column's rare medical codes may be replaced with."""
    if not isinstance(column_type, CategoryType):
        return set()
    codes = column.get_texts(column.is_present)
    if isinstance(column_type, CodeListType):
        codes = [code for cell in codes for code in column_type.split_codes(cell)]
    groups = {
        group
        for code in set(codes)
        if re.match(r"[A-Z]?\d", code)
        for is_icd9 in (False, True)
        if (group := get_icd_category(code, is_icd9)) != code
    }
    return {" ".join(split_tokens(group)) for group in groups} | {group.lstrip("0") for group in groups}


def _is_specific_label(label: str) -> bool:
    """Return whether `label` is neither a boolean, a non-positive sentinel nor a placeholder that ScoEHR writes."""
    is_placeholder = label.strip("0") in ("", "withheld", "rare") or label.startswith("-")
    if is_placeholder:
        return False
    return label.isdigit() or not (is_true_label(label) or is_false_label(label))


def is_number_label(label: str) -> bool:
    """Return whether the normalized `label` is a number."""
    return bool(re.fullmatch(_NORMALIZED_NUMBER_PATTERN, label))


def _is_distinctive_label(label: str) -> bool:
    """Return whether a normalized label is text that is unlikely to occur by coincidence."""
    if is_number_label(label):
        return False
    characters = label.replace(" ", "")
    if characters.isdigit():
        return len(characters) >= _MIN_DIGIT_COUNT
    return len(characters) >= (_MIN_ASCII_CHARACTER_COUNT if characters.isascii() else _MIN_NON_ASCII_CHARACTER_COUNT)
