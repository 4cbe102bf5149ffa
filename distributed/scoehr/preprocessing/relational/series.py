"""Select the series of a step table, and read them from encoded steps."""

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy.special import ndtri

from scoehr.common.parsed_column import RARE_LABEL
from scoehr.preprocessing.codec import TableCodec
from scoehr.preprocessing.relational.pivot import Pivot
from scoehr.preprocessing.relational.plan import Series
from scoehr.preprocessing.sequences.history_features import ArrayDict
from scoehr.schema.column_types import CategoryType, ContinuousType
from scoehr.schema.table_schema import Schema

REPEAT_SUFFIX = " [repeated]"
"""Names the flag of a step whose number equals the column's last number."""
MAX_CATEGORY_SERIES_COUNT = 24
TRUE_LABEL = "true"
_MIN_DISTINCT_COUNT = 4
_MIN_AUTOCORRELATION = 0.3
_MIN_REPEAT_FRACTION = 0.05
_MIN_PAIR_COUNT = 50
_MIN_ITEM_COUNT = 3
_QUANTILE_EPSILON = 1e-4


def find_persistent_columns(
    table: pa.Table, schema: Schema, sequence_indices: np.ndarray, candidates: list[str]
) -> tuple[list[str], dict[str, np.ndarray]]:
    """Find the numeric columns that resemble their last number in the same sequence.

    Args:
        table: The real steps, sorted by sequence and time.
        schema: The schema of `table`.
        sequence_indices: The sequence of each step.
        candidates: The columns to test.

    Returns:
        Those columns, and the repeat flag of each one that often equals its last number, by the flag's name.
    """
    names = []
    repeat_flags = {}
    for name in candidates:
        column_type = schema.columns[name]
        if not isinstance(column_type, ContinuousType):
            continue
        column = column_type.parse_column(table[name])
        rows = np.flatnonzero(column.value_indices < len(column.distinct_numbers))
        is_pair = np.diff(sequence_indices[rows]) == 0
        if len(column.distinct_numbers) < _MIN_DISTINCT_COUNT or is_pair.sum() < _MIN_PAIR_COUNT:
            continue
        ranks = pd.Series(column.value_indices[rows]).rank().to_numpy()
        earlier_ranks = ranks[:-1][is_pair]
        later_ranks = ranks[1:][is_pair]
        if not (np.ptp(earlier_ranks) and np.ptp(later_ranks)):
            continue
        if np.corrcoef(earlier_ranks, later_ranks)[0, 1] >= _MIN_AUTOCORRELATION:
            names.append(name)
            is_repeat = earlier_ranks == later_ranks
            if is_repeat.mean() >= _MIN_REPEAT_FRACTION:
                repeat_flags[name + REPEAT_SUFFIX] = np.isin(np.arange(len(table)), rows[1:][is_pair][is_repeat])
    return names, repeat_flags


def select_item_feature(codec: TableCodec, pivot: Pivot | None) -> str | None:
    """Return the category of `codec` with the most labels, such as a diagnosis. With a `pivot`, only its own."""
    label_counts = {}
    for name in codec.token_columns:
        label_count = len(codec.column_encoders[name].labels)
        is_category = isinstance(codec.table_schema.columns.get(name), CategoryType)
        if is_category and label_count >= _MIN_ITEM_COUNT and (not pivot or name in pivot.presence_columns):
            label_counts[name] = label_count
    return max(label_counts, key=label_counts.__getitem__, default=None)


def select_series(codec: TableCodec, pivot: Pivot | None, item_feature: str | None) -> list[Series]:
    """Return the continuous features of `codec`, the other items of `pivot`, and the top labels of `item_feature`."""
    all_series = [
        Series(feature=name, tokens=[0] if _get_token_source(codec, name) else [])
        for name in codec.gaussianized_columns
    ]
    items = pivot.items if pivot else []
    for name in pivot.presence_columns if pivot else ():
        encoder = codec.column_encoders[name]
        if name in codec.token_columns and name not in codec.gaussianized_columns:
            absent_label = "false" if any(item.presence_column == name for item in items) else None
            labels = enumerate(encoder.labels, encoder.numeric_token_count)
            tokens = [*range(encoder.numeric_token_count), *(token for token, label in labels if label != absent_label)]
            all_series.append(Series(feature=name, tokens=tokens))
    if item_feature:
        encoder = codec.column_encoders[item_feature]
        tokens = np.argsort(-np.array(encoder.token_frequencies), kind="stable").tolist()
        tokens = [
            token for token in tokens if encoder.labels[token] != RARE_LABEL and (encoder.labels[token] or not pivot)
        ]
        all_series += [Series(feature=item_feature, tokens=[token]) for token in tokens[:MAX_CATEGORY_SERIES_COUNT]]
    return all_series


