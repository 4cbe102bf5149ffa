"""Times that sibling tables share."""

import numpy as np

from scoehr.preprocessing.relational.alignment import ParentTimes, TimeAlignment, fit_time_alignment

PARENTS = np.arange(100)
TEST_DAYS = ParentTimes(np.repeat(PARENTS, 3), np.tile([0.0, 100.0, 200.0], 100))


def test_each_item_has_its_own_shared_fraction():
    items = PARENTS % 2
    events = ParentTimes(PARENTS, np.where(items, 100.0, 150.0))
    alignment = fit_time_alignment(events, items, PARENTS, {"tests": TEST_DAYS}, tick=1, k=5)
    assert alignment == TimeAlignment(table="tests", fraction=0.5, item_fractions={0: 0, 1: 1})


def test_times_that_are_shared_by_chance_are_not_aligned():
    daily = ParentTimes(np.repeat(PARENTS, 30), np.tile(np.arange(30.0), 100))
    events = ParentTimes(PARENTS, np.full(100, 10.0))
    assert fit_time_alignment(events, np.zeros(100, int), PARENTS, {"daily": daily}, tick=1, k=5) is None


def test_closest_times_move_without_passing_a_neighbor():
    events = ParentTimes(np.array([0, 1, 1, 2]), np.array([140.0, 101.0, 102.0, 195.0]))
    alignment = TimeAlignment(table="tests", fraction=0.5, item_fractions={})
    times = alignment.align_times(events, np.zeros(4, int), TEST_DAYS, np.zeros(4, bool))
    assert times.tolist() == [140, 100, 102, 200]
