"""The training stages and optimizers of the default model, and the dispatch to those of the other models."""

import math
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import nn

from scoehr.config.features import FeatureSpec
from scoehr.config.model import StageConfig
from scoehr.models.base import GenerativeModel
from scoehr.models.baselines.gans import MedGan
from scoehr.models.baselines.score_sde import PaperDataSpaceDiffusion, PaperLatentDiffusion
from scoehr.models.batch import Batch
from scoehr.models.latent_diffusion.model import LatentDiffusion
from scoehr.models.parameter_groups import DEFAULT_GROUP, ParameterGroups
from scoehr.training import baseline_plans
from scoehr.training.batch_source import BatchSource, InMemoryBatchSource
from scoehr.training.shampoo import Shampoo
from scoehr.training.stage import LossModule, TrainingObjective, TrainingStage

MAX_STATISTICS_ROW_COUNT = 16_384
STAGE_TIME_FRACTION = 0.5
MAX_RESIDUAL_STEP_MULTIPLIER = 6
CHILD_STEP_MULTIPLIER = 1.75
"""A child table's decoder trains longer, because its errors accumulate over a rollout. One with codes would overfit."""
VALIDATION_TOLERANCE = 0.01
"""Favors weights from the end of the schedule. Those from its middle underestimate the table's correlations."""
TARGET_VALIDATION_ROW_COUNT = 4096
MAX_VALIDATION_PASS_COUNT = 16
"""The score network's loss is noisy, so a validation set below `TARGET_VALIDATION_ROW_COUNT` gets several passes."""


def build_training_stages(
    model: GenerativeModel, train_source: BatchSource, validation_source: InMemoryBatchSource
) -> Iterator[TrainingStage]:
    """Return a lazy iterator of stages. Train each stage before requesting the next, which may read its weights.

    Args:
        model: The model to train in place.
        train_source: The training rows.
        validation_source: The rows for early stopping. Only the default model uses them.
    """
    match model:
        case LatentDiffusion():
            return _build_latent_diffusion_stages(model, train_source, validation_source)
        case PaperLatentDiffusion():
            return baseline_plans.build_paper_stages(model, train_source)
        case PaperDataSpaceDiffusion():
            return baseline_plans.build_data_space_stages(model, train_source)
        case MedGan():
            return baseline_plans.build_gan_stages(model, train_source)
    raise TypeError(f"There is no training plan for the model class {type(model).__name__}.")


def compute_autoencoder_step_count(config: StageConfig, row_count: int, multiplier: float = 1) -> int:
    """Return the autoencoder's step limit: that in `config`, or else a default for `row_count` training rows.

    The default grows with the square root of `row_count`: a larger table uses more steps, but fewer epochs. It is
    scaled by `multiplier`.
    """
    return config.compute_max_steps(row_count, 7 * multiplier * math.sqrt(row_count))


def create_shampoo_optimizer(
    module: nn.Module, config: StageConfig, parameter_groups: ParameterGroups
) -> torch.optim.Optimizer:
    """Return a Shampoo optimizer. Only matrices are decayed, because biases start at the log frequencies.

    Args:
        module: The module to train.
        config: The learning rate and the weight decay.
        parameter_groups: The whitening mode and epsilon of each parameter that does not use `DEFAULT_GROUP`.
    """
    parameters_by_settings = defaultdict(list)
    for parameter in module.parameters():
        whitening, epsilon = parameter_groups.get(parameter, DEFAULT_GROUP)
        is_matrix = parameter.ndim == 2 and parameter.numel() > 0
        settings = (config.weight_decay * is_matrix, epsilon, whitening if is_matrix else "none")
        parameters_by_settings[settings].append(parameter)
    groups = [
        {"params": parameters, "weight_decay": weight_decay, "eps": epsilon, "whitening": whitening}
        for (weight_decay, epsilon, whitening), parameters in parameters_by_settings.items()
    ]
    return Shampoo(groups, config.learning_rate, betas=(0.9, 0.99), fused=True)


