"""Select the finalists of a search, and the winner among them. Its gain must exceed the standard error."""

import math
from collections.abc import Sequence
from statistics import mean, stdev

from scoehr.common.errors import ScoehrError
from scoehr.tuning.trial_log import BASELINE_TRIAL_NUMBER, TrialRecord, TrialScore


def select_finalists(trials: Sequence[TrialRecord], finalist_count: int) -> list[TrialRecord]:
    """Return the baseline trial and the best `finalist_count` other `trials`, omitting flagged and failed ones.

    Up to `finalist_count` finalists that a repeat eliminated are replaced. Where better scores come only from
    memorization, further replacements would be eliminated too, each at the cost of several trainings.
    """
    scored_trials = [
        (trial.full_score.value, trial) for trial in trials if trial.state == "complete" and trial.full_score
    ]
    if not scored_trials:
        unusable_trials = [trial for trial in trials if trial.state != "stopped"]
        reasons = {trial.error_message or "the privacy tests flagged it." for trial in unusable_trials}
        raise ScoehrError(f"No trial gave a model that can be used: {' '.join(sorted(reasons))}")
    ranked_trials = [trial for _, trial in sorted(scored_trials, key=lambda pair: pair[0])]
    baseline = [trial for trial in ranked_trials if trial.number == BASELINE_TRIAL_NUMBER]
    other_trials = [trial for trial in ranked_trials if trial.number != BASELINE_TRIAL_NUMBER]
    eliminated_count = sum(
        trial.number != BASELINE_TRIAL_NUMBER and bool(trial.repeat_scores) and trial.state != "complete"
        for trial in trials
    )
    if baseline:
        finalist_count = max(min(finalist_count, 2 * finalist_count - eliminated_count), 0)
    return baseline + other_trials[:finalist_count]


def select_best_trial(finalists: Sequence[TrialRecord]) -> TrialRecord:
    """Return the best of `finalists` that beats the baseline on the repeats, or else the baseline.

    To beat it, a finalist's mean gain must exceed its standard error, and its privacy tests must be as clear.
    """
    baseline = next((trial for trial in finalists if trial.number == BASELINE_TRIAL_NUMBER), None)

    def beats_baseline(trial: TrialRecord) -> bool:
        if baseline is None:
            return True
        gain, standard_error = compute_paired_gain(trial, baseline)
        return gain > standard_error and has_no_privacy_regression(trial.repeat_scores, baseline.repeat_scores)

    candidates = [trial for trial in finalists if trial is baseline or beats_baseline(trial)]
    return min(candidates, key=lambda trial: trial.repeat_mean_and_std[0])


def compute_paired_gain(trial: TrialRecord, baseline: TrialRecord) -> tuple[float, float]:
    """Return by how much `trial` scores better than `baseline` on the same repeats, and the standard error."""
    pairs = zip(trial.repeat_scores, baseline.repeat_scores, strict=False)
    gains = [baseline_score.value - score.value for score, baseline_score in pairs]
    return mean(gains), stdev(gains) / math.sqrt(len(gains))


def has_no_privacy_regression(scores: Sequence[TrialScore], baseline_scores: Sequence[TrialScore]) -> bool:
    """Return whether none of `scores` is flagged, and at least as many passed as of `baseline_scores`.

    On a small table the tests are inconclusive for every model, so a pass cannot be required outright.
    """

    def count_passed(trial_scores: Sequence[TrialScore]) -> int:
        return sum(score.is_memorizing is False for score in trial_scores)

    return not any(score.is_memorizing for score in scores) and count_passed(scores) >= count_passed(baseline_scores)
