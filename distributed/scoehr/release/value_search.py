"""Scan decoded files for protected values, and redact those values from the metrics."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow.compute as pc

from scoehr.common.formatting import split_tokens
from scoehr.common.number_parsing import coerce_to_floats
from scoehr.release.column_values import ColumnValues
from scoehr.release.output_vocabulary import is_output_word
from scoehr.release.protected_values import ProtectedValues
from scoehr.schema.column_types import IdentifierType
from scoehr.schema.column_types.unmodeled import WITHHELD_LABEL

if TYPE_CHECKING:
    from scoehr.release.documents import Document

_INTEGER_IN_TEXT_PATTERN = re.compile(r"(?<![\w.,])\d{5,15}(?!\w|[.,]\d)")
"""Matches an integer of 5 to 15 digits, except inside a word, a hash or a decimal number."""
_INTEGER_IN_CELL_PATTERN = re.compile(r"(?<![\d.,])\d{5,15}(?!\d|[.,]\d)")
"""Like `_INTEGER_IN_TEXT_PATTERN`, but the integer may be adjacent to letters."""
_PLACEHOLDER_LABEL_PATTERN = re.compile(r"\([a-z ]+\)")
"""Matches a label that ScoEHR writes, such as `(other)`."""
_MAX_GENERATED_IDENTIFIER_SPACING = 1_000
"""Identifiers whose mean spacing is larger are not a generated sequence."""
_MAX_ORDINARY_DIGIT_COUNT = 4
"""A number of at most this many digits can occur in ScoEHR's own text."""


@dataclass(frozen=True)
class Disclosure:
    """The number of real values of one column that were found, and their files. It stores none of the values."""

    column: str
    value_count: int
    files: list[str]


