"""The three databases of an evaluation, and the single tables to which they are reduced."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa

from scoehr.common.column_expression import split_column_expression
from scoehr.common.errors import ScoehrError
from scoehr.common.formatting import format_name_list
from scoehr.io.patient_id_column import attach_patient_ids
from scoehr.metrics.data.analysis import parse_analysis
from scoehr.metrics.data.blocks import RowBlock
from scoehr.metrics.data.context import EvaluationContext
from scoehr.metrics.database.linked_database import LinkedDatabase, assign_holdout_person_ids, qualify_name
from scoehr.metrics.database.series import list_structural_columns
from scoehr.metrics.database.summary_table import (
    ChildFeatureSpec,
    SummaryTable,
    get_row_owner,
    select_informative_columns,
)
from scoehr.schema.column_types import ContinuousType
from scoehr.schema.database_schema import DatabaseSchema
from scoehr.schema_inference.relations.key_columns import NO_ROW


@dataclass(frozen=True)
class TableComparison:
    """The real and the synthetic form of one table, or of one table's summary."""

    context: EvaluationContext
    synthetic: RowBlock
    source_tables: dict[str, str] = field(default_factory=dict)
    """For a summary, the table that each encoded column describes."""
    statistic_names: Sequence[str] = ()


@dataclass(frozen=True)
class DatabaseContext:
    """The databases and options of an evaluation. A person ID means the same person in `train` and `holdout`."""

    train: LinkedDatabase
    holdout: LinkedDatabase
    synthetic: LinkedDatabase
    absent_columns: dict[str, list[str]]
    """By table, the training columns that the synthetic table lacks."""
    min_person_count: int
    seed: int
    _summaries: dict[str, TableComparison] = field(default_factory=dict)

    @classmethod
    def from_tables(
        cls,
        synthetic: Mapping[str, pa.Table],
        train: Mapping[str, pa.Table],
        holdout: Mapping[str, pa.Table],
        schema: DatabaseSchema,
        min_person_count: int,
        seed: int,
    ) -> Self:
        """Link the rows of each database.

        Args:
            synthetic: Any generator's tables.
            train: The prepared training tables.
            holdout: The tables of other people.
            schema: The complete schema of `train`.
            min_person_count: The disclosure threshold k.
            seed: The seed of every random sample.

        Raises:
            ScoehrError: If a table, or a column that links or orders rows, is absent, or if a root table is empty.
        """
        _require_tables(synthetic, schema, "synthetic database", _list_required_columns(schema))
        absent_columns = {
            name: [column for column in schema.tables[name].columns if column not in synthetic[name].column_names]
            for name in schema.patient_tables
        }
        table_schemas = dict(schema.tables)
        for name, column_names in absent_columns.items():
            table_schemas[name] = table_schemas[name].drop_columns(column_names)
        schema = schema.model_copy(update={"tables": table_schemas})
        _require_tables(
            holdout, schema, "holdout", {name: list(table.columns) for name, table in table_schemas.items()}
        )
        linked_train = LinkedDatabase.from_tables(train, schema)
        linked_holdout = LinkedDatabase.from_tables(holdout, schema)
        return cls(
            train=linked_train,
            holdout=replace(linked_holdout, root_person_ids=assign_holdout_person_ids(linked_train, linked_holdout)),
            synthetic=LinkedDatabase.from_tables(synthetic, schema),
            absent_columns=absent_columns,
            min_person_count=min_person_count,
            seed=seed,
        )

    @property
    def schema(self) -> DatabaseSchema:
        return self.train.schema

    @property
    def databases(self) -> dict[str, LinkedDatabase]:
        """The three databases, by their key in the metrics."""
        return {"synthetic": self.synthetic, "train": self.train, "holdout": self.holdout}

    @property
    def child_tables(self) -> list[str]:
        return self.schema.patient_tables[1:]

    @cached_property
    def feature_specs(self) -> dict[str, ChildFeatureSpec]:
        return {
            name: ChildFeatureSpec.from_databases(self.train, self.holdout, name, self.min_person_count)
            for name in self.child_tables
        }

    @cached_property
    def table_comparisons(self) -> dict[str, TableComparison]:
        """The comparison of each table that has a modeled column and training rows. It keeps all rows in order."""
        return {
            name: self._compare_table(name)
            for name in self.schema.patient_tables
            if self.schema.tables[name].modeled_columns and len(self.train.tables[name])
        }

    def summarize_table(self, table_name: str) -> TableComparison:
        """Return the comparison of the `SummaryTable` of `table_name`, which is built only once."""
        if table_name not in self._summaries:
            summaries = {
                group: SummaryTable.from_database(database, table_name, self.feature_specs)
                for group, database in self.databases.items()
            }
            train_summary = summaries["train"]
            column_names = select_informative_columns(train_summary, summaries["holdout"])
            tables = {
                group: summary.to_table(column_names, self.databases[group].get_person_ids(table_name))
                for group, summary in summaries.items()
            }
            context = EvaluationContext.from_grouped_tables(
                train_summary.to_schema(column_names),
                tables["train"],
                tables["holdout"],
                self.min_person_count,
                self.seed,
            )
            source_tables = dict(train_summary.source_tables)
            for encoder in context.encoder.multi_hot_encoders:
                source_tables |= dict.fromkeys(encoder.output_type_names, source_tables[encoder.column_name])
            synthetic = RowBlock(0, tables["synthetic"], context.encoder(tables["synthetic"], 0))
            self._summaries[table_name] = TableComparison(
                context, synthetic, source_tables, train_summary.statistic_names
            )
        return self._summaries[table_name]

    def compare_analysis(
        self, target: str | None, time: str | None, covariates: Sequence[str]
    ) -> tuple[str, TableComparison]:
        """Return the table whose rows are the units of the user's analysis, and its summary with that analysis.

        Args:
            target: `COL`, `TABLE.COL` or either with `=VALUE`. Its table sets the unit. The default is the root.
            time: The column of follow-up times.
            covariates: Columns of that table, of its ancestors or of their one-to-one tables, or statistics of its
                descendants.

        Raises:
            ScoehrError: If a column is unknown, ambiguous or unsuitable.
        """
        table_name = str(self.schema.root)
        if target is not None:
            column_name, value = split_column_expression(target, list(self._list_columns_by_name()))
            owner, target = self._resolve_column(column_name, "--target")
            table_name = get_row_owner(self.schema, owner or table_name)
            target += "" if value is None else f"={value}"
        comparison = self.summarize_table(table_name)

        def resolve_predictor(name: str, option_name: str) -> str:
            owner, qualified_name = self._resolve_column(name, option_name, set(comparison.source_tables))
            if owner and qualified_name not in comparison.source_tables:
                examples = [feature for feature in comparison.context.schema.columns if qualified_name in feature]
                advice = f" Name one of its statistics: {format_name_list(examples)}." if examples else ""
                raise ScoehrError(
                    f"{option_name} names {qualified_name!r}, which is withheld or has no single value for a row of"
                    f" {table_name!r}.{advice}"
                )
            return qualified_name

        analysis = parse_analysis(
            target,
            None if time is None else resolve_predictor(time, "--time"),
            [resolve_predictor(name, "--covariates") for name in covariates],
            comparison.context.train,
            [name for names in self._list_columns_by_name().values() for name in names.values()],
            self.min_person_count,
        )
        return table_name, replace(comparison, context=replace(comparison.context, analysis=analysis))

    def _list_columns_by_name(self) -> dict[str, dict[str, str]]:
        """Return, for each `COL` and `TABLE.COL`, the qualified name in each table that has such a column."""
        columns: dict[str, dict[str, str]] = {}
        for table_name in self.schema.patient_tables:
            for column_name in self.schema.tables[table_name].columns:
                for name in (column_name, qualify_name(table_name, column_name)):
                    columns.setdefault(name, {})[table_name] = qualify_name(table_name, column_name)
        return columns

    def _resolve_column(
        self, name: str, option_name: str, preferred_names: set[str] | None = None
    ) -> tuple[str | None, str]:
        """Return the table and the qualified name of the column `name`, or None and `name` if no table has it."""
        matches = list(self._list_columns_by_name().get(name, {}).items())
        matches = [match for match in matches if match[1] in (preferred_names or ())] or matches
        if len(matches) > 1:
            candidates = format_name_list([qualified_name for _, qualified_name in matches])
            raise ScoehrError(f"{option_name} {name!r} is in several tables. Name one of {candidates}.")
        return matches[0] if matches else (None, name)

    def _compare_table(self, name: str) -> TableComparison:
        table_schema = self.schema.tables[name]
        schema = table_schema.to_single_table_schema().model_copy(update={"visits": False})
        elapsed_name = table_schema.time.column if table_schema.time and table_schema.time.kind == "elapsed" else None
        if elapsed_name:  # As text, each minute would be a category.
            schema = schema.drop_columns([elapsed_name])
            schema = schema.model_copy(update={"columns": schema.columns | {elapsed_name: ContinuousType()}})
        tables = {}
        for group, database in self.databases.items():
            for column_name in table_schema.modeled_columns:
                database.parse_column(name, column_name)  # raises if the column's type cannot be compared
            table = database.tables[name]
            if elapsed_name:
                times = database.get_times(name)
                hours = pa.array(times, mask=np.isnan(times))
                table = table.set_column(table.column_names.index(elapsed_name), elapsed_name, hours)
            person_ids = database.get_person_ids(name)
            # All orphans count as one person, so that they cannot make a rare label look frequent.
            tables[group] = attach_patient_ids(table, np.where(person_ids == NO_ROW, 0, person_ids), "")
        context = EvaluationContext.from_grouped_tables(
            schema, tables["train"], tables["holdout"], self.min_person_count, self.seed
        )
        context = replace(context, absent_column_names=self.absent_columns[name])
        return TableComparison(context, RowBlock(0, tables["synthetic"], context.encoder(tables["synthetic"], 0)))


