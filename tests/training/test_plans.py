"""The stages of each preset, and the optimizer settings of each parameter of the default model."""

from fnmatch import fnmatchcase

import pytest
import torch

from scoehr import Config
from scoehr.config.features import FeatureSpec
from scoehr.config.model import PRESETS
from scoehr.models.registry import build_model
from scoehr.training.batch_source import InMemoryBatchSource
from scoehr.training.plans import build_training_stages
from tiny import TINY

WHITENED_MATRICES = [
    "autoencoder.decoder.initial_state_network.*.weight",
    "autoencoder.decoder.high_cardinality_head.down_projection",
    "diffusion.unet.*put_projection.weight",
    "diffusion.unet.*_projections.*.weight",
    "diffusion.unet.*_layer.weight",
]
EMBEDDING_TABLES = [
    "autoencoder.decoder.*token_embedding",
    "autoencoder.decoder.*output_weight",
    "autoencoder.decoder.*up_projection",
]
EXPECTED_SETTINGS = {
    **dict.fromkeys(WHITENED_MATRICES, ("both sides", 0)),
    **dict.fromkeys(EMBEDDING_TABLES, ("columns", 0)),
    "autoencoder.decoder.pairwise_weights": ("none", 3e-3),
    "diffusion.unet.*": ("none", 1e-8),
    "diffusion.observed_feature_embedding.*": ("none", 1e-8),
    "*": ("none", 1e-4),
}
"""The whitening mode and Adam's epsilon by parameter name. The first matching pattern applies."""


def build_stages(feature_spec, preset):
    model = build_model(feature_spec, Config.from_source(TINY, preset=preset), 0)
    tokens = torch.zeros(8, len(feature_spec.token_frequencies), dtype=torch.int16)
    quantiles = torch.full((8, len(feature_spec.continuous_indicator_columns), 2), 0.4)
    source = InMemoryBatchSource({"tokens": tokens, "quantiles": quantiles})
    return model, list(build_training_stages(model, source, source))


def test_default_model_parameter_groups():
    token_frequencies = [[1 / 8] * 8, [1 / 120] * 120, [1 / 120] * 120, [0.5, 0.5]]
    feature_spec = FeatureSpec.from_token_frequencies(token_frequencies, [-1], {0: 8, 1: 120})
    model, stages = build_stages(feature_spec.model_copy(update={"has_visits": True}), "default")
    groups = {
        parameter: group
        for stage in stages
        for group in stage.objectives[0].optimizer.param_groups
        for parameter in group["params"]
    }
    matched_patterns = set()
    for name, parameter in model.named_parameters():
        pattern = next(pattern for pattern in EXPECTED_SETTINGS if fnmatchcase(name, pattern))
        matched_patterns.add(pattern)
        group = groups[parameter]
        assert (group["whitening"], group["eps"]) == EXPECTED_SETTINGS[pattern], name
        assert (group["weight_decay"] > 0) == (parameter.ndim == 2), name
    assert matched_patterns == EXPECTED_SETTINGS.keys()


@pytest.mark.parametrize("preset", PRESETS)
def test_only_autoencoder_stage_is_reusable(preset):
    _, stages = build_stages(FeatureSpec.from_token_frequencies([[0.5, 0.5]] * 2, []), preset)
    expected = [False] if preset == "paper-no-autoencoder" else [True, False]
    assert [stage.is_reusable for stage in stages] == expected
