"""Parse `--target`, `--time` and `--covariates` into the regression model that the user intends to fit."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from scoehr.common.column_expression import split_column_expression
from scoehr.common.errors import ScoehrError
from scoehr.metrics.data.encoded_table import EncodedTable
from scoehr.metrics.data.target import BinaryTarget, get_column_index
from scoehr.schema.patient_groups import count_distinct_patients

type ModelFamily = Literal["logistic", "linear", "cox"]


@dataclass(frozen=True)
class Analysis:
    """An outcome and its covariates, as column indices of the encoded tables."""

    outcome_name: str
    outcome_index: int
    event: BinaryTarget | None
    """The binary outcome, or the event of a survival analysis. None if the outcome is a number."""
    time_index: int | None = None
    covariate_indices: tuple[int, ...] = ()
    """Empty if the user named no covariates."""

    @property
    def family(self) -> ModelFamily:
        if self.event is None:
            return "linear"
        return "logistic" if self.time_index is None else "cox"

    def extract_outcomes(self, table: EncodedTable) -> tuple[EncodedTable, np.ndarray]:
        """Return the rows of `table` with a known outcome and follow-up time, and their outcomes as floats."""
        if self.event is None:
            table = table.take_rows(np.flatnonzero(table.codes[self.outcome_index] == 0))
            return table, table.get_numbers(self.outcome_index)
        if self.time_index is not None:
            table = table.take_rows(np.flatnonzero(table.get_numbers(self.time_index) >= 0))
        table, labels = self.event.extract_labeled_rows(table)
        return table, labels.astype(float)


def parse_analysis(
    target: str | None,
    time: str | None,
    covariates: Sequence[str],
    train: EncodedTable,
    column_names: Sequence[str],
    min_patient_count: int,
) -> Analysis | None:
    """Return the analysis, or None without a `target`.

    Args:
        target: `COL` or `COL=VALUE`. A numeric column with more than two values and no `=VALUE` is a numeric outcome.
        time: The column of follow-up times. `target` is then the event indicator.
        covariates: The names of the regression's columns.
        train: The encoded training table.
        column_names: All columns of the training table, including those that are not encoded.
        min_patient_count: The minimum number of patients in each class of a binary outcome.

    Raises:
        ScoehrError: If a column is unknown or unsuitable, or has two roles.
    """
    if target is None:
        if time is not None or covariates:
            raise ScoehrError(f"{'--covariates' if covariates else '--time'} needs a --target.")
        return None
    column_name, value = split_column_expression(target, [*column_names, *(column.name for column in train.columns)])
    outcome_index = get_column_index(column_name, train, column_names, "--target")
    time_index = None if time is None else _get_time_index(time, train, column_names)
    covariate_indices = tuple(
        get_column_index(name, train, column_names, "--covariates") for name in dict.fromkeys(covariates)
    )
    if outcome_index == time_index:
        raise ScoehrError(f"{time!r} is the follow-up time. With --time, --target must be the event indicator.")
    if outcome_index in covariate_indices:
        raise ScoehrError(f"{column_name!r} is the target, so it cannot be a covariate.")
    if time_index in covariate_indices:
        raise ScoehrError(f"{time!r} is the follow-up time, so it cannot be a covariate.")
    if len(train.columns) == 1:
        raise ScoehrError(f"--target {target!r} needs at least one other column as a predictor.")

    if value is None and time is None and _count_distinct_numbers(train, outcome_index) > 2:
        return Analysis(column_name, outcome_index, None, None, covariate_indices)
    event = replace(BinaryTarget.parse_expression(target, train, column_names, "--target"), time_index=time_index)
    analysis = Analysis(event.name, outcome_index, event, time_index, covariate_indices)
    labeled_table, labels = analysis.extract_outcomes(train)
    if count_distinct_patients(labels.astype(int), labeled_table.patient_ids, 2).min() < min_patient_count:
        raise ScoehrError(
            f"--target {target!r} needs {min_patient_count} patients with that value and {min_patient_count} without."
        )
    return analysis


def _count_distinct_numbers(train: EncodedTable, column_index: int) -> int:
    if column_index not in train.scaled_values:
        return 0
    return len(np.unique(train.scaled_values[column_index][train.codes[column_index] == 0]))


def _get_time_index(name: str, train: EncodedTable, column_names: Sequence[str]) -> int:
    column_index = get_column_index(name, train, column_names, "--time")
    column = train.columns[column_index]
    if column.scaler is None or column.seconds_per_unit:
        raise ScoehrError(
            f"--time {name!r} must be a numeric column of durations, such as days to the event or to censoring, but its"
            f" kind is {column.type_name!r}."
        )
    return column_index
