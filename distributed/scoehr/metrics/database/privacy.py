"""The privacy attacks that a database needs in addition to those on its summary of each patient."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from scoehr.common.parsed_column import factorize_column
from scoehr.metrics.data.context import create_named_rng
from scoehr.metrics.data.encoded_table import EncodedTable, UndefinedMetricError
from scoehr.metrics.data.matrices import DISTANCE_RATIO_OFFSET, SquaredDistanceIndex
from scoehr.metrics.database.context import DatabaseContext
from scoehr.metrics.database.cross_table import list_summarized_tables
from scoehr.metrics.database.linked_database import LinkedDatabase, qualify_name
from scoehr.metrics.database.summary_table import get_row_owner
from scoehr.metrics.privacy.attacks import PRIVACY_TESTS, PrivacyTest
from scoehr.metrics.privacy.hypothesis_tests import AttackResult
from scoehr.metrics.privacy.identifier_reuse import convert_to_bytes
from scoehr.metrics.privacy.nearest_neighbors import MAX_VISITS_PER_PATIENT, MembershipSample
from scoehr.metrics.privacy.record_probability import compute_log_probabilities
from scoehr.schema.parsed_table import compute_within_group_indices
from scoehr.schema_inference.relations.embedded_keys import match_embedded_key_rows
from scoehr.schema_inference.relations.key_columns import NO_ROW

SHINGLE_ROW_COUNT = 5
"""The number of successive rows that are compared as one."""
MAX_EXPECTED_MATCHES = 1e-3
"""A shingle is distinctive if a table of independent rows would be expected to contain it this rarely."""
MIN_COPIED_FRACTION = 0.5
"""A series is copied if this fraction of its distinctive shingles is in the synthetic table."""
MIN_FOUND_SHINGLE_COUNT = 4
"""Rows depend on each other, so fewer shingles of one series still match by chance."""
MAX_EXPECTED_SINGLE_MATCHES = 1e-12
"""A shingle that is expected this rarely suffices on its own."""
MAX_PERSONS_PER_GROUP = 2_500
"""Bounds the distance computations of the membership test on each child table."""
_GAP_DECIMAL_COUNT = 6
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class _Shingles:
    """The windows of `SHINGLE_ROW_COUNT` successive rows in each series. A shorter series is one window."""

    hashes: np.ndarray
    last_rows: np.ndarray
    log_probabilities: np.ndarray

    @classmethod
    def from_rows(
        cls, row_hashes: np.ndarray, log_probabilities: np.ndarray, series_ids: np.ndarray, order: np.ndarray
    ) -> "_Shingles":
        """Build the windows of the rows in `order`, which sorts them by series."""
        sorted_ids = series_ids[order]
        indices = compute_within_group_indices(sorted_ids)
        is_series_end = np.diff(sorted_ids, append=NO_ROW) != 0
        ends = np.flatnonzero((indices >= SHINGLE_ROW_COUNT - 1) | is_series_end)
        hashes = np.zeros(len(ends), np.uint64)
        sums = np.zeros(len(ends))
        for lag in range(SHINGLE_ROW_COUNT):
            is_inside = indices[ends] >= lag
            rows = order[np.where(is_inside, ends - lag, ends)]
            hashes = np.where(is_inside, hashes * _HASH_MULTIPLIER + row_hashes[rows], hashes)
            sums += is_inside * log_probabilities[rows]
        return cls(hashes, order[ends], sums)


@dataclass(frozen=True)
class DatabaseAttacks:
    """Attacks that compare every training person (a member) with every held-out person (a control)."""

    context: DatabaseContext

    def build_tests(self) -> dict[str, PrivacyTest]:
        """Return all tests of a database, to be run on the summary of its root table."""
        tests = {name: test for name, test in PRIVACY_TESTS.items() if name != "reused_identifiers"}
        return tests | {
            "child_membership": PrivacyTest(
                "membership by one child table", lambda *_: self.measure_child_membership(), 0.02
            ),
            "copied_series": PrivacyTest("copied series", lambda *_: self.measure_copied_series(), 0.01),
            "reused_keys": PrivacyTest("reused keys and text", lambda *_: self.measure_key_reuse(), 0.01),
        }

    @cached_property
    def member_ids(self) -> np.ndarray:
        return np.unique(self.context.train.root_person_ids)

    @cached_property
    def control_ids(self) -> np.ndarray:
        return np.setdiff1d(self.context.holdout.root_person_ids, self.member_ids)

    def _compare_persons(self, matched_ids: np.ndarray) -> AttackResult:
        """Test whether a larger fraction of the members than of the controls is among `matched_ids`."""
        member_count = int(np.isin(self.member_ids, matched_ids).sum())
        control_count = int(np.isin(self.control_ids, matched_ids).sum())
        return AttackResult.from_counts(member_count, len(self.member_ids), control_count, len(self.control_ids))

    def _get_real_person_ids(self, table_name: str) -> np.ndarray:
        return np.append(self.context.train.get_person_ids(table_name), self.context.holdout.get_person_ids(table_name))

    def measure_child_membership(self) -> AttackResult:
        """Measure distance-based membership inference at 1% false positives, on the statistics of one table at a time.

        It ignores the parent's columns, so it finds a noisy copy of a series under another parent. A person's score is
        the maximum over the child tables.
        """
        rng = create_named_rng(self.context.seed, "child membership")
        group_size = min(len(self.member_ids), len(self.control_ids), MAX_PERSONS_PER_GROUP)
        sampled_ids = pd.Index(
            np.concatenate([rng.permutation(ids)[:group_size] for ids in (self.member_ids, self.control_ids)])
        )
        scores = np.full((2, group_size), -np.inf)
        for real, synthetic, person_ids in self._iterate_child_summaries():
            real = replace(real, patient_ids=sampled_ids.get_indexer(pd.Index(person_ids)))
            rows = rng.permutation(np.flatnonzero(real.patient_ids != NO_ROW))
            visit_indices = pd.Series(rows).groupby(real.patient_ids[rows]).cumcount().to_numpy()
            real = real.take_rows(rows[visit_indices < MAX_VISITS_PER_PATIENT])
            if len(np.unique(real.patient_ids)) < 2:
                continue
            sample = MembershipSample(real, group_size, (rows[:0], rows[:0]))
            synthetic_distances = np.full(len(real), np.inf, np.float32)
            for _, distances in SquaredDistanceIndex.from_encoded_table(real).iterate_distance_batches(synthetic):
                np.minimum(synthetic_distances, distances.min(axis=0), out=synthetic_distances)
            real_distances = sample.compute_reference_distances(rng)
            ratios = (real_distances + DISTANCE_RATIO_OFFSET) / (synthetic_distances + DISTANCE_RATIO_OFFSET)
            scores = np.maximum(scores, sample.compute_max_by_patient(ratios))
        if np.isneginf(scores).all():
            raise UndefinedMetricError("no child table has rows of two real patients and a synthetic one")
        threshold = np.sort(scores[1])[-1 - group_size // 100]
        member_count, control_count = (scores > threshold).sum(axis=1)
        return AttackResult.from_counts(member_count, group_size, control_count, group_size)

    def _iterate_child_summaries(self) -> Iterator[tuple[EncodedTable, EncodedTable, np.ndarray]]:
        """Yield the real and the synthetic statistics of each child table by parent row, and the real rows' people."""
        schema = self.context.schema
        for parent in list_summarized_tables(self.context):
            comparison = self.context.summarize_table(parent)
            context = comparison.context
            real = EncodedTable.concatenate_tables([context.train, context.holdout])
            person_ids = self._get_real_person_ids(parent)
            for name in self.context.child_tables:
                column_indices = [
                    index for index, column in enumerate(real.columns) if comparison.source_tables[column.name] == name
                ]
                if get_row_owner(schema, str(schema.get_parent(name))) == parent and len(comparison.synthetic.table):
                    synthetic = comparison.synthetic.encoded_table.select_columns(column_indices)
                    yield real.select_columns(column_indices), synthetic, person_ids[person_ids != NO_ROW]

    def measure_copied_series(self) -> AttackResult:
        """Measure the fraction of people of whom a child series recurs, under any parent and at any time."""
        names = [name for name in self.context.child_tables if name in self.context.table_comparisons]
        if not names:
            raise UndefinedMetricError("no child table has a column that can be compared")
        matched_ids = [ids for name in names for ids in self._find_persons_with_copied_series(name)]
        return self._compare_persons(np.concatenate(matched_ids))

    def _find_persons_with_copied_series(self, name: str) -> Iterator[np.ndarray]:
        """Yield the people whose series of `name` recurs: by its values, and then with the gaps between its rows."""
        context = self.context
        comparison = context.table_comparisons[name]
        time_spec = context.schema.tables[name].time
        real_row_count = len(comparison.context.train) + len(comparison.context.holdout)
        table = EncodedTable.concatenate_tables(
            [comparison.context.train, comparison.context.holdout, comparison.synthetic.encoded_table]
        )
        time_name = time_spec.column if time_spec else None
        table = table.select_columns(
            [
                index
                for index, column in enumerate(table.columns)
                if column.name != time_name and column.type_name != "date"
            ]
        )
        databases = (context.train, context.holdout, context.synthetic)
        series_ids = np.concatenate(
            [3 * database.get_series_ids(name) + index for index, database in enumerate(databases)]
        )
        times = (
            np.concatenate([database.get_times(name) for database in databases]) if time_spec else np.zeros(len(table))
        )
        row_hashes = pd.util.hash_array(table.compute_row_hashes())
        log_probabilities = np.zeros(len(table))
        log_probabilities[:real_row_count] = _estimate_log_probabilities(
            table.take_rows(np.arange(real_row_count)), row_hashes[:real_row_count]
        )
        # Sorting by hash makes the result independent of the order of simultaneous rows.
        order = np.lexsort([row_hashes, times, series_ids])
        person_ids = self._get_real_person_ids(name)
        yield _match_shingles(
            _Shingles.from_rows(row_hashes, log_probabilities, series_ids, order), series_ids, person_ids
        )
        if time_spec:
            gaps = np.zeros(len(table))
            gaps[order[1:]] = np.where(np.diff(series_ids[order]) == 0, np.diff(times[order]), 0)
            gap_hashes = pd.util.hash_array(np.nan_to_num(gaps).round(_GAP_DECIMAL_COUNT))
            log_probabilities[:real_row_count] += np.log(
                _count_equal_values(gap_hashes[:real_row_count]) / real_row_count
            )
            row_hashes = pd.util.hash_array(row_hashes * _HASH_MULTIPLIER + gap_hashes)
            shingles = _Shingles.from_rows(row_hashes, log_probabilities, series_ids, order)
            yield _match_shingles(shingles, series_ids, person_ids)

    @cached_property
    def persons_with_reused_values(self) -> dict[str, np.ndarray | None]:
        """For each withheld column, the real people whose value is in the synthetic column or in an embedded key.

        It is None for a column whose type cannot be compared.
        """
        context = self.context
        matched_ids: dict[str, np.ndarray | None] = {}
        for name in context.schema.patient_tables:
            for column_name in context.schema.tables[name].unmodeled_columns:
                synthetic_columns = [context.synthetic.tables[name][column_name]]
                synthetic_columns += _select_embedded_cells(context.synthetic, name, column_name)
                masks = [
                    _find_values(database.tables[name][column_name], synthetic_columns)
                    for database in (context.train, context.holdout)
                ]
                matched_ids[qualify_name(name, column_name)] = (
                    None
                    if masks[0] is None or masks[1] is None
                    else np.unique(self._get_real_person_ids(name)[np.append(masks[0], masks[1])])
                )
        return matched_ids

    def measure_key_reuse(self) -> AttackResult:
        """Measure the fraction of people whose key or text recurs, in the column with the most significant excess."""
        results = [self._compare_persons(ids) for ids in self.persons_with_reused_values.values() if ids is not None]
        if not results:
            raise UndefinedMetricError("no key has a type that can be compared")
        result = min(results, key=lambda result: (result.p, result.control - result.attack))
        return replace(result, p=min(1.0, result.p * len(results)))


