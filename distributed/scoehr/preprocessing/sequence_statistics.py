"""The statistics of visit sequences that a saved model stores, in addition to the schema's `visits`."""

from pydantic import Field

from scoehr.common.frozen_model import FrozenModel

HAS_NEXT_VISIT_COLUMN = "[returns]"
"""The feature that indicates whether another visit follows."""


class VisitDateStatistics(FrozenModel):
    """The mean and standard deviation of the visit dates, which standardize the date in the history features."""

    column: str
    mean_seconds: float
    std_seconds: float


class SequenceStatistics(FrozenModel):
    """The limits on generated visit sequences."""

    max_visit_count: int
    """The maximum number of visits per patient."""
    date_statistics: VisitDateStatistics | None
    event_column_indices: list[int]
    """The indices of the token columns that determine a visit's event."""
    allowed_transitions: list[tuple[list[int], list[int]]]
    """The event tokens of consecutive visits that k patients have. The tokens before a first visit are -1."""
    allowed_final_events: list[list[int]]
    """The event tokens that end the sequences of k patients. Any other event is followed by a visit."""
    visit_group_starts: list[int] = Field(default_factory=list)
    """The first visit number of each group whose termination rate is calibrated. Format 1 has none."""
    nullable_static_columns: list[str] = Field(default_factory=list)
    """Columns that are constant within a patient, apart from missing values."""
    replace_incomplete_sequences: bool = False
    """Whether a patient is replaced if no valid next visit is sampled. In format 1 the sequence ends there."""
    first_values: dict[str, float | str | None] = Field(default_factory=dict)
    """The schema's `visits.first`, as the numbers and labels of parsed columns."""
    strictly_increasing_columns: list[str] = Field(default_factory=list)
    """The non-decreasing columns that also never repeat the previous visit's value."""
    requires_terminal_visit: bool = False
    """Whether every sequence ends with a value of the schema's `visits.last`, such as a discharge."""
