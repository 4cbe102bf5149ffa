"""The split into training and holdout patients that `run`, `tune` and `compare` share."""

import numpy as np
import pyarrow as pa

from scoehr.preprocessing.dataset import validate_patient_count
from scoehr.preprocessing.prepared_database import PreparedDatabase
from scoehr.schema.patient_groups import count_patients, split_rows_by_patient
from scoehr.schema.table_schema import Schema


def split_train_holdout(
    table: pa.Table, schema: Schema, holdout_fraction: float, seed: int, k: int
) -> tuple[pa.Table, pa.Table]:
    """Return the training rows and the holdout rows.

    Args:
        table: The result of `prepare_table`.
        schema: Its schema.
        holdout_fraction: The fraction of patients to hold out.
        seed: The config's seed.
        k: The privacy threshold, which sets the minimum number of training patients.
    """
    train_indices, holdout_indices = _split_rows(
        len(table), schema.compute_patient_ids(table), holdout_fraction, seed, k
    )
    return table.take(train_indices), table.take(holdout_indices)


def split_database_holdout(
    database: PreparedDatabase, holdout_fraction: float, seed: int, k: int
) -> tuple[PreparedDatabase, PreparedDatabase]:
    """Split `database` by person. See `split_train_holdout` for `holdout_fraction`, `seed`, `k`."""
    train_persons, holdout_persons = _split_rows(database.person_count, None, holdout_fraction, seed, k)
    return database.select_persons(train_persons), database.select_persons(holdout_persons)


def _split_rows(
    row_count: int, patient_ids: np.ndarray | None, holdout_fraction: float, seed: int, k: int
) -> tuple[np.ndarray, np.ndarray]:
    validate_patient_count(int(count_patients(row_count, patient_ids) * (1 - holdout_fraction)), k)
    # A separate stream: on a table that was shuffled with the same seed, the holdout would be the source's first rows.
    rng = np.random.default_rng([seed, *b"holdout"])
    return split_rows_by_patient(row_count, patient_ids, holdout_fraction, rng)
