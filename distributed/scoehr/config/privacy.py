"""Settings of the disclosure controls."""

from typing import Literal

from pydantic import PositiveInt

from scoehr.common.frozen_model import FrozenModel

CalendarPrecision = Literal["month", "year"]


class PrivacyConfig(FrozenModel):
    """Settings of the disclosure controls. All are enabled by default, except `age_cap` and `date_precision`."""

    k: PositiveInt = 5
    """The minimum number of distinct patients who must have a value for the model to store it."""
    pool_rare: bool = True
    """Whether to suppress the category labels, medical codes and flags that fewer than `k` patients have.

    A rare code is generalized to its three-character category, and other rare labels are pooled into one label. A rare
    flag is sampled independently of the other columns, at the pooled rate of all rare flags.
    """
    clip_extremes: bool = True
    """Whether to clip numbers, dates and visit counts to the range of the `k`-th most extreme patient in each tail."""
    max_rows_per_patient: PositiveInt | Literal["auto"] | None = "auto"
    """The maximum number of training rows per patient.

    `auto` is the `k`-th largest row count of any patient, and an integer can only lower that limit. Null disables it.
    """
    tests: bool = True
    """Whether to run the privacy tests, which compare synthetic rows with individual real records."""
    age_cap: PositiveInt | None = None
    """The age, in years, at which ages are top-coded. Null disables top-coding.

    Greater ages are replaced by this value, and dates or years of birth that would imply a greater age are moved
    forward.
    """
    date_precision: CalendarPrecision | None = None
    """Truncates every date to the first day of its `month` or `year` before training. Null keeps exact dates."""
