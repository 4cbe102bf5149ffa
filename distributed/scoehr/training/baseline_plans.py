"""The training stages and optimizers of the paper's method and its baselines.

As published, each stage trains for a fixed number of steps, without validation, and keeps its final weights.
"""

from collections.abc import Iterator

import torch
from torch import nn

from scoehr.config.model import StageConfig
from scoehr.models.baselines.autoencoder import ShallowAutoencoder
from scoehr.models.baselines.gans import MedGan
from scoehr.models.baselines.score_sde import PaperDataSpaceDiffusion, PaperLatentDiffusion
from scoehr.training.batch_source import BatchSource
from scoehr.training.stage import LossModule, TrainingObjective, TrainingStage

AUTOENCODER_TIME_FRACTION = 0.25
"""The autoencoder's fraction of a time limit."""
PAPER_EPOCH_COUNT = 200


def get_constant_learning_rate_factor(progress: float) -> float:
    """Return 1 for any `progress`."""
    return 1.0


def compute_paper_learning_rate_factor(progress: float) -> float:
    """Return the factor of the paper's equation 18 at `progress`. A stage of any length is scaled to 200 epochs."""
    epoch = int(PAPER_EPOCH_COUNT * progress)
    return 1 - max(0, epoch - 20) / 190


def build_paper_stages(model: PaperLatentDiffusion, train_source: BatchSource) -> Iterator[TrainingStage]:
    """Yield the autoencoder stage and the score network stage of `model` on `train_source`."""
    train_source = train_source.add_derived_features(model.vectorizer.compute_continuous_features)
    yield _build_autoencoder_stage(model.autoencoder, train_source, model.config.autoencoder)
    train_source = train_source.add_derived_features(model.compute_latent_features)
    yield _build_score_network_stage(model, train_source, 1 - AUTOENCODER_TIME_FRACTION)


def build_data_space_stages(model: PaperDataSpaceDiffusion, train_source: BatchSource) -> Iterator[TrainingStage]:
    """Yield the only stage of `model`, which trains its score network on `train_source`."""
    train_source = train_source.add_derived_features(model.vectorizer.compute_continuous_features)
    yield _build_score_network_stage(model, train_source, 1)


def build_gan_stages(model: MedGan, train_source: BatchSource) -> Iterator[TrainingStage]:
    """Yield the autoencoder stage and the adversarial stage of `model` on `train_source`.

    The decoder continues to train with the generator. The encoder does not.
    """
    train_source = train_source.add_derived_features(model.vectorizer.compute_continuous_features)
    yield _build_autoencoder_stage(model.autoencoder, train_source, model.config.autoencoder)
    config = model.config.gan
    discriminator_loss = LossModule(model.compute_discriminator_batch_loss, model.discriminator)
    generator_loss = LossModule(model.compute_generator_batch_loss, model.generator, model.autoencoder.decoder)
    yield TrainingStage(
        name="GAN",
        objectives=[
            TrainingObjective(
                discriminator_loss,
                _create_adam_optimizer(discriminator_loss, config),
                updates_per_step=config.discriminator_steps,
            ),
            TrainingObjective(generator_loss, _create_adam_optimizer(generator_loss, config)),
        ],
        train_source=train_source,
        validation_source=None,
        max_steps=config.compute_max_steps(len(train_source)),
        batch_size=config.batch_size,
        time_limit_fraction=1 - AUTOENCODER_TIME_FRACTION,
        learning_rate_schedule=get_constant_learning_rate_factor,
    )


def _build_autoencoder_stage(
    autoencoder: ShallowAutoencoder, train_source: BatchSource, config: StageConfig
) -> TrainingStage:
    loss_module = LossModule(autoencoder.compute_reconstruction_loss, autoencoder)
    return TrainingStage(
        name="autoencoder",
        objectives=[TrainingObjective(loss_module, _create_adam_optimizer(loss_module, config))],
        train_source=train_source,
        validation_source=None,
        max_steps=config.compute_max_steps(len(train_source)),
        batch_size=config.batch_size,
        time_limit_fraction=AUTOENCODER_TIME_FRACTION,
        learning_rate_schedule=get_constant_learning_rate_factor,
        is_reusable=True,
    )


def _build_score_network_stage(
    model: PaperDataSpaceDiffusion, train_source: BatchSource, time_limit_fraction: float
) -> TrainingStage:
    config = model.config.score
    loss_module = LossModule(model.diffusion.compute_score_matching_loss, model.diffusion)
    return TrainingStage(
        name="score network",
        objectives=[TrainingObjective(loss_module, _create_adam_optimizer(loss_module, config), max_gradient_norm=1)],
        train_source=train_source,
        validation_source=None,
        max_steps=config.compute_max_steps(len(train_source)),
        batch_size=config.batch_size,
        time_limit_fraction=time_limit_fraction,
        learning_rate_schedule=compute_paper_learning_rate_factor,
    )


def _create_adam_optimizer(module: nn.Module, config: StageConfig) -> torch.optim.Optimizer:
    return torch.optim.Adam(module.parameters(), config.learning_rate, weight_decay=config.weight_decay, fused=True)
