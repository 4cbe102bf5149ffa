"""A complete training run with checkpoints. It runs in the user's process or in each Ray worker."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from scoehr.common.checkpoint_store import compute_fingerprint
from scoehr.config.features import FeatureSpec
from scoehr.config.model import ModelConfig
from scoehr.config.regressors import Regressor
from scoehr.models.base import GenerativeModel
from scoehr.models.determinism import use_deterministic_kernels
from scoehr.models.registry import build_model
from scoehr.training.batch_source import BatchSource, InMemoryBatchSource
from scoehr.training.calibration.pipeline import calibrate_model
from scoehr.training.monitor import TrainingMonitor, TrainingProgress
from scoehr.training.plans import build_training_stages
from scoehr.training.process_group import ProcessGroup
from scoehr.training.sharded_batch_source import ShardedBatchSource
from scoehr.training.stage import TrainingStage
from scoehr.training.trainer import Trainer

_MODEL_PREFIX = "network."
_TRAINER_PREFIX = "run."


@dataclass(frozen=True)
class TrainingJob:
    """The inputs of a training run."""

    feature_spec: FeatureSpec
    config: ModelConfig
    seed: int
    train_data: dict[str, np.ndarray] | ShardedBatchSource
    validation_data: dict[str, np.ndarray]
    time_limit_seconds: float | None = None
    checkpoint_interval_seconds: float = 20
    step_fraction: float = 1
    """A factor on the step limit of every stage that is not reusable, for short hyperparameter search trials."""
    regressors: Sequence[Regressor] = ()
    """The functions of columns whose associations calibration matches."""

    def run_training(self, process_group: ProcessGroup, monitor: TrainingMonitor) -> bytes:
        """Train and calibrate a model, and return its weights in safetensors format.

        Args:
            process_group: The data-parallel workers. Only rank 0 calibrates, so only its result is complete.
            monitor: Receives progress and checkpoints, and supplies the checkpoint to resume from.
        """
        with use_deterministic_kernels(process_group.device):
            return self._train_model(process_group, monitor)

    def _train_model(self, process_group: ProcessGroup, monitor: TrainingMonitor) -> bytes:
        model = build_model(self.feature_spec, self.config, self.seed).to(process_group.device)
        checkpoint = monitor.load_checkpoint()
        saved_tensors = safetensors.torch.load(checkpoint) if checkpoint else {}
        saved_weights = _select_by_key_prefix(_MODEL_PREFIX, saved_tensors)
        if saved_tensors and not saved_tensors["reusable"]:
            model.load_state_dict(saved_weights)
        train_source = self._create_train_source(process_group.device)
        validation_source = InMemoryBatchSource.from_arrays(self.validation_data, process_group.device)

        last_checkpoint_time = time.monotonic()
        for stage_index, stage in enumerate(build_training_stages(model, train_source, validation_source)):
            if stage.is_reusable and saved_tensors.get("reusable"):
                _load_stage_weights(stage, model, saved_weights)
            if stage_index < saved_tensors.get("stage", 0):
                continue
            trainer = self._create_trainer(stage, stage_index, process_group)
            if stage_index == saved_tensors.get("stage"):
                trainer.load_state_dict(_select_by_key_prefix(_TRAINER_PREFIX, saved_tensors))
            for state in trainer:
                # The workers' clocks differ, so they use the mean to agree on the steps that save a checkpoint.
                [unsaved_seconds] = process_group.all_reduce_mean(time.monotonic() - last_checkpoint_time)
                is_finished = state.completed_steps >= state.total_steps
                is_checkpoint_step = is_finished or unsaved_seconds >= self.checkpoint_interval_seconds
                if is_checkpoint_step:
                    if process_group.rank == 0:
                        monitor.save_checkpoint(_serialize_checkpoint(model, trainer, stage_index))
                    last_checkpoint_time = time.monotonic()
                progress = TrainingProgress(
                    stage.name,
                    int(state.completed_steps),
                    int(state.total_steps),
                    state.elapsed_seconds,
                    trainer.train_loss,
                    trainer.validation_loss,
                    is_checkpoint_step,
                )
                monitor.report_progress(progress)
        if process_group.rank == 0:
            calibrate_model(model.eval(), train_source, self.seed, self.regressors, validation_source.tensors)
        return serialize_weights(model)

    def _create_train_source(self, device: torch.device) -> BatchSource:
        if isinstance(self.train_data, ShardedBatchSource):
            return replace(self.train_data, device=device)
        return InMemoryBatchSource.from_arrays(self.train_data, device)

    def _create_trainer(self, stage: TrainingStage, stage_index: int, process_group: ProcessGroup) -> Trainer:
        if not stage.is_reusable:
            stage = replace(stage, max_steps=math.ceil(stage.max_steps * self.step_fraction))
        time_limit_seconds = self.time_limit_seconds and self.time_limit_seconds * stage.time_limit_fraction
        return Trainer(stage, (self.seed, stage_index), process_group, time_limit_seconds)


def is_reusable_checkpoint(checkpoint: bytes) -> bool:
    """Return whether `checkpoint` holds only the autoencoder, from which any score network can be trained."""
    return bool(safetensors.torch.load(checkpoint)["reusable"])


def _serialize_checkpoint(model: GenerativeModel, trainer: Trainer, stage_index: int) -> bytes:
    stage = trainer.stage
    weights = _get_stage_weights(stage, model) if stage.is_reusable else model.state_dict()
    tensors = {"stage": torch.tensor(stage_index), "reusable": torch.tensor(stage.is_reusable)}
    tensors |= _add_key_prefix(_TRAINER_PREFIX, trainer.get_state_dict())
    tensors |= _add_key_prefix(_MODEL_PREFIX, weights)
    return safetensors.torch.save(tensors)


def _get_stage_weights(stage: TrainingStage, model: GenerativeModel) -> dict[str, Tensor]:
    """Return the non-empty entries of the model's state dict that belong to the modules that `stage` trains."""
    stage_pointers = {
        weight.data_ptr() for objective in stage.objectives for weight in objective.loss_module.state_dict().values()
    }
    return {
        name: weight
        for name, weight in model.state_dict().items()
        if weight.numel() and weight.data_ptr() in stage_pointers
    }


def _load_stage_weights(stage: TrainingStage, model: GenerativeModel, weights: dict[str, Tensor]) -> None:
    """Load a checkpoint that holds exactly the weights of `stage`. The model's other weights keep their values."""
    stage_names = _get_stage_weights(stage, model).keys()
    other_weights = {name: weight for name, weight in model.state_dict().items() if name not in stage_names}
    model.load_state_dict(other_weights | weights)


def serialize_weights(model: GenerativeModel) -> bytes:
    """Return the state dict of `model` in safetensors format."""
    return safetensors.torch.save(_add_key_prefix("", model.state_dict()))


def _add_key_prefix(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {prefix + name: tensor.cpu().contiguous() for name, tensor in tensors.items()}


def _select_by_key_prefix(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def compute_training_fingerprint(job: TrainingJob) -> bytes:
    """Return a hash of the config and data of `job`. `compute` settings are excluded."""

    def iterate_inputs() -> Iterator[str | bytes]:
        yield job.config.model_dump_json(exclude={"compute"})
        yield job.feature_spec.model_dump_json()
        for dataset in (job.train_data, job.validation_data):
            if isinstance(dataset, ShardedBatchSource):
                yield dataset.checksum
            else:
                yield from (array.tobytes() for array in dataset.values())

    return compute_fingerprint(iterate_inputs())
