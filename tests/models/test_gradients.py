"""DistributedDataParallel waits for a gradient of every trainable parameter."""

import pytest
import torch

from scoehr.config.features import FeatureSpec
from scoehr.config.model import ModelConfig
from scoehr.models.noise import NoiseSource
from scoehr.models.registry import build_model

HIGH_CARDINALITY = [1 / 120] * 120
LOW_CARDINALITY = [1 / 8] * 8


@pytest.mark.parametrize(
    ("token_frequencies", "numeric_token_counts", "has_visits"),
    [
        ([[0.5, 0.5], HIGH_CARDINALITY, HIGH_CARDINALITY], {}, False),
        ([[0.5, 0.5], HIGH_CARDINALITY, HIGH_CARDINALITY], {}, True),
        ([LOW_CARDINALITY, HIGH_CARDINALITY, HIGH_CARDINALITY], {0: 8}, False),
        ([LOW_CARDINALITY, LOW_CARDINALITY, LOW_CARDINALITY], {0: 8}, False),
        ([LOW_CARDINALITY, LOW_CARDINALITY, HIGH_CARDINALITY], {2: 120}, False),
        ([HIGH_CARDINALITY, HIGH_CARDINALITY, HIGH_CARDINALITY], {0: 120}, False),
    ],
)
def test_every_trainable_parameter_gets_gradient(token_frequencies, numeric_token_counts, has_visits):
    feature_spec = FeatureSpec.from_token_frequencies(token_frequencies, [-1], numeric_token_counts).model_copy(
        update={"has_visits": has_visits}
    )
    model = build_model(feature_spec, ModelConfig(), 0).train()
    tokens = torch.zeros(8, 3, dtype=torch.int16)
    batch = {"tokens": tokens, "quantiles": torch.full((8, 1, 2), 0.4)}
    batch |= dict.fromkeys(("mean", "deviation"), torch.ones(8, model.latent_size))
    if has_visits:  # Only first visits, so that no history has a token.
        batch |= {"previous": tokens - 1, "earlier": tokens - 1, "visit": torch.ones(8), "measured": torch.zeros(8, 3)}
    for module, compute_loss in (
        (model.autoencoder, model.autoencoder.compute_elbo_loss),
        (model.diffusion, model.diffusion.compute_score_matching_loss),
    ):
        compute_loss(batch, NoiseSource((0,), 8), 0.5).backward()
        assert not [name for name, weight in module.named_parameters() if weight.requires_grad and weight.grad is None]
