"""Each preset's declared capabilities against the behavior of its model."""

from contextlib import nullcontext

import pytest
import torch

from scoehr import Config, ScoehrError
from scoehr.config.features import FeatureSpec
from scoehr.config.model import PRESETS
from scoehr.models.batch import ObservedFeatures
from scoehr.models.noise import NoiseSource
from scoehr.models.registry import build_model
from tiny import TINY


@pytest.mark.parametrize("preset", PRESETS)
def test_declared_capabilities_match_model(preset):
    config = Config.from_source(TINY, preset=preset, score={"depth": 1})
    preset_spec = config.preset_spec
    feature_spec = FeatureSpec.from_token_frequencies([[0.5, 0.5]] * 2, [])
    model = build_model(feature_spec.model_copy(update={"has_visits": preset_spec.supports_histories}), config, 0)
    tokens = torch.zeros(4, 2, dtype=torch.int32)
    history = {"visit": torch.ones(4), "previous": tokens, "earlier": tokens, "measured": torch.zeros(4, 1)}
    for is_supported, arguments in (
        (preset_spec.supports_conditioning, {"observed_features": ObservedFeatures(tokens, torch.zeros(4, 0))}),
        (preset_spec.supports_histories, {"history": history}),
    ):
        with torch.no_grad(), nullcontext() if is_supported else pytest.raises(ScoehrError, match=preset):
            model.sample_rows(NoiseSource((0,), 4), **arguments)


def test_preset_defaults_remain_unset():
    config = Config.from_source(preset="paper", score={"width": 16})
    assert config.model_dump(exclude_unset=True) == {"preset": "paper", "score": {"width": 16}}
    assert config.model_dump()["score"]["time_embedding"] == 512
