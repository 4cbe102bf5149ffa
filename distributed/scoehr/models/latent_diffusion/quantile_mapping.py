"""A monotonic correction that makes each generated continuous column standard normal, like the training data."""

import torch
from torch import Tensor, nn

KNOT_COUNT = 21
MAX_KNOT_Z_SCORE = 2.5


class QuantileCalibration(nn.Module):
    """A piecewise-linear map from `source_quantiles` to `target_quantiles`. It is the identity until calibrated."""

    def __init__(self, column_count: int) -> None:
        super().__init__()
        knots = torch.linspace(-MAX_KNOT_Z_SCORE, MAX_KNOT_Z_SCORE, KNOT_COUNT)
        self.target_quantiles = nn.Buffer(knots, persistent=False)
        self.source_quantiles = nn.Buffer(knots.repeat(column_count, 1))

    def forward(self, gaussianized_values: Tensor, observed_values: Tensor | None = None) -> Tensor:
        """Return the corrected values.

        Args:
            gaussianized_values: Generated values, shape (rows, continuous columns).
            observed_values: The same shape, with NaN where unobserved. Observed values are returned uncorrected.
        """
        if observed_values is not None:
            return self(gaussianized_values).where(observed_values.isnan(), observed_values)
        values = gaussianized_values.T.contiguous()
        segments = (torch.searchsorted(self.source_quantiles, values) - 1).clamp(0, KNOT_COUNT - 2)
        lower_knots = self.source_quantiles.gather(1, segments)
        upper_knots = self.source_quantiles.gather(1, segments + 1)
        relative_positions = (values - lower_knots) / (upper_knots - lower_knots)
        return self.target_quantiles[segments].lerp(self.target_quantiles[segments + 1], relative_positions).T
