"""Fit the codec of a child table's steps, summarize them for the parent, and build their training set."""

import base64
import math
from dataclasses import replace
from functools import cached_property
from typing import Literal

import numpy as np
import pandas as pd
import pyarrow as pa

from scoehr.common.frozen_model import FrozenModel
from scoehr.config.features import HIGH_CARDINALITY_THRESHOLD, ContextSpec
from scoehr.config.privacy import PrivacyConfig
from scoehr.io.file_metadata import FileMetadata
from scoehr.io.patient_id_column import attach_patient_ids
from scoehr.preprocessing.codec import TableCodec
from scoehr.preprocessing.dataset import TrainingSet, describe_disclosure_control, describe_withheld_columns
from scoehr.preprocessing.presence_schema import add_presence_columns
from scoehr.preprocessing.relational.alignment import ParentTimes, TimeAlignment, fit_time_alignment
from scoehr.preprocessing.relational.plan import MAX_SHORT_STEP_COUNT, PlanBuilder, PlanSpec, SequencePlans
from scoehr.preprocessing.relational.sequence_state import SequenceState
from scoehr.preprocessing.relational.series import (
    SeriesReader,
    find_persistent_columns,
    select_item_feature,
    select_series,
)
from scoehr.preprocessing.relational.step_table import StepLayout, StepTable
from scoehr.preprocessing.relational.time_axis import INTERVAL_COLUMN, TIMING_COLUMNS, compute_grid_origins
from scoehr.preprocessing.sequences.fit import fit_sequence_codec, group_rows_by_visit
from scoehr.preprocessing.sequences.history_features import select_array_rows
from scoehr.preprocessing.sequences.lengths import truncate_histories
from scoehr.preprocessing.transforms import FitContext
from scoehr.privacy.frequency_table import build_frequency_tables
from scoehr.privacy.metadata_filter import redact_schema_metadata
from scoehr.schema.column_types import ContinuousType, FlagType
from scoehr.schema.parsed_table import CellValue, ParsedTable, compute_within_group_indices
from scoehr.schema.patient_groups import split_rows_by_patient
from scoehr.schema.table_schema import Schema
from scoehr.schema.visit_order import VisitOrdering
from scoehr.schema.visit_spec import VisitSpec
from scoehr.schema_inference.visits.outcome_dates import add_terminal_event_constraints
from scoehr.schema_inference.visits.structure import infer_visit_spec, is_terminal_death

VALIDATION_FRACTION = 0.1
MAX_VALIDATION_STEP_COUNT = 4096
_MIN_AGGREGATE_PERSON_COUNT = 100
_MIN_AGGREGATE_PERSON_FRACTION = 0.1
"""A series gets aggregates if it has this number or this fraction of the table's persons."""


class ChildCodec(FrozenModel):
    """What converts between a child table and its steps. The steps themselves have a `TableCodec`."""

    layout: StepLayout
    plan: PlanSpec
    item_feature: str | None
    alignment: TimeAlignment | None = None
    serialized_arrow_schema: str
    """The child table's column order and types, in Arrow's IPC format and base64."""

    @cached_property
    def output_arrow_schema(self) -> pa.Schema:
        return deserialize_arrow_schema(self.serialized_arrow_schema)

    @property
    def required_tables(self) -> list[str]:
        """The tables on whose generated times those of this table depend."""
        limits = self.layout.time_axis.limits if self.layout.time_axis else []
        return [*(limit.table for limit in limits), *([self.alignment.table] if self.alignment else [])]

    def create_state(self, codec: TableCodec, plans: SequencePlans, parent_features: np.ndarray) -> SequenceState:
        """Return the initial state of the sequences of `plans`, given the steps' `codec` and `parent_features`."""
        return SequenceState(codec, self.plan, self.layout.time_axis, self.item_feature, plans, parent_features)


