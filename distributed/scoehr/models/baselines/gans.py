"""The GAN baselines: medGAN (Choi et al. 2017), and medWGAN and medBGAN (Baowaly et al. 2019)."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional as F

from scoehr.common.errors import ScoehrError
from scoehr.config.features import FeatureSpec
from scoehr.config.model import ModelConfig
from scoehr.models.baselines.autoencoder import FlatVectorModel, ShallowAutoencoder
from scoehr.models.batch import Batch
from scoehr.models.noise import NoiseSource


class Generator(nn.Module):
    """Residual blocks of a linear layer, batch normalization and ReLU. The last block uses tanh."""

    def __init__(self, width: int, block_count: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(width, width, bias=False), nn.BatchNorm1d(width), activation())
            for activation in [*[nn.ReLU] * (block_count - 1), nn.Tanh]
        )

    def forward(self, latent: Tensor) -> Tensor:
        """Transform the noise `latent`, shape (rows, width), to an autoencoder latent of the same shape."""
        if self.training and len(latent) < 2:
            raise ScoehrError(
                f"Batch normalization needs at least 2 rows per worker, but got {len(latent)}. Increase gan.batch_size."
            )
        for block in self.blocks:
            latent = latent + block(latent)
        return latent


class Discriminator(nn.Module):
    """A discriminator with minibatch averaging, so real and generated rows must be passed in separate batches."""

    def __init__(self, vector_size: int, widths: list[int]) -> None:
        super().__init__()
        # One layer over the concatenated row and batch mean, split in two so that the mean is projected only once.
        self.row_projection = nn.Linear(vector_size, widths[0])
        self.batch_mean_projection = nn.Linear(vector_size, widths[0], bias=False)
        self.output_layers = nn.Sequential()
        for input_size, output_size in pairwise([*widths, 1]):
            self.output_layers.extend([nn.ReLU(), nn.Linear(input_size, output_size)])

    def forward(self, vectors: Tensor) -> Tensor:
        """Return the logits, shape (rows, 1), of `vectors`, shape (rows, vector size)."""
        return self.output_layers(self.row_projection(vectors) + self.batch_mean_projection(vectors.mean(0))).float()


class MedGan(FlatVectorModel):
    """A GAN whose generator produces latents for a pretrained decoder."""

    def __init__(self, feature_spec: FeatureSpec, config: ModelConfig) -> None:
        super().__init__(feature_spec, config)
        self.latent_size = config.autoencoder.embedding_size
        self.autoencoder = ShallowAutoencoder(self.vectorizer, self.latent_size)
        self.generator = Generator(self.latent_size, config.gan.blocks)
        self.discriminator = Discriminator(self.vectorizer.vector_size, config.gan.discriminator_widths)

    def generate_vectors(self, noise: NoiseSource) -> Tensor:
        return self.autoencoder.decoder(self.generator(noise.sample_normal(self.latent_size))).float().sigmoid()

    def compute_discriminator_batch_loss(self, batch: Batch, noise: NoiseSource, progress: float) -> Tensor:
        """Return the discriminator's loss on `batch` and on rows generated from `noise`. `progress` is unused."""
        with torch.no_grad():
            generated = self.generate_vectors(noise)
        return self.compute_discriminator_loss(self.vectorizer(batch), generated, noise)

    def compute_generator_batch_loss(self, batch: Batch, noise: NoiseSource, progress: float) -> Tensor:
        """Return the generator's loss on rows generated from `noise`. `batch` and `progress` are unused."""
        frozen_weights = {name: weight.detach() for name, weight in self.discriminator.named_parameters()}
        logits = functional_call(self.discriminator, frozen_weights, self.generate_vectors(noise))
        return self.compute_generator_loss(logits)

    def compute_discriminator_loss(self, real: Tensor, generated: Tensor, noise: NoiseSource) -> Tensor:
        """Return the binary cross-entropy of the discriminator.

        Args:
            real: Real vectors, shape (rows, vector size).
            generated: Generated vectors of the same shape.
            noise: Used by the gradient penalty of `MedWGan`.
        """
        return F.softplus(-self.discriminator(real)).mean() + F.softplus(self.discriminator(generated)).mean()

    def compute_generator_loss(self, logits: Tensor) -> Tensor:
        """Return the non-saturating loss, given the discriminator's `logits` for generated rows, shape (rows, 1)."""
        return F.softplus(-logits).mean()


class MedBGan(MedGan):
    """A boundary-seeking GAN: the generator targets the decision boundary, where the logit is 0."""

    def compute_generator_loss(self, logits: Tensor) -> Tensor:
        return 0.5 * (logits**2).mean()


class MedWGan(MedGan):
    """A Wasserstein GAN with a gradient penalty in data space."""

    def compute_discriminator_loss(self, real: Tensor, generated: Tensor, noise: NoiseSource) -> Tensor:
        critic = self.discriminator
        interpolated = real.lerp(generated, noise.sample_uniform(1)).requires_grad_()
        [gradients] = torch.autograd.grad(critic(interpolated).sum(), interpolated, create_graph=True)
        penalty = ((gradients.norm(dim=1) - 1) ** 2).mean()
        return critic(generated).mean() - critic(real).mean() + self.config.gan.gradient_penalty * penalty

    def compute_generator_loss(self, logits: Tensor) -> Tensor:
        return -logits.mean()
