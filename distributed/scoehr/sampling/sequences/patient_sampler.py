"""Sample whole patients. Each patient is in one chunk, which depends only on the seed and its index."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from scoehr.common.errors import ScoehrError
from scoehr.common.parsed_column import ParsedColumns
from scoehr.common.seeding import RandomStream
from scoehr.models.noise import NoiseSource
from scoehr.preprocessing.sequence_statistics import HAS_NEXT_VISIT_COLUMN
from scoehr.sampling.rejection import RejectionStatistics
from scoehr.sampling.row_sampler import RowSampler, SampledChunk
from scoehr.sampling.sequences.patient_sequences import PatientSequences, select_within_row_limit
from scoehr.sampling.sequences.replacement import replace_incomplete_patients
from scoehr.sampling.sequences.rollout import MAX_VISIT_ATTEMPTS, SampleVisitsCallback, SequenceRollout
from scoehr.sampling.sequences.visit_sampler import create_visit_sampler
from scoehr.schema.column_types import PresenceType

CHUNK_ROW_COUNT = 32_768
"""Larger than for independent rows, because each chunk needs a step per visit number, even for a few patients."""
EXTRA_PATIENT_COUNT = 30
"""Surplus patients, generated so that some of them fill the last rows of a chunk exactly."""
_PATIENT_OVERSAMPLING_FACTOR = 1.02


@dataclass
class PatientSampler(RowSampler):
    """Samples visit sequences. The rows of a patient are consecutive."""

    is_patient_count: bool = False
    """Whether `row_count` counts patients instead of rows."""
    first_visit_only: bool = False

    @property
    def chunk_row_count(self) -> int:
        return self.max_chunk_row_count or CHUNK_ROW_COUNT

    @cached_property
    def rollout(self) -> SequenceRollout:
        return SequenceRollout(self.artifact.metadata.codec)

    @property
    def max_visit_count(self) -> int:
        return 1 if self.first_visit_only else self.rollout.sequence_statistics.max_visit_count

    def describe_request(self) -> dict[str, Any]:
        return super().describe_request() | {
            "sampler": "patients",
            "is_patient_count": self.is_patient_count,
            "first_visit_only": self.first_visit_only,
        }

    def _sample_row_range(self, row_range: range, chunk_index: int) -> SampledChunk:
        key = (RandomStream.PATIENTS, self.seed.value, chunk_index)
        sample_visits = create_visit_sampler(self.model, key, self.local_device, self.micro_batch_size)
        rng = NoiseSource(key, 0).rng

        def generate_patients(patient_count: int, max_attempts: int) -> PatientSequences:
            first_visits, statistics = self.sample_first_visits(sample_visits, patient_count, rng)
            patients = self.rollout.generate_visits(
                first_visits, sample_visits, rng, self.max_visit_count, max_attempts
            )
            return patients.add_first_visit_statistics(statistics)

        def generate_complete_patients(patient_count: int) -> PatientSequences:
            patients = generate_patients(patient_count, MAX_VISIT_ATTEMPTS)
            if not self.rollout.sequence_statistics.replace_incomplete_sequences:
                return patients
            return replace_incomplete_patients(patients, generate_patients, self.get_strata)

        if self.is_patient_count or self.first_visit_only:
            patients = generate_complete_patients(len(row_range))
            identifier_stride = self.max_visit_count
        else:
            patients = self._fill_rows_with_patients(len(row_range), generate_complete_patients)
            identifier_stride = 1
            if chunk_index == 0 and not len(patients.visit_counts):
                raise ScoehrError(
                    f"No whole patient fits in {self.row_count} rows. Increase --rows, or use --patients."
                )
        table = self._render_patients(patients, row_range.start, identifier_stride)
        row_count_difference = len(table) - len(row_range)
        return table, patients.rejection_statistics + RejectionStatistics(row_count_difference=row_count_difference)

    def sample_first_visits(
        self, sample_visits: SampleVisitsCallback, patient_count: int, rng: np.random.Generator
    ) -> tuple[ParsedColumns, RejectionStatistics]:
        """Sample `patient_count` first visits with `sample_visits`, and decode them with `rng`."""
        return self.rollout.sample_first_visits(sample_visits, patient_count, rng)

    def get_strata(self, patient_count: int) -> np.ndarray:
        """Return the stratum index of each of `patient_count` first visits. Strata have exact proportions."""
        return np.zeros(patient_count, int)

    def _fill_rows_with_patients(
        self, row_count: int, generate_patients: Callable[[int], PatientSequences]
    ) -> PatientSequences:
        """Return whole patients whose visits total `row_count`, or fewer if no selection fits exactly."""
        patients = generate_patients(self._estimate_patient_count(row_count))
        while (remaining_count := row_count - patients.visit_counts.sum()) > 0:
            new_patients = generate_patients(self._estimate_patient_count(remaining_count))
            patients = PatientSequences.concatenate_sequences([patients, new_patients])
        return patients.filter_patients(select_within_row_limit(patients.visit_counts, row_count))

    def _estimate_patient_count(self, row_count: int) -> int:
        """Overestimate the patients in `row_count` rows, because a second batch repeats every rollout step."""
        last_visit_fraction = self.rollout.codec.column_encoders[HAS_NEXT_VISIT_COLUMN].token_frequencies[0]
        expected_count = _PATIENT_OVERSAMPLING_FACTOR * last_visit_fraction * row_count
        return math.ceil(expected_count + 2 * math.sqrt(row_count)) + EXTRA_PATIENT_COUNT

    def _render_patients(self, patients: PatientSequences, chunk_start: int, identifier_stride: int) -> pa.Table:
        """Render `patients`, with identifiers that are unique across chunks and increase within a patient.

        Args:
            patients: The patients of one chunk.
            chunk_start: The chunk's first index in `range(row_count)`.
            identifier_stride: The number of visit identifiers reserved for each index.
        """
        codec = self.rollout.codec
        visit_counts = patients.visit_counts
        first_row = chunk_start * identifier_stride
        row_range = range(first_row, first_row + visit_counts.sum())
        table = codec.render_table(patients.visits, row_range, self.row_count * identifier_stride, self.seed)
        patient_range = range(chunk_start, chunk_start + len(visit_counts))
        for name in filter(self._is_per_patient, codec.unmodeled_column_types):
            column = codec.generate_unmodeled_column(
                name, patients.visits, patient_range, self.row_count, self.seed, visit_counts
            )
            table = table.set_column(table.column_names.index(name), name, column)
        return table

    def _is_per_patient(self, column_name: str) -> bool:
        schema = self.rollout.codec.table_schema
        column_type = schema.columns[column_name]
        if isinstance(column_type, PresenceType):
            return column_type.per_patient
        return column_name == schema.patient_key or column_name in self.rollout.visit_spec.fixed
