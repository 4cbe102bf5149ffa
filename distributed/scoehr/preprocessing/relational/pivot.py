"""Pivot a long table to one wide step per panel, so that each item has its own encoder, and unpivot generated steps.

An item that repeats within a panel starts another step. Items beyond the most frequent ones share two columns, which
hold the item and the rank of its value.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa

from scoehr.common.frozen_model import FrozenModel
from scoehr.common.number_parsing import coerce_to_floats
from scoehr.common.parsed_column import Label, ParsedColumn, get_value_dtype, is_string_dtype
from scoehr.config.privacy import PrivacyConfig
from scoehr.preprocessing.column_encoder import ColumnEncoder
from scoehr.preprocessing.quantile_function import QuantileFunction
from scoehr.privacy.disclosure_control import DisclosureControl
from scoehr.privacy.frequency_table import FrequencyTable
from scoehr.schema.column_types import AnyColumnType, CategoryType, ContinuousType, FlagType, ModeledType
from scoehr.schema.database_schema import LongFormat
from scoehr.schema.patient_groups import count_distinct_patients
from scoehr.schema.table_schema import Schema

MAX_WIDE_ITEM_COUNT = 48
MIN_PERSONS_PER_K = 4
"""With fewer than this many times k persons, an item has too few values for columns of its own."""
OTHER_ITEM_COLUMN = "[other item]"
OTHER_RANK_COLUMN = "[other rank]"
_MIN_COPY_FRACTION = 0.99
_MIN_NUMERIC_FRACTION = 0.5


class Item(FrozenModel):
    """How the rows of one item are represented."""

    label: Label
    column_types: dict[str, AnyColumnType]
    """The types that differ from the table's: text that holds this item's numbers is continuous."""
    wide_columns: dict[str, str]
    """The step table's column for each of the long table's columns that the model generates."""
    presence_column: str | None = None
    """A flag of the step table, if the item's value may be null. Otherwise a value marks the item as present."""
    copied_columns: list[str]
    """The columns that repeat the number of the first value column."""
    marginal_encoders: dict[str, ColumnEncoder]
    """The distribution of each remaining column. Most are constant, like the unit."""


class Pivot(FrozenModel):
    """The items of a long table, in their usual order within a panel."""

    item_column: str
    item_type: AnyColumnType
    value_columns: list[str]
    """The columns that depend on the item. The first is the value."""
    items: list[Item]

    @property
    def presence_columns(self) -> list[str]:
        """The step table's columns that each mark one row of the long table: by a true flag, or else by a value."""
        names = [item.presence_column or item.wide_columns.get(self.value_columns[0]) for item in self.items]
        return [*filter(None, names), *([OTHER_ITEM_COLUMN] if None in names else [])]

    def unpivot_steps(
        self, steps: pa.Table, schema: Schema, arrow_schema: pa.Schema, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray, dict[str, pa.Array]]:
        """Convert generated steps to rows of the long table, grouped by item.

        Args:
            steps: The generated step table.
            schema: The long table's schema.
            arrow_schema: Its Arrow types.
            rng: The generator for the columns that the model does not generate.

        Returns:
            Each row's step, each row's index in `items`, and the item and value columns.
        """
        value_name = self.value_columns[0]
        other_rows = _group_other_rows(steps)
        step_batches = []
        array_batches: dict[str, list[pa.Array]] = {name: [] for name in self.value_columns}
        for item in self.items:
            if item.presence_column:
                rows = np.flatnonzero(steps[item.presence_column].fill_null(False).to_numpy())
            elif item.wide_columns:
                rows = np.flatnonzero(steps[item.wide_columns[value_name]].is_valid().to_numpy())
            else:
                rows = other_rows.get(repr(item.label), np.empty(0, int))
            step_batches.append(rows)
            for name in self.value_columns if len(rows) else ():
                column_type = _get_modeled_type(item, schema, name)
                dtype = get_value_dtype(arrow_schema.field(name).type)
                if name in item.wide_columns:
                    array = steps[item.wide_columns[name]].take(rows).combine_chunks().cast(dtype)
                elif name in item.copied_columns:
                    values = pa.chunked_array([array_batches[value_name][-1]])
                    numbers = _get_modeled_type(item, schema, value_name).parse_column(values).to_numbers()
                    array = column_type.render_column(ParsedColumn.from_numbers(numbers), dtype)
                else:
                    ranks = rng.random(len(rows))
                    if name == value_name:
                        generated_ranks = steps[OTHER_RANK_COLUMN].take(rows).to_numpy()
                        ranks = np.where(np.isnan(generated_ranks), ranks, generated_ranks)
                    array = column_type.render_column(_decode_ranks(item.marginal_encoders[name], ranks, rng), dtype)
                array_batches[name].append(array)
        item_indices = np.repeat(np.arange(len(self.items)), list(map(len, step_batches)))
        items = ParsedColumn.from_labels([item.label for item in self.items], item_indices)
        assert isinstance(self.item_type, ModeledType)
        columns = {self.item_column: self.item_type.render_column(items, arrow_schema.field(self.item_column).type)}
        for name, arrays in array_batches.items():
            dtype = arrow_schema.field(name).type
            column = pa.chunked_array(arrays, get_value_dtype(dtype)).combine_chunks()
            columns[name] = column.dictionary_encode() if pa.types.is_dictionary(dtype) else column
        return np.concatenate(step_batches), item_indices, columns


