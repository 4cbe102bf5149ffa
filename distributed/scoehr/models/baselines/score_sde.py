"""The paper's method, a diffusion in the autoencoder's latent space, and Appendix A's ablation in data space."""

from collections.abc import Callable
from operator import itemgetter

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from scoehr.config.features import FeatureSpec
from scoehr.config.model import ModelConfig, ScoreNetworkConfig
from scoehr.models.baselines.autoencoder import FlatVectorModel, ShallowAutoencoder
from scoehr.models.batch import Batch
from scoehr.models.diffusion.sde import VPSDE, perturb_data
from scoehr.models.diffusion.solvers import solve_reverse_process
from scoehr.models.layers.conv_unet import ConvUNet
from scoehr.models.noise import NoiseSource

MIN_DIFFUSION_TIME = 1e-3
PAPER_ODE_STEP_COUNT = 100
"""A tanh latent is far from normal, so its ODE needs more steps than the default model's."""
MAX_CPU_ACTIVATION_COUNT = 2**19
"""The maximum number of top-level U-Net activations while sampling on a CPU. More would not fit in its cache."""
GPU_MICRO_BATCH_SIZE = 2048


class DenoisingScoreMatching(nn.Module):
    """The paper's score network and its loss.

    Args:
        vector_size: The size of the diffused vectors. They are zero-padded to the U-Net's square input.
        config: The U-Net's dimensions.
        clean_data_function: Returns x(0) of a batch, shape (rows, `vector_size`).
    """

    def __init__(
        self, vector_size: int, config: ScoreNetworkConfig, clean_data_function: Callable[[Batch], Tensor]
    ) -> None:
        super().__init__()
        self.vector_size = vector_size
        self.clean_data_function = clean_data_function
        self.sde = VPSDE()
        self.unet = ConvUNet(vector_size, config.width, config.depth, config.blocks, config.time_embedding)

    def compute_score_matching_loss(self, batch: Batch, noise: NoiseSource, progress: float) -> Tensor:
        """Return the paper's equation 4 for `batch`, with t and ε sampled from `noise`. `progress` is unused.

        With the weight λ = σ², it is the squared error in ε, which is α² times the squared error in the velocity.
        """
        x0 = F.pad(self.clean_data_function(batch), (0, self.unet.side_length**2 - self.vector_size))
        t = MIN_DIFFUSION_TIME + (1 - MIN_DIFFUSION_TIME) * noise.sample_uniform(1)
        angle = self.sde.compute_angle(t)
        x, velocity = perturb_data(x0, noise.sample_normal(x0.shape[1]), angle)
        return 0.5 * ((angle.cos() * (self.unet(x, angle) - velocity)) ** 2).sum(1).mean()


class PaperDataSpaceDiffusion(FlatVectorModel):
    """The paper's ablation without an autoencoder: it diffuses the encoded rows."""

    def __init__(self, feature_spec: FeatureSpec, config: ModelConfig) -> None:
        super().__init__(feature_spec, config)
        self.diffusion = self._build_diffusion()

    def _build_diffusion(self) -> DenoisingScoreMatching:
        return DenoisingScoreMatching(self.vectorizer.vector_size, self.config.score, self.vectorizer)

    def generate_vectors(self, noise: NoiseSource) -> Tensor:
        unet = self.diffusion.unet
        padded_size = unet.side_length**2
        if noise.device.type == "cpu":
            micro_batch_size = max(1, MAX_CPU_ACTIVATION_COUNT // (padded_size * self.config.score.width))
        else:
            micro_batch_size = GPU_MICRO_BATCH_SIZE

        def predict_velocity(x: Tensor, angle: Tensor) -> Tensor:
            return torch.cat([unet(micro_batch, angle) for micro_batch in x.split(micro_batch_size)])

        padded_vectors = solve_reverse_process(
            predict_velocity,
            noise.sample_normal(padded_size),
            self.diffusion.sde,
            self.config.sampler,
            noise,
            default_ode_step_count=PAPER_ODE_STEP_COUNT,
        )
        return padded_vectors[:, : self.diffusion.vector_size]


class PaperLatentDiffusion(PaperDataSpaceDiffusion):
    """The paper's method: it diffuses the autoencoder's latents, which a batch has under the key "latent"."""

    def __init__(self, feature_spec: FeatureSpec, config: ModelConfig) -> None:
        super().__init__(feature_spec, config)
        self.autoencoder = ShallowAutoencoder(self.vectorizer, config.autoencoder.embedding_size)

    def _build_diffusion(self) -> DenoisingScoreMatching:
        return DenoisingScoreMatching(self.config.autoencoder.embedding_size, self.config.score, itemgetter("latent"))

    def compute_latent_features(self, batch: Batch) -> Batch:
        """Return the latents of `batch` under the key "latent", shape (rows, latent size)."""
        return {"latent": self.autoencoder.encoder(self.vectorizer(batch))}

    def generate_vectors(self, noise: NoiseSource) -> Tensor:
        return self.autoencoder.decoder(super().generate_vectors(noise)).sigmoid()
