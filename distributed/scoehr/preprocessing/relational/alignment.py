"""Times that sibling tables share, as when a diagnosis is recorded on the day of a test.

The tables are generated separately, so such times come out close but not equal. The closest ones are made equal.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from scoehr.common.frozen_model import FrozenModel
from scoehr.schema.patient_groups import count_distinct_patients

_MIN_SHARED_FRACTION = 0.1
_MIN_RATIO_TO_CHANCE = 3
_CHANCE_SHIFT_TICKS = 7
_MIN_PERSONS_PER_K = 4


class ParentTimes(NamedTuple):
    """The parent and the time of each step, sorted by both. Times are in the units of `parse_times`."""

    parents: np.ndarray
    times: np.ndarray

    def find_nearest_times(self, other: "ParentTimes") -> np.ndarray:
        """Return the nearest time of `other` that has the same parent, or NaN, for each of these times."""
        left = pd.DataFrame({"parent": self.parents, "time": self.times}).reset_index(names="row")
        right = pd.DataFrame({"parent": other.parents, "time": other.times, "nearest": other.times})
        matches = pd.merge_asof(
            left.sort_values("time"), right.sort_values("time"), on="time", by="parent", direction="nearest"
        )
        return matches.sort_values("row")["nearest"].to_numpy()


class TimeAlignment(FrozenModel):
    """How often a table's steps have a time of its sibling `table`."""

    table: str
    fraction: float
    item_fractions: dict[int, float]
    """The fraction for each frequent token of the table's item feature."""

    def align_times(
        self, own: ParentTimes, items: np.ndarray, sibling: ParentTimes, is_fixed: np.ndarray
    ) -> np.ndarray:
        """Return the times of `own`, of which those closest to a time of `sibling` are moved to it, in the same order.

        Args:
            own: The generated steps.
            items: The item token of each step.
            sibling: The generated steps of `table`.
            is_fixed: The steps that must keep their time.
        """
        nearest_times = own.find_nearest_times(sibling)
        starts_group = np.append(True, (np.diff(own.parents) != 0) | (np.diff(own.times) != 0))
        groups = starts_group.cumsum() - 1
        group_times = pd.Series(own.times[starts_group]).groupby(own.parents[starts_group])
        passes_neighbor = nearest_times <= group_times.shift(1).to_numpy()[groups]
        passes_neighbor |= nearest_times >= group_times.shift(-1).to_numpy()[groups]
        is_movable = np.isfinite(nearest_times) & ~passes_neighbor & ~is_fixed
        distances = pd.Series(np.where(is_movable, np.abs(nearest_times - own.times), np.inf))
        fractions = pd.Series(items).map(self.item_fractions).fillna(self.fraction)
        is_selected = distances.groupby(items).rank(method="first", pct=True) <= fractions
        # The steps of one time move together, as their first step does.
        return np.where((is_selected.to_numpy() & is_movable)[starts_group][groups], nearest_times, own.times)


def fit_time_alignment(
    own: ParentTimes, items: np.ndarray, persons: np.ndarray, siblings: dict[str, ParentTimes], tick: float, k: int
) -> TimeAlignment | None:
    """Return the alignment with the one of `siblings` that shares the most times far beyond chance, if there is one.

    Args:
        own: The real steps.
        items: The non-negative item token of each step.
        persons: The person of each step.
        siblings: The real steps of each candidate table.
        tick: The resolution of the times of `own`.
        k: The threshold of disclosure control. An item needs several times as many persons for its own fraction.
    """
    alignments = []
    person_counts = count_distinct_patients(items, persons, int(items.max()) + 1)
    frequent_items = np.flatnonzero(person_counts >= _MIN_PERSONS_PER_K * k).tolist()
    shifted = ParentTimes(own.parents, own.times + _CHANCE_SHIFT_TICKS * tick)
    for name, sibling in siblings.items():
        is_shared = own.find_nearest_times(sibling) == own.times
        chance_fraction = np.mean(shifted.find_nearest_times(sibling) == shifted.times)
        if is_shared.mean() >= max(_MIN_SHARED_FRACTION, _MIN_RATIO_TO_CHANCE * chance_fraction):
            item_fractions = {item: round(float(is_shared[items == item].mean()), 2) for item in frequent_items}
            fraction = round(float(is_shared.mean()), 2)
            alignments.append(TimeAlignment(table=name, fraction=fraction, item_fractions=item_fractions))
    return max(alignments, key=lambda alignment: alignment.fraction, default=None)