@dataclass(frozen=True)
class PivotedTable:
    """The result of pivoting the real rows."""

    pivot: Pivot
    first_rows: np.ndarray
    """A row of the long table for each step. The steps are sorted by panel."""
    columns: dict[str, pa.ChunkedArray | pa.Array]
    column_types: dict[str, AnyColumnType]
    suppressed_row_count: int
    """The rows of items that fewer than k persons have. They are not learned."""

    @classmethod
    def from_table(
        cls,
        table: pa.Table,
        schema: Schema,
        long_format: LongFormat,
        panel_indices: np.ndarray,
        person_indices: np.ndarray,
        privacy: PrivacyConfig,
        rng: np.random.Generator,
    ) -> Self | None:
        """Pivot a long table. Return None if its item or value is withheld, or if no item has k persons.

        Args:
            table: The real rows, sorted by panel.
            schema: The complete schema of `table`.
            long_format: Its item and value columns.
            panel_indices: The ascending panel of each row.
            person_indices: The person of each row.
            privacy: The settings of disclosure control, which applies to each item separately.
            rng: The generator that breaks ties between ranks.
        """
        if not {long_format.item, long_format.values[0]} <= schema.modeled_columns.keys():
            return None
        value_columns = [name for name in long_format.values + long_format.attributes if name in schema.modeled_columns]
        declared_type = schema.columns[long_format.item]
        item_type = declared_type if isinstance(declared_type, CategoryType) else CategoryType()
        items = item_type.parse_column(table[long_format.item])
        item_codes = items.value_indices.astype(np.int64)
        person_counts = count_distinct_patients(item_codes, person_indices, len(items.distinct_labels))
        is_common = person_counts >= (privacy.k if privacy.pool_rare else 1)
        if not is_common.any():
            return None
        row_counts = np.bincount(item_codes, minlength=len(is_common))
        candidates = np.flatnonzero(person_counts >= MIN_PERSONS_PER_K * privacy.k)
        wide_codes = candidates[np.argsort(-row_counts[candidates], kind="stable")][:MAX_WIDE_ITEM_COUNT]

        rows = pd.DataFrame({"panel": panel_indices, "item": item_codes})[is_common[item_codes]]
        slots = rows["item"].where(rows["item"].isin(wide_codes), -1)
        occurrences = rows.groupby([rows["panel"], slots]).cumcount().to_numpy()
        step_keys = rows["panel"].to_numpy() * (occurrences.max() + 1) + occurrences
        _, first_positions, step_indices = np.unique(step_keys, return_index=True, return_inverse=True)
        builder = _ItemBuilder(table, schema, value_columns, len(first_positions), person_indices, privacy, rng)
        positions_by_item = rows.groupby("item").indices
        pivot_items = []
        for code in _order_items(rows["panel"].to_numpy(), rows["item"].to_numpy()):
            positions = positions_by_item[code]
            item_rows = rows.index.to_numpy()[positions]
            label = items.distinct_labels[code]
            pivot_items.append(builder.add_item(label, item_rows, step_indices[positions], code in wide_codes))
        builder.add_other_columns()
        pivot = Pivot(item_column=long_format.item, item_type=item_type, value_columns=value_columns, items=pivot_items)
        first_rows = rows.index.to_numpy()[first_positions]
        return cls(pivot, first_rows, builder.columns, builder.column_types, len(table) - len(rows))


