"""The definition of a training stage: its objectives, data, length and learning-rate schedule."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from scoehr.models.batch import Batch
from scoehr.models.noise import NoiseSource
from scoehr.training.batch_source import BatchSource, InMemoryBatchSource

WARMUP_FRACTION = 0.04

LossFunction = Callable[[Batch, NoiseSource, float], Tensor]
"""Maps a batch, its noise and the completed fraction of the stage to the mean loss per row."""


def compute_learning_rate_factor(progress: float) -> float:
    """Return a linear warmup followed by a linear decay to 0, at the completed fraction `progress` of a stage."""
    return min(progress / WARMUP_FRACTION, (1 - progress) / (1 - WARMUP_FRACTION))


class LossModule(nn.Module):
    """Exposes a loss function as `forward`, which DistributedDataParallel requires.

    Args:
        loss_function: A model's `compute_*_loss` method.
        trainable_modules: Only the modules that the loss trains, because workers wait for a gradient of each parameter.
    """

    def __init__(self, loss_function: LossFunction, *trainable_modules: nn.Module) -> None:
        super().__init__()
        self.loss_function = loss_function
        self.trainable_modules = nn.ModuleList(trainable_modules)

    def forward(self, batch: Batch, noise: NoiseSource, progress: float) -> Tensor:
        return self.loss_function(batch, noise, progress)


@dataclass(frozen=True)
class TrainingObjective:
    """A loss with its optimizer. Most stages have one; a GAN has one each for its discriminator and generator."""

    loss_module: LossModule
    optimizer: torch.optim.Optimizer
    max_gradient_norm: float | None = None
    updates_per_step: int = 1
    """Optimizer updates per step, on the same rows with new noise."""


@dataclass(frozen=True)
class TrainingStage:
    """One run of the training loop."""

    name: str
    """The name in progress and error messages."""
    objectives: list[TrainingObjective]
    train_source: BatchSource
    validation_source: InMemoryBatchSource | None
    """The rows on which the first objective selects the best weights and stops training early."""
    max_steps: int
    batch_size: int
    time_limit_fraction: float
    """The fraction of the job's time limit that this stage may use."""
    learning_rate_schedule: Callable[[float], float] = compute_learning_rate_factor
    """Maps the completed fraction of the stage to a factor on the learning rate."""
    validation_pass_count: int = 1
    """The number of passes over the validation rows, each with different noise."""
    validation_tolerance: float = 0
    """Later weights are preferred while their validation loss is within this fraction of the best."""
    is_reusable: bool = False
    """Whether jobs that differ only in later stages can share this stage's checkpoint. Valid for the first stage only.

    The checkpoint then holds only this stage's weights, and `TrainingJob.step_fraction` does not shorten the stage.
    """
