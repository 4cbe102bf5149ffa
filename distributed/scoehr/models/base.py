"""The interface that the model of every preset implements."""

from collections.abc import Callable

from torch import Tensor, nn

from scoehr.config.features import FeatureSpec
from scoehr.config.model import ModelConfig
from scoehr.models.batch import HistoryBatch, ObservedFeatures
from scoehr.models.noise import NoiseSource

TokenWeightCallback = Callable[[int, Tensor], Tensor | None]
"""Restricts or reweights the tokens of a column before it is sampled.

It receives the column's index and the tokens so far, shape (columns, rows), with -1 where not yet sampled. It returns
None for no change, or a boolean mask or odds multipliers of shape (column's tokens, rows) or (column's tokens, 1).
"""


class GenerativeModel(nn.Module):
    """A generative model. Its `state_dict` holds all weights; `feature_spec` and `config` determine their shapes."""

    def __init__(self, feature_spec: FeatureSpec, config: ModelConfig) -> None:
        super().__init__()
        self.feature_spec = feature_spec
        self.config = config

    def sample_rows(
        self,
        noise: NoiseSource,
        observed_features: ObservedFeatures | None = None,
        token_weight_callback: TokenWeightCallback | None = None,
        history: HistoryBatch | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Sample `noise.row_count` rows.

        Args:
            noise: The source of all randomness. It also determines the device.
            observed_features: Cells to condition on. Needs a preset with `supports_conditioning`.
            token_weight_callback: Reweights each column's tokens. Needs a preset with `supports_conditioning`.
            history: Each row's earlier visits. Needs a preset with `supports_histories`.

        Returns:
            Tokens, shape (rows, token columns), and Gaussianized values, shape (rows, continuous columns).
        """
        raise NotImplementedError
