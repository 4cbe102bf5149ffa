"""Calibration of each continuous column's marginal distribution, by quantile mapping."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from scoehr.models.latent_diffusion.quantile_mapping import KNOT_COUNT
from scoehr.training.calibration.context import CalibrationContext
from scoehr.training.calibration.presence import NumericPresence

BATCH_COUNT = 4
MIN_VALUES_PER_KNOT = 50
"""With fewer values, the correction's sampling noise would exceed the error that it corrects."""
_MIN_KNOT_SLOPE = 1e-5
"""Keeps the knots strictly increasing."""


class ContinuousSample(NamedTuple):
    """Generated rows, before quantile calibration. Both tensors have shape (rows, columns)."""

    tokens: Tensor
    gaussianized_values: Tensor


def generate_continuous_samples(context: CalibrationContext) -> Iterator[ContinuousSample]:
    """Yield a single sample, unless the model of `context` has no continuous columns, or predicts them.

    The values of a child table are not standard normal, because they exclude exact repeats.
    """
    if not context.model.feature_spec.continuous_indicator_columns or context.model.feature_spec.context:
        return
    token_batches = []
    value_batches = []
    for _ in range(BATCH_COUNT):
        noise = context.create_noise()
        batch = context.generate_batch(noise, context.sample_histories(context.real_rows, noise))
        token_batches.append(batch.tokens)
        value_batches.append(batch.gaussianized_values)
    yield ContinuousSample(torch.cat(token_batches), torch.cat(value_batches))


class QuantileCalibrator:
    """Fits the model's `QuantileCalibration`."""

    def __init__(self, context: CalibrationContext) -> None:
        self.quantile_map = context.model.quantile_calibration
        self.presence = NumericPresence.from_rows(context.real_rows, context.model.feature_spec)

    def update_model(self, sample: ContinuousSample) -> None:
        """Set the knots to the empirical quantiles of the cells of `sample` whose token marks them as numeric."""
        target_quantiles = self.quantile_map.target_quantiles
        is_numeric = self.presence.find_numeric_cells(sample.tokens)
        for column in range(is_numeric.shape[1]):
            values = sample.gaussianized_values[is_numeric[:, column], column]
            if len(values) >= MIN_VALUES_PER_KNOT * KNOT_COUNT:
                empirical_quantiles = values.quantile(torch.special.ndtr(target_quantiles))
                self.quantile_map.source_quantiles[column] = empirical_quantiles + _MIN_KNOT_SLOPE * target_quantiles
