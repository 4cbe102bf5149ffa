"""Enforce the `first` and `continues` fields of a schema's `visits` during a rollout."""

from functools import cached_property

import numpy as np

from scoehr.common.parsed_column import UNKNOWN_LABEL, ParsedColumn, ParsedColumns
from scoehr.preprocessing.codec import TableCodec
from scoehr.schema.column_types.annotated import get_missing_predicate
from scoehr.schema.parsed_table import is_elementwise_equal
from scoehr.schema.visit_spec import get_value_domain


def substitute_values(column: ParsedColumn, determined_values: ParsedColumn) -> ParsedColumn:
    """Return `determined_values`, with the value of `column` wherever it is `UNKNOWN_LABEL`."""
    return column.replace_rows(~determined_values.has_label(UNKNOWN_LABEL), determined_values)


def find_mismatches(column: ParsedColumn, determined_values: ParsedColumn) -> np.ndarray:
    """Return the mask of the rows in which `determined_values` is known and differs from `column`."""
    return ~determined_values.has_label(UNKNOWN_LABEL) & ~is_elementwise_equal(column, determined_values)


class DeterminedValues:
    """Restricts the tokens of determined columns, so that the rest of a visit is conditioned on their values."""

    def __init__(self, codec: TableCodec) -> None:
        assert codec.sequence_statistics and codec.table_schema.visits
        self.codec = codec
        self.first_values = codec.sequence_statistics.first_values
        self.continuations = codec.table_schema.visits.continues

    def build_first_columns(self, row_count: int) -> ParsedColumns:
        """Return each first-visit constant as a column of `row_count` rows."""
        return {
            name: ParsedColumn.from_numbers(np.full(row_count, value))
            if isinstance(value, float)
            else ParsedColumn.from_constant(value, row_count)
            for name, value in self.first_values.items()
        }

    def get_token_masks(self, previous_tokens: np.ndarray) -> list[tuple[int, np.ndarray]]:
        """Return token column indices with their allowed tokens, shape (rows, tokens).

        Args:
            previous_tokens: The previous visit's tokens, or -1 at a first visit, shape (rows, token_column_count).
        """
        return [
            (column_index, is_allowed[previous_tokens[:, source_index]])
            for column_index, source_index, is_allowed in self._transition_masks
        ]

    @cached_property
    def _transition_masks(self) -> list[tuple[int, int, np.ndarray]]:
        """A token column index, a source index, and `is_allowed[source's previous token, token]`."""
        index_by_name = {
            name: index
            for index, name in enumerate(self.codec.token_columns)
            if name not in self.codec.transform_pipeline.transform_by_column
        }
        column_types = self.codec.table_schema.modeled_columns
        masks = []
        for name, column in self.build_first_columns(1).items():
            if name not in index_by_name:
                continue
            encoder = self.codec.column_encoders[name]
            token_count = len(encoder.token_frequencies)
            token = encoder.encode_values(column)[0][0]
            is_allowed = np.ones((token_count + 1, token_count), bool)
            if token >= 0:
                is_allowed[-1] = np.arange(token_count) == token
            masks.append((index_by_name[name], index_by_name[name], is_allowed))
        for name, continuation in self.continuations.items():
            has_same_domain = get_value_domain(column_types[name]) == get_value_domain(
                column_types[continuation.previous]
            )
            if has_same_domain and name in index_by_name and continuation.previous in index_by_name:
                is_allowed = self._build_continuation_mask(name)
                masks.append((index_by_name[name], index_by_name[continuation.previous], is_allowed))
        return masks

    def _build_continuation_mask(self, name: str) -> np.ndarray:
        """A label that the column `name` never has, such as a discharge, allows no token and so ends the history."""
        continuation = self.continuations[name]
        encoder = self.codec.column_encoders[name]
        source_encoder = self.codec.column_encoders[continuation.previous]
        is_missing = get_missing_predicate(self.codec.table_schema.modeled_columns[continuation.previous])
        token_indices = np.arange(len(encoder.token_frequencies))
        is_allowed = np.ones((len(source_encoder.token_frequencies) + 1, len(token_indices)), bool)
        lower_tokens, upper_tokens = (
            encoder.encode_values(ParsedColumn(bounds + continuation.plus, (), np.empty(0, int)))[0][:, None]
            for bounds in source_encoder.compute_bin_bounds()
        )
        is_allowed[: len(lower_tokens)] = (lower_tokens <= token_indices) & (token_indices <= upper_tokens)
        label_tokens, _ = encoder.encode_values(
            ParsedColumn(np.empty(0), tuple(source_encoder.labels), np.empty(0, int))
        )
        for label_index, label in enumerate(source_encoder.labels):
            if not is_missing(label):
                is_allowed[len(lower_tokens) + label_index] = token_indices == label_tokens[label_index]
        return is_allowed