class _ItemBuilder:
    """Collects the step table's columns, item by item."""

    def __init__(
        self,
        table: pa.Table,
        schema: Schema,
        value_columns: list[str],
        step_count: int,
        person_indices: np.ndarray,
        privacy: PrivacyConfig,
        rng: np.random.Generator,
    ) -> None:
        self.values = table.select(value_columns).combine_chunks()
        self.schema = schema
        self.step_count = step_count
        self.person_indices = person_indices
        self.privacy = privacy
        self.rng = rng
        self.columns: dict[str, pa.ChunkedArray | pa.Array] = {}
        self.column_types: dict[str, AnyColumnType] = {}
        self.other_items = np.full(step_count, None, object)
        self.other_ranks = np.full(step_count, np.nan)

    def add_item(self, label: Label, rows: np.ndarray, steps: np.ndarray, is_wide: bool) -> Item:
        """Represent the item `label`, whose `rows` belong to `steps`, by columns of its own if `is_wide`."""
        values = self.values.take(rows)
        value_name = values.column_names[0]
        positions = np.full(self.step_count if is_wide else 0, -1)
        if is_wide:
            positions[steps] = np.arange(len(rows))
        numeric_types = {
            name: ContinuousType(missing=[]).infer_parameters(values[name])
            for name in values.column_names
            if self._is_numeric_text(name, values[name])
        }
        column_types = {
            name: numeric_types.get(name, self.schema.modeled_columns[name]) for name in values.column_names
        }
        parsed_columns = {name: column_type.parse_column(values[name]) for name, column_type in column_types.items()}
        wide_columns = {}
        copied_columns = []
        marginal_encoders = {}
        for name, column in parsed_columns.items():
            if name != value_name and _is_copy(column, parsed_columns[value_name]):
                copied_columns.append(name)
            elif is_wide and (name == value_name or np.ptp(column.value_indices)):
                wide_columns[name] = f"{label} [{name}]"
                self.columns[wide_columns[name]] = values[name].take(pa.array(positions, mask=positions < 0))
                self.column_types[wide_columns[name]] = numeric_types.get(name, self.schema.columns[name])
            else:
                encoder, protected_column = self._fit_marginal(name, column, column_types[name], rows)
                marginal_encoders[name] = encoder
                if name == value_name:
                    self.other_items[steps] = repr(label)
                    self.other_ranks[steps] = _encode_ranks(encoder, protected_column, self.rng)
        presence_column = None
        if is_wide and values[value_name].is_null(nan_is_null=True).to_numpy().any():
            presence_column = f"{label} [present]"
            self.columns[presence_column] = pa.array(positions >= 0)
            self.column_types[presence_column] = FlagType()
        return Item(
            label=label,
            column_types=dict(numeric_types),
            wide_columns=wide_columns,
            presence_column=presence_column,
            copied_columns=copied_columns,
            marginal_encoders=marginal_encoders,
        )

    def add_other_columns(self) -> None:
        """Add the columns that the items without columns of their own share, if there are such items."""
        if np.isfinite(self.other_ranks).any():
            self.columns[OTHER_ITEM_COLUMN] = pa.array(self.other_items, pa.string())
            self.columns[OTHER_RANK_COLUMN] = pa.array(self.other_ranks.round(3), from_pandas=True)
            self.column_types[OTHER_ITEM_COLUMN] = CategoryType()
            self.column_types[OTHER_RANK_COLUMN] = ContinuousType(missing=[])

    def _is_numeric_text(self, name: str, column: pa.ChunkedArray) -> bool:
        column_type = self.schema.columns[name]
        if not is_string_dtype(get_value_dtype(column.type)) or column.null_count == len(column):
            return False
        if type(column_type) is not CategoryType and not isinstance(column_type, ContinuousType):
            return False
        texts = column.drop_null().cast(pa.string()).combine_chunks()
        return bool(np.isfinite(coerce_to_floats(texts)).mean() >= _MIN_NUMERIC_FRACTION)

    def _fit_marginal(
        self, name: str, column: ParsedColumn, column_type: ModeledType, rows: np.ndarray
    ) -> tuple[ColumnEncoder, ParsedColumn]:
        """Return the encoder of one item's `column` after disclosure control, and the protected column."""
        k = self.privacy.k
        frequencies = FrequencyTable.from_column(column, self.person_indices[rows], k)
        control = DisclosureControl(
            {name: frequencies}, {name: column_type}, {name: self.values[name].type}, self.privacy
        )
        if control.modified_fractions[name]:
            column = control.protect_columns({name: column})[name]
            frequencies = FrequencyTable.from_column(column, self.person_indices[rows], k)
        quantile_function = QuantileFunction.from_frequency_table(frequencies, k) if len(frequencies.numbers) else None
        return ColumnEncoder.from_frequency_table(frequencies, "score", quantile_function), column