class ProtectedValueScanner:
    """Finds and redacts the protected values of one table, using an inverted index of their phrases."""

    def __init__(self, protected_values: ProtectedValues) -> None:
        self._protected_values = protected_values
        self._columns_by_phrase: dict[str, list[str]] = defaultdict(list)
        self._lengths_by_first_token: dict[str, set[int]] = defaultdict(set)
        for name, column in protected_values.columns.items():
            for phrase in column.phrases:
                self._columns_by_phrase[phrase].append(name)
                self._lengths_by_first_token[phrase.partition(" ")[0]].add(phrase.count(" ") + 1)
        self._public_tokens = {token for phrase in protected_values.public_phrases for token in phrase.split()}

    def find_disclosures(self, documents: Iterable["Document"]) -> list[Disclosure]:
        """Return one entry for each column whose protected values occur in `documents`."""
        column_types = self._protected_values.schema.columns
        values_by_column = defaultdict(set)
        files_by_column: dict[str, dict[str, None]] = defaultdict(dict)  # each inner dict is an ordered set
        for document in documents:
            for name, value in self._search_document(document):
                if document.is_reference_table and not isinstance(column_types.get(name), IdentifierType):
                    continue
                values_by_column[name].add(value)
                files_by_column[name][document.name] = None
        names = (name for name in self._protected_values.columns if name in values_by_column)
        return [Disclosure(name, len(values_by_column[name]), list(files_by_column[name])) for name in names]

    def redact_metrics(self, metrics: dict[str, Any], disclosed_names: Iterable[str] = ()) -> dict[str, Any]:
        """Return `metrics` without any string that contains a protected value.

        Args:
            metrics: The evaluation metrics, in JSON types. They are not modified.
            disclosed_names: The columns whose values were found in the output. All labels of their histograms are
                redacted, because a range of identifiers discloses its bounds.
        """
        columns = self._protected_values.columns
        disclosed_names = set(disclosed_names)
        cell_values_by_column = {name: column.cell_values for name, column in columns.items() if column.cell_values}
        disclosed_numbers = {
            number
            for name, column in columns.items()
            if name in disclosed_names and column.number_set
            for number in column.number_set.numbers.tolist()
        }

        def is_private_label(name: str, label: str) -> bool:
            return name in disclosed_names or " ".join(split_tokens(label)) in cell_values_by_column.get(name, ())

        def redact_content(content: Any, is_list_item: bool = False) -> Any:
            if isinstance(content, dict):
                return {key: redact_content(value) for key, value in content.items()}
            if isinstance(content, list):
                return [redact_content(item, is_list_item=True) for item in content]
            if not isinstance(content, str):
                return content
            has_number = not disclosed_numbers.isdisjoint(map(float, _INTEGER_IN_TEXT_PATTERN.findall(content)))
            return WITHHELD_LABEL if has_number or any(self._find_phrases(content, is_list_item)) else content

        redacted = redact_content(metrics)
        private_names = set()
        for histogram in redacted["columns"]:
            name = histogram["name"]
            labels = histogram["groups"]
            # The metrics of a long or joined table qualify its columns with the names of its levels.
            column_name = name if name in columns else histogram.get("column", name)
            histogram["groups"] = [
                WITHHELD_LABEL if is_private_label(column_name, label) else label for label in labels
            ]
            if WITHHELD_LABEL in histogram["groups"]:
                private_names.add(name)
        return _redact_category_labels(redacted, tuple(f"{name} = " for name in private_names))

    def _search_document(self, document: "Document") -> Iterator[tuple[str, str]]:
        """Yield the column and the normalized value of each match."""
        texts = [(text, True) for text in document.labels] + [(text, False) for text in document.free_text]
        numbers = set(document.numbers)
        for text, is_label in texts:
            yield from self._find_phrases(text, is_label)
            numbers.update(map(float, _INTEGER_IN_TEXT_PATTERN.findall(text)))
        yield from self._find_numbers(np.array(list(numbers), float), None)
        parts_by_concatenation = self._protected_values.parts_by_concatenation
        for name, column in document.columns.items():
            # Such a cell repeats other cells of its row, which are searched, so it equals a real one only by chance.
            if name in parts_by_concatenation and set(parts_by_concatenation[name]) <= document.columns.keys():
                continue
            protected_column = self._protected_values.columns.get(name)
            if protected_column and protected_column.cell_values:
                matches = protected_column.cell_values.intersection(column.normalize_values(column.is_present))
                yield from ((name, cell) for cell in matches)
            is_searched = ~self._find_generated_identifiers(name, column)
            numbers = set(column.numbers[is_searched & ~np.isnan(column.numbers)].tolist())
            for text in column.get_texts(is_searched & column.is_text):
                yield from self._find_phrases(text, is_label=True)
                numbers.update(map(float, _INTEGER_IN_CELL_PATTERN.findall(text)))
            yield from self._find_numbers(np.array(list(numbers), float), name)

    def _find_generated_identifiers(self, name: str, column: ColumnValues) -> np.ndarray:
        """Return a value mask of the column's generated identifiers, which may equal real ones of another column."""
        column_type = self._protected_values.schema.columns.get(name)
        if not isinstance(column_type, IdentifierType):
            return np.zeros(len(column.texts), bool)
        numbers = coerce_to_floats(pc.replace_substring_regex(column.texts, rf"^\Q{column_type.prefix or ''}\E", ""))
        is_generated = numbers >= column_type.start
        return is_generated & bool(
            is_generated.any()
            and np.ptp(numbers[is_generated]) < _MAX_GENERATED_IDENTIFIER_SPACING * is_generated.sum()
        )

    def _find_numbers(self, candidates: np.ndarray, column_name: str | None) -> Iterator[tuple[str, str]]:
        """Yield the protected numbers among `candidates`. `column_name` is None for numbers outside a table."""
        for name, column in self._protected_values.columns.items():
            if column.number_set:
                matches = column.number_set.find_matches(candidates, is_same_column=column_name in (name, None))
                yield from ((name, f"{number:.15g}") for number in matches)

    def _find_phrases(self, text: str, is_label: bool) -> Iterator[tuple[str, str]]:
        """Yield the protected phrases in `text`. Common words count only if they are the whole of a label."""
        tokens = split_tokens(text)
        if _PLACEHOLDER_LABEL_PATTERN.fullmatch(text) or " ".join(tokens) in self._protected_values.public_phrases:
            return
        for start, token in enumerate(tokens):
            for length in self._lengths_by_first_token.get(token, ()):
                phrase_tokens = tokens[start : start + length]
                phrase = " ".join(phrase_tokens)
                names = self._columns_by_phrase.get(phrase)
                if names and ((is_label and phrase_tokens == tokens) or not self._is_ordinary_text(phrase_tokens)):
                    yield from ((name, phrase) for name in names)

    def _is_ordinary_text(self, tokens: tuple[str, ...]) -> bool:
        """Return whether ScoEHR's own text, public labels and small numbers can produce `tokens`."""
        if all(map(str.isdigit, tokens)):
            return all(len(token) <= 3 for token in tokens)  # a number with thousands separators
        return all(
            token in self._public_tokens
            or (token.isdigit() and len(token) <= _MAX_ORDINARY_DIGIT_COUNT)
            or is_output_word(token)
            for token in tokens
        )


def _redact_category_labels(content: Any, prefixes: tuple[str, ...]) -> Any:
    """Redact the category in each string of the form `column = category` that starts with one of `prefixes`."""
    if isinstance(content, dict):
        return {key: _redact_category_labels(value, prefixes) for key, value in content.items()}
    if isinstance(content, list):
        return [_redact_category_labels(item, prefixes) for item in content]
    if isinstance(content, str) and content.startswith(prefixes):
        return next(prefix for prefix in prefixes if content.startswith(prefix)) + WITHHELD_LABEL
    return content
