"""Select the primary and foreign keys of a database and its root table, keeping what the schema declares."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

import pyarrow as pa
from scipy.cluster.hierarchy import DisjointSet

from scoehr.common.errors import ScoehrError, require_columns
from scoehr.schema.database_schema import DatabaseSchema, TableSchema, sort_tables
from scoehr.schema_inference.relations.key_columns import KeyColumn, is_scalar_column
from scoehr.schema_inference.relations.key_evidence import (
    Evidence,
    KeyReference,
    TableColumn,
    evaluate_reference,
    has_person_table_name,
)
from scoehr.schema_inference.relations.standards import find_standard

_MIN_CARDINALITY_RATIO = 1.05
"""Of two unique columns with the same values, one that has this many times more is the primary key."""
_MIN_UNREFERENCED_DISTINCT_FRACTION = 0.99


@dataclass(frozen=True)
class KeyInference:
    """The result of `infer_keys`."""

    schema: DatabaseSchema
    """The declared schema with the root and all keys. It omits the tables that are left out."""
    identifier_columns: dict[str, set[str]]
    """The columns of each table that hold keys of patient data, including those that are not used as foreign keys."""
    notes: list[str]


def infer_keys(tables: Mapping[str, pa.Table], declared_schema: DatabaseSchema) -> KeyInference:
    """Infer the keys and the root table of a database.

    Args:
        tables: The tables that have rows, by name.
        declared_schema: The user's schema, which refers only to `tables`.

    Raises:
        ScoehrError: If no table references another, a key is ambiguous, the keys form a cycle, or a reference table
            holds keys of patient data.
    """
    return _KeySearch(tables, declared_schema).run()


class _KeySearch:
    def __init__(self, tables: Mapping[str, pa.Table], declared_schema: DatabaseSchema) -> None:
        self.tables = tables
        self.declared_root = declared_schema.root
        self.declared = {name: declared_schema.tables.get(name, TableSchema()) for name in tables}
        self.standard = find_standard({name: table.column_names for name, table in tables.items()})
        self.columns = {name: self._encode_columns(name) for name in tables}
        self.reference_tables = {name for name in tables if self._is_reference_table(name)}

    def run(self) -> KeyInference:
        candidates = self._find_candidates()
        references = self._select_references(candidates)
        parents: dict[str, list[str]] = {name: [] for name in self.tables}
        for reference in references:
            parents[reference.source.table].append(reference.target.table)
        descendants = _find_descendants(parents)
        root = self._select_root(descendants)
        patient_tables = {root, *descendants[root]}
        identifier_columns: dict[str, set[str]] = {name: set() for name in self.tables}
        for candidate in [*candidates, *references]:
            is_certain = candidate.evidence > Evidence.RANGE or candidate in references
            if is_certain and candidate.target.table in patient_tables and _is_selected_key(candidate, references):
                identifier_columns[candidate.source.table].add(candidate.source.name)
        for name in sorted(self.reference_tables):
            identifier_columns[name] |= {
                column.name for column in self.columns[name].values() if column.identifies_persons
            }
            if identifier_columns[name]:
                raise ScoehrError(
                    f"Table {name!r} cannot be a reference table, because its column {min(identifier_columns[name])!r} "
                    "holds keys of patient data. Set `reference: false` for it in the schema."
                )
        retained_tables = patient_tables | self.reference_tables
        retained_references = [
            reference for reference in references if {reference.source.table, reference.target.table} <= retained_tables
        ]
        schemas = {
            name: self._build_table_schema(name, retained_references) for name in self.tables if name in retained_tables
        }
        notes = [
            _describe_omitted_table(name, len(table), root, bool(descendants[name] & patient_tables))
            for name, table in self.tables.items()
            if name not in retained_tables
        ]
        return KeyInference(DatabaseSchema(root=root, tables=schemas), identifier_columns, notes)

    def _encode_columns(self, table_name: str) -> dict[str, TableColumn]:
        table = self.tables[table_name]
        declared = self.declared[table_name]
        declared_keys = [*filter(None, [declared.primary_key]), *declared.foreign_keys]
        require_columns(declared_keys, table.column_names, f"The schema of table {table_name!r}")
        columns = {}
        for name in table.column_names:
            values = KeyColumn.from_column(table[name]) if is_scalar_column(table[name]) else None
            if values and (values.can_be_key or (name in declared_keys and values.cardinality)):
                columns[name] = TableColumn(table_name, name, values)
            elif name in declared_keys:
                raise ScoehrError(f"The key {table_name}.{name} in the schema has no numbers or text.")
        return columns

    def _is_reference_table(self, table_name: str) -> bool:
        if "reference" in self.declared[table_name].model_fields_set:
            return self.declared[table_name].reference
        return bool(self.standard and self.standard.is_reference_table(table_name))

    def _get_key_candidates(self, table_name: str) -> list[TableColumn]:
        """Return the columns that may be the primary key of `table_name`."""
        columns = self.columns[table_name]
        declared = self.declared[table_name]
        if "primary_key" in declared.model_fields_set:
            return [columns[declared.primary_key]] if declared.primary_key else []
        standard_key = self.standard.primary_keys.get(table_name.lower()) if self.standard else None
        standard_columns = [column for name, column in columns.items() if name.lower() == standard_key]
        return standard_columns or [
            column for column in columns.values() if column.is_almost_unique or column.is_named_after(table_name)
        ]

    def _find_candidates(self) -> list[KeyReference]:
        targets = [column for name in self.tables for column in self._get_key_candidates(name)]
        targets = [target for target in targets if self._can_be_referenced(target)]
        sources = [column for columns in self.columns.values() for column in columns.values()]
        references = (
            evaluate_reference(source, target, self.standard)
            for source in sources
            for target in targets
            if source.table != target.table
        )
        candidates = [reference for reference in references if reference]
        return [
            candidate
            for candidate in candidates
            if not (candidate.source in targets and self._has_higher_rank(candidate.source, candidate.target))
        ]

    def _is_stated_key(self, column: TableColumn) -> bool:
        """Return whether the schema or the standard defines `column` as a primary key that other tables reference."""
        declared = self.declared[column.table]
        if declared.primary_key == column.name:
            return column.name not in declared.foreign_keys
        return bool(self.standard and self.standard.primary_keys.get(column.table.lower()) == column.name.lower())

    def _can_be_referenced(self, column: TableColumn) -> bool:
        is_mostly_distinct = column.has_key_name and column.values.distinct_fraction > 0.5
        is_declared = self.declared[column.table].primary_key == column.name
        return column.is_almost_unique or is_mostly_distinct or is_declared or self._is_stated_key(column)

    def _has_higher_rank(self, first: TableColumn, second: TableColumn) -> bool:
        """Return whether `first` rather than `second` is the primary key, given that both could be."""

        def compute_rank(column: TableColumn, other: TableColumn) -> tuple[object, ...]:
            return (
                column.table == self.declared_root,
                self._is_stated_key(column),
                other.is_named_after(column.table),
                column.is_named_after(column.table) and column.normalized_name == other.normalized_name,
                column.has_person_name and has_person_table_name(column.table),
                column.values.cardinality > _MIN_CARDINALITY_RATIO * other.values.cardinality,
                column.values.distinct_fraction,
                has_person_table_name(column.table),
                self.tables[column.table].num_columns,
                column.table,
            )

        return compute_rank(first, second) > compute_rank(second, first)

    def _select_references(self, candidates: list[KeyReference]) -> list[KeyReference]:
        declared_references = self._build_declared_references(candidates)
        open_candidates = [candidate for candidate in candidates if self._accepts_inferred_key(candidate)]
        strong_candidates = [candidate for candidate in open_candidates if candidate.evidence > Evidence.RANGE]
        shared_keys = _find_shared_keys(open_candidates, strong_candidates)
        references = self._resolve_conflicts([*declared_references, *strong_candidates, *shared_keys])
        components = DisjointSet(self.tables)
        for reference in references:
            if reference.target.table not in self.reference_tables:
                components.merge(reference.source.table, reference.target.table)
        weak_candidates = [
            candidate
            for candidate in open_candidates
            if candidate.evidence is Evidence.RANGE
            and candidate.target.table not in self.reference_tables
            and not components.connected(candidate.source.table, candidate.target.table)
        ]
        return self._resolve_conflicts([*references, *weak_candidates])

    def _accepts_inferred_key(self, candidate: KeyReference) -> bool:
        table_name = candidate.source.table
        if table_name in self.reference_tables or "foreign_keys" in self.declared[table_name].model_fields_set:
            return False
        return candidate.target.table in self.reference_tables or table_name != self._get_stated_root()

    def _get_stated_root(self) -> str | None:
        standard_roots = (name for name in self.tables if self.standard and name.lower() == self.standard.root)
        return self.declared_root or next(standard_roots, None)

    def _build_declared_references(self, candidates: list[KeyReference]) -> list[KeyReference]:
        references = []
        for table_name, declared in self.declared.items():
            for column_name, target_table in declared.foreign_keys.items():
                source = self.columns[table_name][column_name]
                targets = self._get_key_candidates(target_table)
                supported = [
                    candidate.target
                    for candidate in sorted(candidates, key=lambda candidate: candidate.score, reverse=True)
                    if candidate.source is source and candidate.target.table == target_table
                ]
                targets = supported[:1] or [target for target in targets if target.has_key_name] or targets
                if len(targets) != 1:
                    raise ScoehrError(
                        f"The foreign key {source} references table {target_table!r}, whose primary key is not "
                        "evident. State its `primary_key` in the schema."
                    )
                references.append(KeyReference(source, targets[0], Evidence.DECLARED, 1, ""))
        return references

    def _resolve_conflicts(self, candidates: list[KeyReference]) -> list[KeyReference]:
        """Keep one target for each column, one primary key for each table, and one key between two tables."""
        # A key that a one-to-one table shares with its parent refers to that parent.
        sources = {candidate.source for candidate in candidates if candidate.evidence > Evidence.RANGE}
        declared = [candidate for candidate in candidates if candidate.evidence is Evidence.DECLARED]
        inferred = [
            candidate
            for candidate in candidates
            if candidate.evidence is not Evidence.DECLARED and candidate.target not in sources
        ]
        by_source: dict[TableColumn, list[KeyReference]] = defaultdict(list)
        for candidate in inferred:
            by_source[candidate.source].append(candidate)
        selected = [self._select_unambiguous(group) for group in by_source.values()]
        support: dict[TableColumn, int] = defaultdict(int)
        for reference in [*declared, *selected]:
            support[reference.target] += 10**reference.evidence
        primary_keys = {column.table: column for column in sorted(support, key=support.__getitem__)}
        by_table_pair: dict[tuple[str, str], list[KeyReference]] = defaultdict(list)
        references = list(declared)
        for reference in selected:
            if primary_keys[reference.target.table] is not reference.target:
                continue
            if reference.target.table in self.reference_tables:
                references.append(reference)
            else:
                by_table_pair[reference.source.table, reference.target.table].append(reference)
        return [*references, *map(self._select_unambiguous, by_table_pair.values())]

    def _select_unambiguous(self, candidates: list[KeyReference]) -> KeyReference:
        best, *others = sorted(candidates, key=lambda candidate: candidate.score, reverse=True)
        for other in others:
            targets_are_references = {best.target.table, other.target.table} <= self.reference_tables
            is_tied = other.score[:2] == best.score[:2] and abs(other.inclusion - best.inclusion) < 0.01
            is_tied &= best.source is not other.source or best.score[3] == other.score[3]
            is_same_link = best.source is other.source and best.target.table == other.target.table
            if is_tied and not targets_are_references and not is_same_link:
                raise ScoehrError(
                    f"A foreign key of table {best.source.table!r} is ambiguous: the data supports both "
                    f"{best.source} -> {best.target} and {other.source} -> {other.target}. "
                    "State the table's `foreign_keys` in the schema."
                )
        return best

    def _select_root(self, descendants: Mapping[str, set[str]]) -> str:
        parent_tables = [name for name in self.tables if descendants[name] and name not in self.reference_tables]
        if root := self._get_stated_root():
            if root in self.reference_tables:
                raise ScoehrError(f"Table {root!r} is the root, so it cannot have `reference: true`.")
            return root
        if not parent_tables:
            raise ScoehrError(
                f"No key links the tables {', '.join(map(repr, self.tables))}. State their `foreign_keys` in a schema "
                "(--schema), or pass one table: a file, or a sheet with --sheet."
            )

        def compute_rank(name: str) -> tuple[bool, bool, int, int]:
            has_person_key = any(column.identifies_persons for column in self.columns[name].values())
            return has_person_table_name(name), has_person_key, len(descendants[name]), len(self.tables[name])

        return max(parent_tables, key=compute_rank)

    def _build_table_schema(self, table_name: str, references: list[KeyReference]) -> TableSchema:
        declared = self.declared[table_name]
        outgoing = [reference for reference in references if reference.source.table == table_name]
        incoming = [reference for reference in references if reference.target.table == table_name]
        reasons = {reference.source.name: reference.reason for reference in outgoing if reference.reason}
        primary_key = incoming[0].target if incoming else self._find_unreferenced_key(table_name, outgoing)
        if primary_key and "primary_key" not in declared.model_fields_set:
            values = primary_key.values
            evidence = "other tables reference it" if incoming else "its name indicates a key"
            reason = f"{values.cardinality:,} distinct values in {len(values.codes):,} rows, and {evidence}"
            reasons = {primary_key.name: reason} | reasons
        return declared.model_copy(
            update={
                "primary_key": primary_key.name if primary_key else None,
                "foreign_keys": {reference.source.name: reference.target.table for reference in outgoing},
                "reference": table_name in self.reference_tables,
                "why": declared.why | reasons,
            }
        )

    def _find_unreferenced_key(self, table_name: str, outgoing: list[KeyReference]) -> TableColumn | None:
        foreign_keys = {reference.source for reference in outgoing}
        for column in self._get_key_candidates(table_name):
            if self.declared[table_name].primary_key or self._is_stated_key(column):
                return column
            is_unique = column.values.distinct_fraction >= _MIN_UNREFERENCED_DISTINCT_FRACTION
            is_named_key = column.is_named_after(table_name) and column.values.distinct_fraction > 0.5
            if column not in foreign_keys and column.normalized_name.endswith("id") and (is_unique or is_named_key):
                return column
        return None


def _find_shared_keys(candidates: list[KeyReference], strong_candidates: list[KeyReference]) -> list[KeyReference]:
    """Return the weak candidates between two unique columns that a third column references equally, as strong ones."""
    sources_by_target: dict[TableColumn, set[TableColumn]] = defaultdict(set)
    for candidate in strong_candidates:
        sources_by_target[candidate.target].add(candidate.source)
    linked_tables = {frozenset({candidate.source.table, candidate.target.table}) for candidate in strong_candidates}
    return [
        replace(candidate, evidence=Evidence.NAME)
        for candidate in candidates
        if candidate.evidence is Evidence.RANGE
        and sources_by_target[candidate.source] & sources_by_target[candidate.target]
        and {candidate.source.table, candidate.target.table} not in linked_tables
    ]


def _is_selected_key(candidate: KeyReference, references: list[KeyReference]) -> bool:
    """Return whether `candidate` refers to a selected primary key, or its source is used for no other reference."""
    competitors = [reference for reference in references if reference.source is candidate.source]
    if competitors:
        return candidate in competitors
    return candidate.target.has_key_name or any(reference.target is candidate.target for reference in references)


def _find_descendants(parents: Mapping[str, list[str]]) -> dict[str, set[str]]:
    descendants: dict[str, set[str]] = {name: set() for name in parents}
    for name in reversed(sort_tables(parents)):
        for parent in parents[name]:
            descendants[parent] |= {name, *descendants[name]}
    return descendants


def _describe_omitted_table(name: str, row_count: int, root: str, is_referenced: bool) -> str:
    cause = "is referenced, but is not known to describe no person" if is_referenced else f"has no link to {root!r}"
    return (
        f"Table {name!r} ({row_count:,} rows) {cause}, so it is neither learned nor copied. In the schema, state its "
        "`foreign_keys`, or set `reference: true` to copy it."
    )