def _list_required_columns(schema: DatabaseSchema) -> dict[str, list[str]]:
    """Return the columns of each table of patient data that link or order rows."""
    required_columns: dict[str, list[str]] = {name: [] for name in schema.patient_tables}
    for name, column_names in required_columns.items():
        table_schema = schema.tables[name]
        column_names += [*table_schema.key_columns, *list_structural_columns(table_schema)]
        column_names += [column for key in table_schema.embedded_keys for column in (key.column, *key.when)]
        for column_name, target in table_schema.foreign_keys.items():
            column_names.append(column_name)
            if target in required_columns:
                required_columns[target].append(str(schema.tables[target].primary_key))
        if table_schema.time:
            bounds = (table_schema.time.start, table_schema.time.end)
            required_columns[str(schema.get_parent(name))] += [bound for bound in bounds if bound]
    return required_columns


def _require_tables(
    tables: Mapping[str, pa.Table], schema: DatabaseSchema, description: str, columns: Mapping[str, Sequence[str]]
) -> None:
    for name in schema.patient_tables:
        if name not in tables:
            raise ScoehrError(
                f"The {description} lacks the training table {name!r}. Its tables are {format_name_list(list(tables))}."
            )
        for column_name in columns[name]:
            if column_name not in tables[name].column_names:
                raise ScoehrError(f"The {description} lacks the column {qualify_name(name, column_name)!r}.")
    if not len(tables[str(schema.root)]):
        raise ScoehrError(f"Table {schema.root!r} of the {description} has no rows.")