def _count_equal_values(values: np.ndarray) -> np.ndarray:
    """Return how often each entry's value occurs in `values`."""
    codes = pd.factorize(values)[0]
    return np.bincount(codes)[codes]


def _estimate_log_probabilities(table: EncodedTable, row_hashes: np.ndarray) -> np.ndarray:
    """Bound the product of the marginals, which dependent columns make too small, by the frequency of the whole row.

    For a row that occurs once, that is the Good-Turing estimate.
    """
    row_counts = _count_equal_values(row_hashes)
    adjusted_count = int(np.sum(row_counts == 2)) / max(int(np.sum(row_counts == 1)), 1)
    frequencies = np.where(row_counts > 1, row_counts, min(adjusted_count, 1)) / len(table)
    with np.errstate(divide="ignore"):
        return np.maximum(np.log(frequencies), compute_log_probabilities(table))


def _match_shingles(shingles: _Shingles, series_ids: np.ndarray, person_ids: np.ndarray) -> np.ndarray:
    """Return the people with a copied series. The real rows, which `person_ids` describes, precede the synthetic."""
    is_real = shingles.last_rows < len(person_ids)
    rows = shingles.last_rows[is_real]
    windows = pd.DataFrame({"hash": shingles.hashes[is_real], "person": person_ids[rows], "series": series_ids[rows]})
    persons_by_hash = windows.groupby("hash", sort=False)["person"]
    is_unique = (persons_by_hash.transform("min") == persons_by_hash.transform("max")).to_numpy()
    log_expected_counts = shingles.log_probabilities[is_real] + np.log(len(person_ids))
    windows["weight"] = np.where(log_expected_counts < np.log(MAX_EXPECTED_SINGLE_MATCHES), MIN_FOUND_SHINGLE_COUNT, 1)
    windows = windows[is_unique & (log_expected_counts < np.log(MAX_EXPECTED_MATCHES))]
    is_found = windows["hash"].isin(shingles.hashes[~is_real])
    found_fractions = is_found.groupby(windows["series"], sort=False).transform("mean")
    found_counts = (is_found * windows["weight"]).groupby(windows["series"], sort=False).transform("sum")
    is_copied = (found_fractions >= MIN_COPIED_FRACTION) & (found_counts >= MIN_FOUND_SHINGLE_COUNT)
    return windows["person"][is_copied].unique()