def _build_latent_diffusion_stages(
    model: LatentDiffusion, train_source: BatchSource, validation_source: InMemoryBatchSource
) -> Iterator[TrainingStage]:
    row_count = len(train_source)
    autoencoder = model.autoencoder
    diffusion = model.diffusion
    context_spec = model.feature_spec.context
    effective_row_count = context_spec.effective_row_count if context_spec else row_count
    column_count = len(model.feature_spec.token_frequencies)
    autoencoder_config = model.config.autoencoder.resolve_regularization(effective_row_count, column_count)
    time_limit_fraction = 1 / 3 if diffusion.value_predictor else STAGE_TIME_FRACTION

    if predictor := diffusion.value_predictor:
        optimizer = create_shampoo_optimizer(predictor, autoencoder_config, {})
        yield TrainingStage(
            name="value predictor",
            objectives=[TrainingObjective(LossModule(predictor.compute_likelihood_loss, predictor), optimizer)],
            train_source=train_source,
            validation_source=validation_source,
            max_steps=compute_autoencoder_step_count(autoencoder_config, row_count),
            batch_size=autoencoder_config.batch_size,
            time_limit_fraction=time_limit_fraction,
        )
        # Data-parallel workers would wait for its gradients while the score network trains.
        predictor.requires_grad_(False)
        train_source = train_source.add_derived_features(predictor.compute_residual_features)
        validation_source = validation_source.add_derived_features(predictor.compute_residual_features)
    diffusion.gaussian_imputer.fit_correlation(_get_statistics_batch(train_source)["quantiles"])

    if autoencoder:
        step_multiplier = (
            CHILD_STEP_MULTIPLIER if context_spec and not model.feature_spec.high_cardinality_columns else 1
        )
        autoencoder.gaussian_imputer = diffusion.gaussian_imputer
        autoencoder.decoder.dropout_rate = autoencoder_config.dropout or 0
        optimizer = create_shampoo_optimizer(autoencoder, autoencoder_config, autoencoder.get_parameter_groups())
        yield TrainingStage(
            name="autoencoder",
            objectives=[TrainingObjective(LossModule(autoencoder.compute_elbo_loss, autoencoder), optimizer)],
            train_source=train_source,
            validation_source=validation_source,
            max_steps=compute_autoencoder_step_count(autoencoder_config, row_count, step_multiplier),
            batch_size=autoencoder_config.batch_size,
            time_limit_fraction=time_limit_fraction,
            validation_tolerance=VALIDATION_TOLERANCE,
            is_reusable=not predictor,
        )

    if diffusion.state_size:
        train_source = train_source.add_derived_features(model.compute_posterior_features)
        validation_source = validation_source.add_derived_features(model.compute_posterior_features)
        statistics_batch = _get_statistics_batch(train_source)
        diffusion.fit_latent_standardization(statistics_batch["mean"], statistics_batch["deviation"])
        optimizer = create_shampoo_optimizer(diffusion, model.config.score, diffusion.get_parameter_groups())
        pass_count = 1 + TARGET_VALIDATION_ROW_COUNT // len(validation_source)
        yield TrainingStage(
            name="score network",
            objectives=[TrainingObjective(LossModule(diffusion.compute_score_matching_loss, diffusion), optimizer)],
            train_source=train_source,
            validation_source=validation_source,
            max_steps=compute_score_network_step_count(model.config.score, model.feature_spec, row_count),
            batch_size=model.config.score.batch_size,
            time_limit_fraction=time_limit_fraction,
            validation_pass_count=min(MAX_VALIDATION_PASS_COUNT, pass_count),
        )


def compute_score_network_step_count(config: StageConfig, feature_spec: FeatureSpec, row_count: int) -> int:
    """Return `config`'s step limit. The default grows with √`row_count` and `feature_spec`'s continuous columns."""
    multiplier = 4 + 1.5 * min(len(feature_spec.continuous_indicator_columns), 24)
    if feature_spec.context:  # residuals are nearly normal
        multiplier = min(multiplier, MAX_RESIDUAL_STEP_MULTIPLIER)
    return config.compute_max_steps(row_count, multiplier * math.sqrt(row_count))


def _get_statistics_batch(train_source: BatchSource) -> Batch:
    """Return a random sample of rows that is the same on every worker."""
    return train_source.get_batch((0,), 0, min(len(train_source), MAX_STATISTICS_ROW_COUNT), slice(None))
