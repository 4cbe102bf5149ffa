"""Calibrate, for each group of visit numbers, how often a history ends and with which outcome.

Errors in the probability of returning compound over a history: 1% at each visit ends 30% of 36-visit histories early.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import brentq
from scipy.special import expit, logit

from scoehr.config.features import FeatureSpec
from scoehr.models.batch import HISTORY_KEYS
from scoehr.training.calibration.context import MICRO_BATCH_SIZE, CalibrationContext

INITIAL_ROW_COUNTS = (4096, 4096)
"""The number of visits generated in each iteration before the final one."""
FINAL_ROW_COUNT_RANGE = (16_384, 65_536)
FINAL_TERMINATION_COUNT = 500
"""The final iteration generates enough visits to contain this many terminations, within `FINAL_ROW_COUNT_RANGE`."""
MIN_EVENT_COUNT = 0.002
"""The expected count of an event in a group where no real row has it."""
MAX_LOGIT_CHANGE = 20.0
_PROBABILITY_RANGE = (1e-30, 1 - 1e-7)
"""Single precision rounds probabilities outside this range to 0 or 1."""


class TerminationSample(NamedTuple):
    """One iteration's visits, generated after real histories."""

    visit_groups: np.ndarray
    """Shape (rows,)."""
    tokens: np.ndarray
    """Shape (rows, token columns)."""
    termination_probabilities: np.ndarray
    """The probabilities of `HistoryBias.termination_tokens`, shape (rows, termination tokens)."""


def generate_termination_samples(context: CalibrationContext) -> Iterator[TerminationSample]:
    """Yield one sample per iteration, stratified by visit group, if the table of `context` has visits."""
    if not context.model.feature_spec.has_visits or context.model.feature_spec.context:
        return
    rng = np.random.default_rng([context.seed, *b"endings"])
    termination_indices = context.autoencoder.history_bias.termination_token_indices
    real_groups = _compute_real_visit_groups(context)
    # Square-root allocation: small groups need more generated visits per real row.
    weights = np.bincount(real_groups)[real_groups] ** -0.5
    mean_length = len(real_groups) / max(np.sum(real_groups == 1), 1)
    final_row_count = int(np.clip(FINAL_TERMINATION_COUNT * mean_length, *FINAL_ROW_COUNT_RANGE))
    for row_count in (*INITIAL_ROW_COUNTS, final_row_count):
        row_indices = np.sort(rng.choice(len(real_groups), row_count, p=weights / weights.sum()))
        token_batches = []
        probability_batches = []
        for batch_indices in torch.from_numpy(row_indices).split(MICRO_BATCH_SIZE):
            history = {key: context.real_rows[key][batch_indices] for key in HISTORY_KEYS}
            batch = context.generate_batch(context.create_noise(len(batch_indices)), history)
            token_batches.append(batch.tokens)
            probability_batches.append(batch.token_probabilities[termination_indices].T)
        yield TerminationSample(
            real_groups[row_indices],
            torch.cat(token_batches).cpu().numpy(),
            torch.cat(probability_batches).cpu().numpy(),
        )


class TerminationCalibrator:
    """Matches each visit group's termination rates through `HistoryBias.termination_bias`."""

    def __init__(self, context: CalibrationContext) -> None:
        self.feature_spec = context.model.feature_spec
        self.history_bias = context.autoencoder.history_bias
        self.real_groups = _compute_real_visit_groups(context)
        self.real_tokens = context.real_rows["tokens"].cpu().numpy()

    def update_model(self, sample: TerminationSample) -> None:
        """Solve for the biases under which the visits of `sample` end as often as the real visits."""
        has_next_visit_column = sample.tokens.shape[1] - 1
        is_forced = _find_forced_terminations(sample.tokens, self.feature_spec)
        for group in np.unique(sample.visit_groups).tolist():
            in_group = sample.visit_groups == group
            real_tokens = self.real_tokens[self.real_groups == group]
            min_rate = MIN_EVENT_COUNT / len(real_tokens)
            real_forced_rate = _find_forced_terminations(real_tokens, self.feature_spec).mean()
            excess_forced_rate = is_forced[in_group].mean() - real_forced_rate
            for index, (column, token) in enumerate(self.history_bias.termination_tokens):
                rate = np.mean(real_tokens[:, column] == token)
                if column == has_next_visit_column:
                    # A forced termination turns token 1 (returns) into token 0, so the model must sample more of 1.
                    rate += excess_forced_rate if token else -excess_forced_rate
                target_rate = np.clip(rate, min_rate, 1 - min_rate)
                probabilities = sample.termination_probabilities[in_group, index]
                self.history_bias.termination_bias[group, index] += solve_logit_change(probabilities, target_rate)


def solve_logit_change(probabilities: np.ndarray, target_rate: float) -> float:
    """Return the constant that, added to the logits of `probabilities`, makes their mean `target_rate`."""
    logits = logit(probabilities.astype(np.float64).clip(*_PROBABILITY_RANGE))

    def compute_error(change: float) -> float:
        return float(expit(logits + change).mean() - target_rate)

    if compute_error(-MAX_LOGIT_CHANGE) >= 0:
        return -MAX_LOGIT_CHANGE
    if compute_error(MAX_LOGIT_CHANGE) <= 0:
        return MAX_LOGIT_CHANGE
    return float(brentq(compute_error, -MAX_LOGIT_CHANGE, MAX_LOGIT_CHANGE, xtol=1e-4))


def _compute_real_visit_groups(context: CalibrationContext) -> np.ndarray:
    return context.autoencoder.history_bias.visit_bucketizer(context.real_rows["visit"]).cpu().numpy()


def _find_forced_terminations(tokens: np.ndarray, feature_spec: FeatureSpec) -> np.ndarray:
    """Return a mask of the rows that announce a next visit although they have a terminal token."""
    has_terminal_token = np.zeros(len(tokens), bool)
    for column, token in feature_spec.terminal_tokens:
        has_terminal_token |= tokens[:, column] == token
    return has_terminal_token & (tokens[:, -1] == 1)
