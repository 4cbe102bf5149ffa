"""Construction of the model that a config's preset selects."""

import warnings

import torch

from scoehr.config.features import FeatureSpec
from scoehr.config.model import Architecture, ModelConfig
from scoehr.models.base import GenerativeModel
from scoehr.models.baselines.gans import MedBGan, MedGan, MedWGan
from scoehr.models.baselines.score_sde import PaperDataSpaceDiffusion, PaperLatentDiffusion
from scoehr.models.latent_diffusion.model import LatentDiffusion

MODEL_CLASSES: dict[Architecture, type[GenerativeModel]] = {
    "latent-diffusion": LatentDiffusion,
    "paper-latent-diffusion": PaperLatentDiffusion,
    "paper-data-space-diffusion": PaperDataSpaceDiffusion,
    "medgan": MedGan,
    "medwgan": MedWGan,
    "medbgan": MedBGan,
}


def build_model(feature_spec: FeatureSpec, config: ModelConfig, seed: int) -> GenerativeModel:
    """Return an untrained model in evaluation mode, without changing torch's global random state.

    Args:
        feature_spec: The model's inputs.
        config: The preset and its dimensions.
        seed: Determines the initial weights, identically in every process.
    """
    model_class = MODEL_CLASSES[config.preset_spec.architecture]
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        # A table of constant columns has empty weight matrices.
        warnings.filterwarnings("ignore", "Initializing zero-element")
        torch.default_generator.manual_seed(seed)
        return model_class(feature_spec, config).eval()
