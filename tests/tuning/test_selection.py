"""The choice of finalists and of the winner."""

import pytest

from scoehr.common.progress import ProgressReporter
from scoehr.tuning.selection import select_best_trial
from scoehr.tuning.trial_log import TrialRecord, TrialScore
from scoehr.workflows.tune import SearchPlan, _repeat_finalists

BASELINE_VALUES = [0.60, 0.66, 0.58, 0.64]


def make_score(value, is_memorizing=False):
    return TrialScore(value=value, detection_auc=value, is_memorizing=is_memorizing)


def make_finalist(number, values, is_memorizing=False):
    scores = [make_score(value, is_memorizing) for value in values]
    return TrialRecord(number=number, hyperparameters={}, full_score=make_score(0.5), repeat_scores=scores)


@pytest.mark.parametrize(
    ("values", "is_memorizing", "expected_number"),
    [
        pytest.param([0.59, 0.65, 0.57, 0.63], False, 1, id="consistent gain"),
        pytest.param([0.54, 0.70, 0.60, 0.60], False, 0, id="gain within its standard error"),
        pytest.param([0.50, 0.56, 0.48, 0.54], None, 0, id="inconclusive privacy tests"),
        pytest.param([0.61, 0.67, 0.59, 0.65], False, 0, id="consistent loss"),
    ],
)
def test_baseline_wins_unless_clearly_beaten(values, is_memorizing, expected_number):
    finalists = [make_finalist(0, BASELINE_VALUES), make_finalist(1, values, is_memorizing)]
    assert select_best_trial(finalists).number == expected_number


def test_flagged_finalist_is_replaced_by_next_trial():
    first_scores = [make_score(0.7), make_score(0.5, True), make_score(0.55), make_score(0.56), make_score(0.6)]
    repeat_scores = {0: make_score(0.7), 2: make_score(0.55, True), 3: make_score(0.8), 4: make_score(0.62)}
    trials = [
        TrialRecord(number=number, hyperparameters={"number": number}, full_score=score)
        for number, score in enumerate(first_scores)
    ]

    def run_repeats(repeats):
        return [repeat_scores[hyperparameters["number"]] for hyperparameters, _ in repeats]

    plan = SearchPlan(None, trial_count=5, finalist_count=2, repeat_count=2, workers_per_trial=1)
    finalists = _repeat_finalists(trials, plan, run_repeats, lambda: None, ProgressReporter(quiet=True))
    assert [trial.number for trial in finalists] == [0, 3, 4]
    assert select_best_trial(finalists).number == 4


def test_replacement_of_flagged_finalists_is_bounded():
    trials = [
        TrialRecord(number=number, hyperparameters={"number": number}, full_score=make_score(0.7 - number / 100))
        for number in range(10)
    ]

    def run_repeats(repeats):
        return [make_score(0.6, hyperparameters["number"] > 0) for hyperparameters, _ in repeats]

    plan = SearchPlan(None, trial_count=10, finalist_count=2, repeat_count=2, workers_per_trial=1)
    finalists = _repeat_finalists(trials, plan, run_repeats, lambda: None, ProgressReporter(quiet=True))
    assert [trial.number for trial in finalists] == [0]
    assert [trial.number for trial in trials if trial.repeat_scores] == [0, 6, 7, 8, 9]
