"""Generate the rows of one child table for a chunk of parents, without their keys."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa

from scoehr.common.parsed_column import ParsedColumn, ParsedColumns
from scoehr.preprocessing.codec import TableCodec
from scoehr.preprocessing.relational.alignment import ParentTimes
from scoehr.preprocessing.relational.child_data import ChildCodec
from scoehr.preprocessing.relational.time_axis import TimeAxis, get_label_column
from scoehr.preprocessing.relational.time_limits import LinkedRows
from scoehr.sampling.rejection import RejectionStatistics
from scoehr.sampling.relational.output_rules import OutputRuleEnforcer
from scoehr.sampling.relational.planned_rollout import PlannedRollout, decode_times
from scoehr.sampling.sequences.rollout import SampleVisitsCallback
from scoehr.schema.database_schema import DatabaseSchema, TableSchema
from scoehr.schema.parsed_table import compute_within_group_indices

type OutputColumns = dict[str, pa.Array | pa.ChunkedArray]


@dataclass
class GeneratedTable:
    """The rows of one table in one chunk. Each array has one entry per row."""

    columns: OutputColumns
    """The output columns."""
    steps: pa.Table
    """The columns that the model generated, which include the plans of the children."""
    ancestor_rows: dict[str, np.ndarray]
    """The row in each ancestor, from the parent to the root."""
    times: np.ndarray | None = None
    """In the units of `parse_times`."""
    features: np.ndarray | None = None
    """The features of the row and its ancestors, if the table has children."""

    def __len__(self) -> int:
        return len(self.steps)


@dataclass(frozen=True)
class ChildTableGenerator:
    """Generates the child table `name` of `database_schema` from the `codec` of its steps and its `child_codec`."""

    name: str
    database_schema: DatabaseSchema
    codec: TableCodec
    child_codec: ChildCodec

    @property
    def schema(self) -> TableSchema:
        return self.database_schema.tables[self.name]

    def generate_rows(
        self, tables: Mapping[str, GeneratedTable], sample_visits: SampleVisitsCallback, rng: np.random.Generator
    ) -> tuple[GeneratedTable | None, RejectionStatistics]:
        """Return the rows, sorted by parent and time, or None if no parent has any. Identifiers are placeholders.

        Args:
            tables: The chunk's tables so far: the ancestors, and those of `ChildCodec.required_tables` that have rows.
            sample_visits: Samples from the child's model.
            rng: The generator for decoding.
        """
        layout = self.child_codec.layout
        axis = layout.time_axis
        parent_name = str(self.database_schema.get_parent(self.name))
        parent = tables[parent_name]
        linked_rows = LinkedRows(
            self.database_schema,
            {name: pa.table(table.columns) for name, table in tables.items()},
            lambda name, ancestor: tables[name].ancestor_rows[ancestor],
        )
        parent_key = linked_rows.tables[parent_name][str(self.database_schema.tables[parent_name].primary_key)]
        has_no_rows = parent_key.is_null().to_numpy()
        bounds = (np.zeros(len(parent)), np.zeros(len(parent)))
        parent_ends = np.full(len(parent), np.nan)
        if axis:
            parent_starts, parent_ends = linked_rows.read_parent_span(parent_name, axis)
            bounds = axis.get_parent_bounds(parent_starts, parent_ends)
            for limit in axis.limits:
                limit_times = linked_rows.read_limit_times(parent_name, limit, axis.kind)
                has_no_rows = has_no_rows | (limit_times < (bounds[0] - 1e-6) * axis.tick)
        plans = self.child_codec.plan.decode_plans(parent.steps, axis, bounds)
        plans.step_counts[has_no_rows] = 0
        if not plans.step_counts.any():
            return None, RejectionStatistics()
        assert parent.features is not None
        state = self.child_codec.create_state(self.codec, plans, parent.features)
        enforcer = OutputRuleEnforcer(layout, self.schema.modeled_columns, self.codec, parent_ends)
        required_features = layout.pivot.presence_columns if layout.pivot else []
        rollout = PlannedRollout(self.codec, state, parent_ends, required_features, enforcer.find_step_violations)
        sequences, ticks, statistics = rollout.generate_steps(sample_visits, rng)
        parents = np.repeat(rollout.parents, sequences.visit_counts)
        steps = self.codec.render_table(sequences.visits, range(len(parents)), len(parents))

        arrow_schema = self.child_codec.output_arrow_schema
        columns = {name: steps[name] for name in arrow_schema.names if name in steps.column_names}
        times = None
        if axis:
            times = ticks * axis.tick
            alignment = self.child_codec.alignment
            sibling = tables.get(alignment.table) if alignment else None
            if alignment and sibling and sibling.times is not None:
                aligned_times = alignment.align_times(
                    ParentTimes(parents, times),
                    self._encode_items(sequences.visits, len(parents)),
                    ParentTimes(sibling.ancestor_rows[parent_name], sibling.times),
                    ticks == axis.landmark,
                )
                aligned_times = aligned_times.clip(bounds[0][parents] * axis.tick, bounds[1][parents] * axis.tick)
                is_invalid = enforcer.find_step_violations(
                    sequences.visits, parents, aligned_times / axis.tick, compute_within_group_indices(parents)
                )
                keeps_time = pd.Series(is_invalid).groupby([parents, ticks]).transform("any").to_numpy()
                times = np.where(keeps_time, times, aligned_times)
            columns |= self._render_times(axis, sequences.visits, steps, times, parent_ends[parents])
        if layout.pivot:
            rows, item_indices, item_columns = layout.pivot.unpivot_steps(steps, self.schema, arrow_schema, rng)
            order = np.lexsort([rows, item_indices, ticks[rows], parents[rows]])
            rows = rows[order]
            columns = {name: column.take(rows) for name, column in columns.items()}
            columns |= {name: column.take(order) for name, column in item_columns.items()}
            steps = steps.select([]).append_column("step", pa.array(np.arange(len(steps)))).take(rows)
            parents = parents[rows]
            times = None if times is None else times[rows]
        columns, valid_rows = self._select_valid_rows(columns, parents, enforcer)
        if len(valid_rows) < len(parents):
            statistics += RejectionStatistics(removed_row_count=len(parents) - len(valid_rows))
            steps = steps.take(valid_rows)
            parents = parents[valid_rows]
            times = None if times is None else times[valid_rows]
        ancestor_rows = {parent_name: parents} | {name: rows[parents] for name, rows in parent.ancestor_rows.items()}
        return GeneratedTable(columns, steps, ancestor_rows, times), statistics

    def _select_valid_rows(
        self, columns: OutputColumns, parents: np.ndarray, enforcer: OutputRuleEnforcer
    ) -> tuple[OutputColumns, np.ndarray]:
        """Number and repair the rows of `columns`, and remove the invalid ones. Also return the others' indices."""
        rows = np.arange(len(parents))
        while len(rows):  # a removal changes the row numbers, which a rule may involve
            for name, first_value in self.child_codec.layout.row_numbers.items():
                numbers = ParsedColumn.from_numbers(compute_within_group_indices(parents[rows]) + float(first_value))
                dtype = self.child_codec.output_arrow_schema.field(name).type
                columns[name] = self.schema.modeled_columns[name].render_column(numbers, dtype)
            repaired_columns, violation_mask = enforcer.repair_rows(pa.table(columns))
            columns |= repaired_columns
            if not violation_mask.any():
                break
            columns = {name: column.filter(~violation_mask) for name, column in columns.items()}
            rows = rows[~violation_mask]
        return columns, rows

    def _encode_items(self, steps: ParsedColumns, step_count: int) -> np.ndarray:
        """Return the token of each step's item, or 0 if the item feature is not a column of `steps`."""
        name = self.child_codec.item_feature
        if name not in steps or name in self.codec.transform_pipeline.transform_by_column:
            return np.zeros(step_count, np.int64)
        return self.codec.column_encoders[name].encode_values(steps[name])[0][steps[name].value_indices]

    def _render_times(
        self, axis: TimeAxis, parsed_steps: ParsedColumns, steps: pa.Table, times: np.ndarray, parent_ends: np.ndarray
    ) -> dict[str, pa.Array]:
        columns = {}
        for name, column_times in decode_times(axis, parsed_steps, times, parent_ends).items():
            labels = steps[get_label_column(name)] if get_label_column(name) in steps.column_names else None
            dtype = self.child_codec.output_arrow_schema.field(name).type
            columns[name] = axis.render_times(column_times, labels, self.schema.modeled_columns[name], dtype)
        return columns