def redact_arrow_schema(table: pa.Table, schema: Schema, k: int) -> pa.Schema:
    """Return the Arrow schema of the real `table`, without the labels of values that fewer than `k` persons have."""
    arrow_schema = table.select(list(schema.columns)).schema
    if not FileMetadata.from_arrow_schema(arrow_schema).variables:
        return arrow_schema
    frequency_tables = build_frequency_tables(schema.parse_table(table), schema.compute_patient_ids(table), k)
    return redact_schema_metadata(arrow_schema, frequency_tables, k)


def serialize_arrow_schema(arrow_schema: pa.Schema) -> str:
    """Return `arrow_schema` in Arrow's IPC format and base64."""
    return base64.b64encode(arrow_schema.serialize()).decode()


def deserialize_arrow_schema(text: str) -> pa.Schema:
    """Invert `serialize_arrow_schema` for `text`."""
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text)))


class ChildData:
    """The encoded steps of one child table.

    Args:
        name: The table's name.
        steps: Its real steps, with the plans of its own children.
        bounds: The first and last tick that each row of the parent allows.
        privacy: The settings of disclosure control.
        rng: The generator for imputing unknown tokens and for the validation split.
    """

    def __init__(
        self,
        name: str,
        steps: StepTable,
        bounds: tuple[np.ndarray, np.ndarray],
        privacy: PrivacyConfig,
        rng: np.random.Generator,
    ) -> None:
        self.steps = steps
        self.bounds = bounds
        self.privacy = privacy
        self.rng = rng
        self.notes = list(steps.notes)
        self.ordering = self._truncate_sequences()
        rows = self.ordering.row_indices
        self.parents = steps.parent_indices[rows]
        self.persons = steps.person_indices[rows]
        self.times = steps.times[rows]
        self.next_times = np.where(self.ordering.has_next_visit, np.roll(self.times, -1), np.nan)
        self.grid_origins = np.zeros(len(bounds[0]))

        table, schema = self._add_timing_columns(*self._infer_visit_spec(steps.table.take(rows)))
        table, schema, self.persistent_columns = self._add_repeat_flags(table, schema)
        schema = add_presence_columns(table, schema, self.parents)
        context = FitContext(
            ParsedTable(schema.parse_table(table), schema.modeled_columns), self.persons, table.schema, privacy
        )
        self.codec, self.arrays, self.modified_fractions = fit_sequence_codec(
            schema, context, self.ordering, rng, is_planned=True, continuous_columns=self.persistent_columns
        )
        self.item_feature = select_item_feature(self.codec, steps.layout.pivot)
        series = select_series(self.codec, steps.layout.pivot, self.item_feature)
        step_counts = self.ordering.visit_counts
        spec = PlanSpec(
            table_name=name,
            max_step_count=int(step_counts.max()),
            series=series,
            is_long=bool(step_counts.mean() > MAX_SHORT_STEP_COUNT),
        )
        self.plan_builder = self._create_plan_builder(spec)
        self.alignment: TimeAlignment | None = None

    def fit_alignment(self, siblings: dict[str, "ChildData"]) -> None:
        """Set `alignment` to the one of `siblings` with more steps whose times this table shares, if there is one."""
        axis = self.steps.layout.time_axis
        if not axis or axis.after_column or self.steps.layout.pivot:
            return
        sibling_times = {
            name: ParentTimes(sibling.parents, sibling.times * sibling_axis.tick)
            for name, sibling in siblings.items()
            if (sibling_axis := sibling.steps.layout.time_axis)
            and (sibling_axis.kind, sibling_axis.tick) == (axis.kind, axis.tick)
            and len(sibling.times) > len(self.times)
        }
        items = np.zeros(len(self.times), np.int64)
        if (
            self.item_feature
            in self.codec.table_schema.columns.keys() - self.codec.transform_pipeline.transform_by_column.keys()
        ):
            items += self.arrays["tokens"][:, self.codec.token_columns.index(str(self.item_feature))]
        own_times = ParentTimes(self.parents, self.times * axis.tick)
        self.alignment = fit_time_alignment(own_times, items, self.persons, sibling_times, axis.tick, self.privacy.k)

    def _truncate_sequences(self) -> VisitOrdering:
        """Remove steps from the middle of the sequences that are longer than any of the k-th most extreme person."""
        steps = self.steps
        ordering = VisitOrdering(np.arange(len(steps.table)), compute_within_group_indices(steps.parent_indices))
        lengths = pd.Series(ordering.visit_indices + 1).groupby(steps.person_indices).max().sort_values().to_numpy()
        max_length = int(lengths[-self.privacy.k if self.privacy.clip_extremes else -1 :][0])
        if isinstance(self.privacy.max_rows_per_patient, int):
            max_length = min(max_length, self.privacy.max_rows_per_patient)
        ordering = truncate_histories(ordering, max_length)
        if removed_count := len(steps.table) - len(ordering.row_indices):
            self.notes.append(
                f"Not learned: {removed_count / len(steps.table):.1%} of the steps, from the middle of the longest "
                "histories, so that no patient is identifiable by a long history."
            )
        return ordering

    def _infer_visit_spec(self, table: pa.Table) -> tuple[pa.Table, Schema]:
        """Return `table` and its schema, with the constraints between a parent's rows."""
        schema = self.steps.schema
        visit_spec = VisitSpec()
        if not self.steps.layout.pivot:
            axis = self.steps.layout.time_axis
            time_columns = [time.column for time in axis.secondary_times] if axis else []
            derived_columns = [name for name in schema.columns if name.endswith("]") or name in time_columns]
            own_schema = schema.drop_columns(derived_columns)
            declared = Schema(visits=VisitSpec(order=None, event=[], after=[]), find_rules=False)
            own_table = attach_patient_ids(table.select(list(own_schema.columns)), self.parents, "")
            visit_spec = infer_visit_spec(own_table, own_schema, declared).visits or visit_spec
        visit_spec = visit_spec.model_copy(update={"last": visit_spec.last | self._find_death_values(table)})
        rules = schema.rules
        if visit_spec.last and schema.find_rules is not False:
            columns = {name: schema.modeled_columns[name].parse_column(table[name]) for name in visit_spec.last}
            rules = add_terminal_event_constraints(rules, ParsedTable(columns, schema.modeled_columns), visit_spec)
        return table, schema.model_copy(update={"visits": visit_spec, "rules": rules})

    def _find_death_values(self, table: pa.Table) -> dict[str, list[CellValue] | Literal["filled"]]:
        """Return the entries of `VisitSpec.last` for the secondary times and the items in `table` that are deaths."""
        layout = self.steps.layout
        source_names = (
            {time.column: time.column for time in layout.time_axis.secondary_times} if layout.time_axis else {}
        )
        if pivot := layout.pivot:
            for item in pivot.items:
                if name := item.presence_column or item.wide_columns.get(pivot.value_columns[0]):
                    source_names[name] = str(item.label)
        death_values: dict[str, list[CellValue] | Literal["filled"]] = {}
        for name, source_name in source_names.items():
            is_flag = pa.types.is_boolean(table[name].type)
            is_present = table[name].fill_null(False) if is_flag else table[name].is_valid()
            if is_terminal_death(source_name, is_present.to_numpy(), self.ordering.has_next_visit):
                death_values[name] = [True] if is_flag else "filled"
        return death_values

    def _add_timing_columns(self, table: pa.Table, schema: Schema) -> tuple[pa.Table, Schema]:
        axis = self.steps.layout.time_axis
        if not axis:
            return table, schema
        if axis.period:
            origins = compute_grid_origins(self.times, self.parents, axis.period)
            self.grid_origins[: len(origins)] = origins
        end_times = self.steps.end_times[self.ordering.row_indices]
        columns = axis.encode_next_times(end_times, self.next_times, self.grid_origins[self.parents])
        return append_numeric_columns(table, schema, columns)

    def _add_repeat_flags(self, table: pa.Table, schema: Schema) -> tuple[pa.Table, Schema, list[str]]:
        """Also return the columns whose numbers are modeled relative to their earlier ones."""
        assert schema.visits is not None and schema.visits is not False
        axis = self.steps.layout.time_axis
        excluded_columns = {*TIMING_COLUMNS, *schema.visits.column_names}
        if axis and not axis.period:
            excluded_columns.remove(INTERVAL_COLUMN)
        candidates = [name for name in schema.columns if name not in excluded_columns]
        names, flags = find_persistent_columns(table, schema, self.parents, candidates)
        for name, values in flags.items():
            table = table.append_column(name, pa.array(values))
        column_types = schema.columns | dict.fromkeys(flags, FlagType())
        return table, schema.model_copy(update={"columns": column_types}), names

    def _create_plan_builder(self, spec: PlanSpec) -> PlanBuilder:
        parent_count = len(self.bounds[0])
        pivot = self.steps.layout.pivot
        reader = SeriesReader(self.codec, spec.series)
        is_present = reader.read_presence(self.arrays["tokens"])
        values = reader.read_values(self.arrays) * is_present
        starts = np.flatnonzero(self.ordering.visit_indices == 0)

        def scatter_to_parents(sequence_values: np.ndarray) -> np.ndarray:
            result = np.zeros((parent_count, *sequence_values.shape[1:]))
            result[self.parents[starts]] = sequence_values
            return result

        counts = scatter_to_parents(np.add.reduceat(is_present, starts, dtype=np.int64))
        means = scatter_to_parents(np.add.reduceat(values, starts)) / np.where(counts > 0, counts, np.nan)
        measurements = {*self.persistent_columns, *(pivot.presence_columns if pivot else ())} - set(TIMING_COLUMNS)
        is_measurement = np.array([series.feature in measurements for series in spec.series], bool)
        is_continuous = np.arange(len(spec.series)) < reader.continuous_count
        means[:, ~(is_measurement & is_continuous)] = np.nan
        axis = self.steps.layout.time_axis
        is_landmark = (self.times == (axis and axis.landmark)) & (self.next_times > self.times)
        is_landmark &= self.times > np.repeat(self.times[starts], self.ordering.visit_counts)
        real_plans = SequencePlans(
            step_counts=np.bincount(self.parents, minlength=parent_count),
            time_counts=scatter_to_parents(1 + np.add.reduceat(self.next_times > self.times, starts, dtype=np.int64)),
            first_times=scatter_to_parents(self.times[starts]),
            last_times=scatter_to_parents(self.times[~self.ordering.has_next_visit]),
            lower_bounds=self.bounds[0],
            upper_bounds=self.bounds[1],
            grid_origins=self.grid_origins,
            passes_landmark=scatter_to_parents(np.add.reduceat(is_landmark, starts, dtype=np.int64)) > 0,
            series_counts=counts,
            series_means=means,
        )
        person_counts = pd.DataFrame(counts[self.parents[starts]] > 0).groupby(self.persons[starts]).any().sum()
        person_count = len(np.unique(self.persons))
        min_person_count = min(_MIN_AGGREGATE_PERSON_COUNT, _MIN_AGGREGATE_PERSON_FRACTION * person_count)
        is_candidate = (is_measurement | ~is_continuous) & (spec.max_step_count > 1)
        is_candidate &= person_counts.to_numpy() >= max(min_person_count, 4 * self.privacy.k)
        candidates = [index for index in np.argsort(-person_counts.to_numpy(), kind="stable") if is_candidate[index]]
        builder = PlanBuilder(spec, real_plans, list(map(int, candidates)))
        builder.add_structure(axis)
        return builder

    def build_child_codec(self, source_table: pa.Table, source_schema: Schema) -> ChildCodec:
        """Return the codec of the child table `source_table`, which has `source_schema`."""
        arrow_schema = redact_arrow_schema(source_table, source_schema, self.privacy.k)
        return ChildCodec(
            layout=self.steps.layout,
            plan=self.plan_builder.spec,
            item_feature=self.item_feature,
            alignment=self.alignment,
            serialized_arrow_schema=serialize_arrow_schema(arrow_schema),
        )

    def build_training_set(
        self, child_codec: ChildCodec, parent_features: np.ndarray
    ) -> tuple[TrainingSet, ContextSpec]:
        """Add the context of every step, given the `child_codec` and the `parent_features`, and split by person."""
        real_plans = self.plan_builder.real_plans
        plan_columns = pa.table(self.plan_builder.columns)
        aggregates = child_codec.plan.decode_plans(plan_columns, child_codec.layout.time_axis, self.bounds)
        plans = replace(real_plans, series_counts=aggregates.series_counts, series_means=aggregates.series_means)
        state = child_codec.create_state(self.codec, plans, parent_features)
        arrays = dict(self.arrays)
        is_determined = state.reader.read_repeats(arrays["tokens"])
        encoded_steps = {key: arrays[key] for key in ("tokens", "quantiles")}
        for rows in group_rows_by_visit(self.ordering.visit_indices):
            for key, features in state.compute_features(self.parents[rows]).items():
                if key not in arrays:
                    arrays[key] = np.empty((len(self.parents), *features.shape[1:]), features.dtype)
                arrays[key][rows] = features
            if state.interval_series is not None:
                is_determined[rows, state.interval_series] |= state.count_remaining_times(self.parents[rows]) == 1
            state.record_steps(self.parents[rows], select_array_rows(encoded_steps, rows), self.next_times[rows])
        # A repeat is copied and the last interval is planned, so the model does not learn those numbers.
        arrays["quantiles"] = np.where(is_determined[..., None], np.array([0, 1], np.float32), arrays["quantiles"])

        step_count = len(self.parents)
        person_count = len(np.unique(self.persons))
        fraction = max(min(VALIDATION_FRACTION, MAX_VALIDATION_STEP_COUNT / person_count), 1 / person_count)
        train_rows, validation_rows = split_rows_by_patient(step_count, self.persons, fraction, self.rng)
        validation_rows = np.sort(self.rng.permutation(validation_rows)[:MAX_VALIDATION_STEP_COUNT])
        notes = [*describe_withheld_columns(self.steps.schema), *self.notes]
        notes += describe_disclosure_control(self.modified_fractions, self.codec, self.privacy.k)
        training_set = TrainingSet(
            self.codec,
            select_array_rows(arrays, train_rows),
            select_array_rows(arrays, validation_rows),
            self.modified_fractions,
            notes,
        )
        # A person's steps share their context, so they count as fewer independent rows. This holds even more for
        # codes, which recur within a person and are easily memorized.
        has_codes = any(
            len(encoder.labels) > HIGH_CARDINALITY_THRESHOLD for encoder in self.codec.column_encoders.values()
        )
        exponent = 1 / 4 if has_codes else 1 / 2
        context_spec = ContextSpec(
            size=arrays["context"].shape[1],
            series_count=state.reader.series_count,
            series_tokens=state.reader.list_series_tokens(),
            item_column=state.item_column,
            effective_row_count=2 ** round(math.log2(person_count * (step_count / person_count) ** exponent)),
        )
        return training_set, context_spec


def append_numeric_columns(table: pa.Table, schema: Schema, columns: dict[str, np.ndarray]) -> tuple[pa.Table, Schema]:
    """Return `table` and its `schema` with the continuous `columns`, in which NaN is null."""
    for name, values in columns.items():
        table = table.append_column(name, pa.array(values, pa.float64(), from_pandas=True))
    column_types = schema.columns | dict.fromkeys(columns, ContinuousType(missing=[]))
    return table, schema.model_copy(update={"columns": column_types})