class SeriesReader:
    """Reads the presence, the value and the repeat flag of each series from encoded steps.

    Attributes:
        repeat_tokens: The token column and the token of the repeat flag of each continuous series that has one.
    """

    def __init__(self, codec: TableCodec, all_series: list[Series]) -> None:
        self._features = [series.feature for series in all_series]
        self.series_count = len(all_series)
        self.continuous_count = len(codec.gaussianized_columns)
        self._presence_tokens = {}
        self.repeat_tokens = {}
        for index, series in enumerate(all_series):
            source = _get_token_source(codec, series.feature)
            if series.tokens and source:
                self._presence_tokens[index] = (source[0], np.isin(source[1], series.tokens))
            flag_name = series.feature + REPEAT_SUFFIX
            is_transformed = series.feature in codec.transform_pipeline.transform_by_column
            if index < self.continuous_count and flag_name in codec.token_columns and not is_transformed:
                token = codec.column_encoders[flag_name].labels.index(TRUE_LABEL)
                self.repeat_tokens[index] = (codec.token_columns.index(flag_name), token)

    def find_series(self, features: list[str]) -> list[int]:
        """Return the indices of the series of `features`, or none if one of them has no series, being constant."""
        if not set(features) <= set(self._features):
            return []
        return [index for index, feature in enumerate(self._features) if feature in features]

    def list_series_tokens(self) -> list[tuple[int, int, int, int]]:
        """Return the value of `ContextSpec.series_tokens`."""
        presence_entries = [
            (index, 0, column, token)
            for index, (column, is_present) in self._presence_tokens.items()
            for token in np.flatnonzero(is_present).tolist()
        ]
        return presence_entries + [(index, 1, column, token) for index, (column, token) in self.repeat_tokens.items()]

    def read_presence(self, tokens: np.ndarray) -> np.ndarray:
        """Return whether each row of `tokens` has each series, shape (row_count, series_count)."""
        is_present = np.ones((len(tokens), self.series_count), bool)
        for index, (column, is_present_token) in self._presence_tokens.items():
            is_present[:, index] = is_present_token[tokens[:, column]]
        return is_present

    def read_values(self, encoded_steps: ArrayDict) -> np.ndarray:
        """Return the Gaussianized values of `encoded_steps`, with 0 for a category, shape (row_count, series_count)."""
        levels = encoded_steps["quantiles"].mean(2).clip(_QUANTILE_EPSILON, 1 - _QUANTILE_EPSILON)
        return np.pad(ndtri(levels), [(0, 0), (0, self.series_count - self.continuous_count)])

    def read_repeats(self, tokens: np.ndarray) -> np.ndarray:
        """Return the repeat flags in `tokens`, shape (row_count, continuous_count)."""
        is_repeat = np.zeros((len(tokens), self.continuous_count), bool)
        for index, (column, token) in self.repeat_tokens.items():
            is_repeat[:, index] = tokens[:, column] == token
        return is_repeat


def _get_token_source(codec: TableCodec, name: str) -> tuple[int, np.ndarray] | None:
    """Return the token column that determines the token of the feature `name`, and that token for each of its own."""
    if name in codec.token_columns:
        return codec.token_columns.index(name), np.arange(len(codec.column_encoders[name].token_frequencies))
    if name in codec.dependent_columns and codec.dependent_columns[name][0] in codec.token_columns:
        determinant, token_map = codec.dependent_columns[name]
        return codec.token_columns.index(determinant), token_map
    return None
