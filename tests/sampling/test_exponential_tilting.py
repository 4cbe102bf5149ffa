"""Exponential tilting estimates the slopes of tokens that few pilot candidates have."""

import numpy as np
import pytest
import torch

from scoehr.config.features import FeatureSpec
from scoehr.config.model import ModelConfig
from scoehr.models.latent_diffusion.model import LatentDiffusion
from scoehr.sampling.conditional_model import LatentDiffusionAdapter
from scoehr.sampling.importance.exponential_tilting import ExponentialTilting
from scoehr.sampling.importance.proposal import Proposal


def test_rare_tokens_with_similar_embeddings_get_similar_slopes():
    rng = np.random.default_rng(0)
    flag_probability = 0.002
    true_slope = 0.7
    model = LatentDiffusion(
        FeatureSpec.from_token_frequencies([[1 - flag_probability, flag_probability]] * 400, []), ModelConfig()
    )
    decoder = model.autoencoder.decoder
    state_size = model.diffusion.state_size
    is_predictor = np.arange(400) % 2 == 0
    decoder.token_embedding.data.zero_()[:, :2] = torch.eye(2)[
        is_predictor[decoder.token_index.column_indices].astype(int)
    ]
    is_flag_set = rng.random((400, 2048)) < flag_probability  # about four candidates per flag
    weights = np.exp(true_slope * is_flag_set[is_predictor].sum(0) + rng.normal(size=2048))
    gradients = np.concatenate(
        [rng.normal(size=(state_size, 2048)), is_flag_set[decoder.token_index.column_indices] - flag_probability]
    )
    untilted_proposal = Proposal(
        {}, [], None, np.zeros(state_size, np.float32), None, len(model.feature_spec.column_blocks)
    )

    multipliers = ExponentialTilting(LatentDiffusionAdapter(model))(
        untilted_proposal, weights, [torch.from_numpy(gradients)]
    ).odds_multipliers

    slopes = np.log([multipliers[column][1] for column in range(400)])
    assert true_slope / 2 < np.median(slopes[is_predictor]) < true_slope  # one round recovers most of the slope
    assert np.median(slopes[~is_predictor]) == pytest.approx(0, abs=0.15)
