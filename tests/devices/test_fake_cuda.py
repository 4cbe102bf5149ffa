"""The forward passes on a fake CUDA device, where a tensor left on the CPU raises an error even without a GPU.

Fake tensors have no values, so code that branches on values cannot run here: the decoder's loss, calibration and the
probability-flow schedule. A backward pass needs a CUDA driver.
"""

import pytest
import torch

from scoehr.config.features import FeatureSpec
from scoehr.config.model import PRESETS
from scoehr.models.batch import ObservedFeatures
from scoehr.models.noise import NoiseSource
from scoehr.models.registry import build_model

ROW_COUNT = 8
FLAG = [0.5, 0.5]
CATEGORY = [0.2, 0.3, 0.5]
HIGH_CARDINALITY = [1 / 120] * 120


@pytest.fixture
def build_untrained_model(build_config):
    def build_preset_model(token_frequencies, continuous_count, preset="default"):
        feature_spec = FeatureSpec.from_token_frequencies(token_frequencies, [-1] * continuous_count).model_copy(
            update={"quantile_curves": [([0, 1], [0, 1])] * continuous_count}
        )
        config = build_config("cpu", preset, sampler={"method": "predictor-corrector", "steps": 1})
        return build_model(feature_spec, config, 0)

    return build_preset_model


def build_batch(model, device):
    continuous_count = len(model.feature_spec.continuous_indicator_columns)
    return {
        "tokens": torch.zeros(ROW_COUNT, len(model.feature_spec.token_frequencies), dtype=torch.int16, device=device),
        "quantiles": torch.zeros(ROW_COUNT, continuous_count, 2, device=device),
        "continuous": torch.zeros(ROW_COUNT, continuous_count, device=device),
    }


@pytest.mark.parametrize("is_conditioned", [False, True])
@pytest.mark.parametrize(
    ("token_frequencies", "continuous_count"), [([CATEGORY, FLAG], 1), ([CATEGORY, FLAG], 0), ([], 2)]
)
def test_default_preset_samples_on_the_device(
    build_untrained_model, use_fake_cuda, token_frequencies, continuous_count, is_conditioned
):
    """A flag in a block of its own has logits of shape (1, rows), whose strides `MatrixProductChecker` verifies."""
    model = build_untrained_model(token_frequencies, continuous_count)
    with use_fake_cuda(model) as device:
        batch = build_batch(model, device)
        observed_features = ObservedFeatures(batch["tokens"], batch["continuous"]) if is_conditioned else None
        tokens, gaussianized_values = model.sample_rows(NoiseSource((0,), ROW_COUNT, device=device), observed_features)
    assert (tokens.device, tokens.shape) == (device, (ROW_COUNT, len(token_frequencies)))
    assert (gaussianized_values.device, gaussianized_values.shape) == (device, (ROW_COUNT, continuous_count))


def test_score_loss_is_computed_on_the_device(build_untrained_model, use_fake_cuda):
    model = build_untrained_model([FLAG, HIGH_CARDINALITY], 1).train()
    assert model.diffusion.sde.max_angle > 0  # Cached here, because a fake tensor has no value.
    with use_fake_cuda(model) as device:
        batch = build_batch(model, device)
        batch |= model.compute_posterior_features(batch)
        loss = model.diffusion.compute_score_matching_loss(batch, NoiseSource((0,), ROW_COUNT, device=device), 0.5)
    assert (loss.device, loss.shape) == (device, ())


@pytest.mark.parametrize("preset", [preset for preset in PRESETS if preset != "default"])
def test_published_preset_generates_on_the_device(build_untrained_model, use_fake_cuda, preset):
    model = build_untrained_model([CATEGORY, FLAG], 1, preset)
    with use_fake_cuda(model) as device:
        generated = model.generate_vectors(NoiseSource((0,), ROW_COUNT, device=device))
        encoded = model.vectorizer(build_batch(model, device))
    assert (generated.device, generated.shape) == (device, encoded.shape)