def _select_embedded_cells(database: LinkedDatabase, key_table: str, key_name: str) -> list[pa.ChunkedArray]:
    """Return the cells of `database` in which the real tables repeat the key `key_name` of `key_table`."""
    return [
        database.source_tables[name][key.column].filter(match_embedded_key_rows(database.source_tables[name], key))
        for name in database.schema.patient_tables
        for key in database.schema.tables[name].embedded_keys
        if (key.table, key.key) == (key_table, key_name)
    ]


def _find_values(real_column: pa.ChunkedArray, synthetic_columns: list[pa.ChunkedArray]) -> np.ndarray | None:
    """Return whether each cell of `real_column` is in any of `synthetic_columns`, or None if they are incomparable."""
    try:
        real_values, value_indices = factorize_column(real_column)
        distinct_values = [real_values, *(factorize_column(column)[0] for column in synthetic_columns)]
    except pa.ArrowException:
        return None
    real_bytes, *synthetic_bytes = (convert_to_bytes(pa.chunked_array([values])) for values in distinct_values)
    if real_bytes is None or any(values is None for values in synthetic_bytes):
        return None
    is_found = pc.is_in(real_bytes, pa.concat_arrays(synthetic_bytes), skip_nulls=True)
    return is_found.to_numpy(zero_copy_only=False)[value_indices]