def _get_modeled_type(item: Item, schema: Schema, name: str) -> ModeledType:
    column_type = item.column_types.get(name, schema.columns[name])
    assert isinstance(column_type, ModeledType)
    return column_type


def _group_other_rows(steps: pa.Table) -> dict[str, np.ndarray]:
    if OTHER_ITEM_COLUMN not in steps.column_names:
        return {}
    labels = steps[OTHER_ITEM_COLUMN].to_pandas()
    return {str(label): rows for label, rows in labels.groupby(labels).indices.items()}


def _order_items(panel_indices: np.ndarray, item_codes: np.ndarray) -> list[int]:
    """Return the distinct `item_codes`, ordered so that most adjacent rows of one panel keep their order."""
    codes, indices = np.unique(item_codes, return_inverse=True)
    is_pair = (np.diff(panel_indices) == 0) & (np.diff(indices) != 0)
    counts = np.zeros((len(codes), len(codes)), np.int32)
    np.add.at(counts, (indices[:-1][is_pair], indices[1:][is_pair]), 1)
    net_counts = (counts - counts.T).clip(min=0)
    predecessor_counts = net_counts.sum(0).astype(float)
    order = []
    for _ in codes:
        index = int(predecessor_counts.argmin())
        order.append(int(codes[index]))
        predecessor_counts -= net_counts[index]
        predecessor_counts[index] = np.inf
    return order


def _is_copy(column: ParsedColumn, source: ParsedColumn) -> bool:
    numbers = column.to_numbers()
    is_equal = (numbers == source.to_numbers()) | (column.has_label(None) & np.isnan(source.to_numbers()))
    return bool(np.isfinite(numbers).any() and is_equal.mean() >= _MIN_COPY_FRACTION)


def _encode_ranks(encoder: ColumnEncoder, column: ParsedColumn, rng: np.random.Generator) -> np.ndarray:
    """Return a uniform rank for each row of `column`. The numbers precede the labels."""
    tokens, intervals = (array[column.value_indices] for array in encoder.encode_values(column))
    frequencies = np.array(encoder.token_frequencies)
    quantiles = intervals[:, 0] + rng.random(len(column)) * (intervals[:, 1] - intervals[:, 0])
    return frequencies.cumsum()[tokens] - frequencies[tokens] * (1 - quantiles)


def _decode_ranks(encoder: ColumnEncoder, ranks: np.ndarray, rng: np.random.Generator) -> ParsedColumn:
    frequencies = np.array(encoder.token_frequencies)
    tokens = np.searchsorted(frequencies.cumsum()[:-1], ranks, side="right")
    return encoder.decode_tokens(tokens, (ranks / frequencies[0]).clip(0, 1), rng)
