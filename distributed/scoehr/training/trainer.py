"""The training loop. Without a time limit, a step depends only on the seed and its index, so resuming is exact."""

import math
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass

import torch
from torch import Tensor

from scoehr.common.errors import UnrecoverableTrainingError
from scoehr.models.noise import NoiseSource
from scoehr.training.process_group import ProcessGroup
from scoehr.training.stage import TrainingStage

VALIDATIONS_PER_STAGE = 12
MAX_VALIDATIONS_WITHOUT_IMPROVEMENT = 3
EMA_UPDATE_INTERVAL_STEPS = 4
EMA_WINDOW_FRACTION = 0.04
"""The averaging window as a fraction of the stage. It is shorter during the first third of the stage."""
REPORT_INTERVAL_STEPS = 20
"""The maximum number of steps between two progress reports."""


@dataclass
class TrainerState:
    """A stage's progress counters. All are floats, because checkpoints store them as float64 tensors."""

    total_steps: float
    completed_steps: float = 0
    elapsed_seconds: float = 0
    validation_count: float = 0
    initial_loss: float = math.inf
    best_validation_loss: float = math.inf
    validations_without_improvement: float = 0


class Trainer:
    """Trains one stage. With validation rows, it ends on the latest weight average (EMA) whose validation loss is
    within `stage.validation_tolerance` of the best.

    Args:
        stage: The stage to train.
        seed_key: The seed of the batch order and of all noise.
        process_group: The data-parallel workers.
        time_limit_seconds: A limit on the total time of the training steps, or None.
    """

    def __init__(
        self,
        stage: TrainingStage,
        seed_key: tuple[int, ...],
        process_group: ProcessGroup,
        time_limit_seconds: float | None,
    ) -> None:
        self.stage = stage
        self.seed_key = seed_key
        self.process_group = process_group
        self.time_limit_seconds = time_limit_seconds
        self.trainer_state = TrainerState(stage.max_steps)
        self.train_loss = math.nan
        self.validation_loss: float | None = None
        self.loss_modules = [
            process_group.wrap_data_parallel(objective.loss_module.train()) for objective in stage.objectives
        ]
        self.current_weights: list[Tensor] = []
        if stage.validation_source:
            self.current_weights = [weight.data for weight in stage.objectives[0].loss_module.parameters()]
        self.ema_weights = [weight.clone() for weight in self.current_weights]
        self.best_weights = [weight.clone() for weight in self.current_weights]

    def __iter__(self) -> Iterator[TrainerState]:
        """Train, and yield the state every few steps at a point from which `get_state_dict` can resume."""
        state = self.trainer_state
        while state.completed_steps < state.total_steps:
            start_time = time.monotonic()
            start_step = int(state.completed_steps)
            next_validation_step = math.ceil((state.validation_count + 1) * state.total_steps / VALIDATIONS_PER_STAGE)
            end_step = max(start_step + 1, min(start_step + REPORT_INTERVAL_STEPS, next_validation_step))
            losses = []
            for step in range(start_step, end_step):
                losses.append(self._run_training_step(step))
                state.completed_steps = step + 1
                self._apply_time_limit(start_time)
                self._update_ema_weights(step)
                if state.completed_steps >= state.total_steps:
                    break
            if start_step == 0:
                [state.initial_loss] = self.process_group.all_reduce_mean(float(losses[0]))
            loss, interval_seconds = self.process_group.all_reduce_mean(
                float(torch.stack(losses).mean()), time.monotonic() - start_time
            )
            self._check_loss_divergence(loss)
            self.train_loss = loss
            state.elapsed_seconds += interval_seconds
            if state.completed_steps >= min(next_validation_step, state.total_steps):
                state.validation_count = state.completed_steps * VALIDATIONS_PER_STAGE // state.total_steps
                self._run_validation()
            yield state
        _copy_tensors(self.current_weights, self.best_weights)
        for objective in self.stage.objectives:
            objective.loss_module.eval()

    def _run_training_step(self, step: int) -> Tensor:
        """Update every objective on the batch of `step`, and return the loss of the first update."""
        stage = self.stage
        process_group = self.process_group
        local_slice = process_group.get_local_batch_slice(stage.batch_size)
        progress = (step + 0.5) / self.trainer_state.total_steps
        batch = stage.train_source.get_batch(self.seed_key, step, stage.batch_size, local_slice)
        updates = [
            (objective, loss_module)
            for objective, loss_module in zip(stage.objectives, self.loss_modules, strict=True)
            for _ in range(objective.updates_per_step)
        ]
        losses = []
        for update_index, (objective, loss_module) in enumerate(updates):
            noise = NoiseSource(
                (*self.seed_key, step, update_index), stage.batch_size, local_slice, process_group.device
            )
            for group in objective.optimizer.param_groups:
                group["lr"] = group.setdefault("initial_lr", group["lr"]) * stage.learning_rate_schedule(progress)
            objective.optimizer.zero_grad()
            with process_group.use_mixed_precision():
                loss = loss_module(batch, noise, progress)
            # Local batch sizes may differ by one row, so each worker's mean loss is weighted by its size.
            worker_weight = noise.row_count * process_group.world_size / stage.batch_size
            (loss * worker_weight).backward()
            if objective.max_gradient_norm:
                parameters = [weight for group in objective.optimizer.param_groups for weight in group["params"]]
                torch.nn.utils.clip_grad_norm_(parameters, objective.max_gradient_norm)
            objective.optimizer.step()
            losses.append(loss.detach())
        return losses[0]

    def _apply_time_limit(self, start_time: float) -> None:
        """Set the stage's step count to the number of steps that reach the time limit at the mean speed so far.

        The count equals the current step only once the limit has passed, so a slow first step cannot end the stage
        early. All workers use their mean elapsed time, and therefore stop at the same step.

        Args:
            start_time: The clock value from which time has not yet been added to `TrainerState.elapsed_seconds`.
        """
        if self.time_limit_seconds is None:
            return
        self.process_group.synchronize_device()
        state = self.trainer_state
        [interval_seconds] = self.process_group.all_reduce_mean(time.monotonic() - start_time)
        elapsed_seconds = state.elapsed_seconds + interval_seconds
        if elapsed_seconds > 0:  # A coarse clock may not have advanced.
            projected_steps = state.completed_steps * self.time_limit_seconds / elapsed_seconds
            step_count = math.ceil(min(self.stage.max_steps, projected_steps))
            state.total_steps = max(state.completed_steps, step_count)

    def _update_ema_weights(self, step: int) -> None:
        total_steps = self.trainer_state.total_steps
        if (step + 1) % EMA_UPDATE_INTERVAL_STEPS == 0 or step + 1 == total_steps:
            window_steps = EMA_WINDOW_FRACTION * min(total_steps, 3 * step + 1)
            update_rate = min(1, EMA_UPDATE_INTERVAL_STEPS / window_steps)
            for average, weight in zip(self.ema_weights, self.current_weights, strict=True):
                average.lerp_(weight, update_rate)

    def _check_loss_divergence(self, loss: float) -> None:
        """Raise if `loss` is not finite, or far above the initial loss: a diverged model can have a finite loss.

        The second test is skipped without validation rows, because a GAN's loss need not decrease.
        """
        state = self.trainer_state
        max_loss = 2 * abs(state.initial_loss) + 2 if self.stage.validation_source else math.inf
        if abs(loss) < max_loss:
            return
        reason = f"exceeds the limit {max_loss:.4g}" if math.isfinite(loss) else "is not finite"
        learning_rate = self.stage.objectives[0].optimizer.defaults["lr"]
        raise UnrecoverableTrainingError(
            f"The loss of the {self.stage.name} diverged by step {state.completed_steps:.0f}: "
            f"loss={loss:.4g} {reason}. Reduce its learning_rate (currently {learning_rate:g})."
        )

    @torch.no_grad()
    def _run_validation(self) -> None:
        """Evaluate the EMA weights, record them if they are within tolerance of the best, and apply early stopping."""
        validation_source = self.stage.validation_source
        loss_module = self.stage.objectives[0].loss_module
        state = self.trainer_state
        if not validation_source:
            return
        training_weights = [weight.clone() for weight in self.current_weights]
        _copy_tensors(self.current_weights, self.ema_weights)
        loss_module.eval()
        losses = []
        for pass_index in range(self.stage.validation_pass_count):
            noise = NoiseSource((*self.seed_key, pass_index), len(validation_source), device=self.process_group.device)
            losses.append(float(loss_module(validation_source.tensors, noise, 1.0)))
        [loss] = self.process_group.all_reduce_mean(sum(losses) / len(losses))
        loss_module.train()
        _copy_tensors(self.current_weights, training_weights)
        if not math.isfinite(loss):
            self._check_loss_divergence(loss)
        self.validation_loss = loss
        state.validations_without_improvement += 1
        if loss < state.best_validation_loss * (1 + self.stage.validation_tolerance):
            state.best_validation_loss = min(loss, state.best_validation_loss)
            state.validations_without_improvement = 0
            _copy_tensors(self.best_weights, self.ema_weights)
        elif state.validations_without_improvement >= MAX_VALIDATIONS_WITHOUT_IMPROVEMENT:
            state.total_steps = state.completed_steps

    def get_state_dict(self) -> dict[str, Tensor]:
        """Return the counters, optimizer states and weight averages. The model's own weights are not included."""
        tensors = {name: torch.tensor(value, dtype=torch.float64) for name, value in asdict(self.trainer_state).items()}
        for objective_index, objective in enumerate(self.stage.objectives):
            for parameter_index, parameter_state in objective.optimizer.state_dict()["state"].items():
                prefix = f"optimizer.{objective_index}.{parameter_index}"
                tensors |= {f"{prefix}.{name}": value for name, value in parameter_state.items()}
        for prefix, weights in (("ema", self.ema_weights), ("best", self.best_weights)):
            tensors |= {f"{prefix}.{index}": weight for index, weight in enumerate(weights)}
        return tensors

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        """Restore the state from `tensors`, a result of `get_state_dict`."""
        self.trainer_state = TrainerState(**{name: float(tensors[name]) for name in asdict(self.trainer_state)})
        for objective_index, objective in enumerate(self.stage.objectives):
            optimizer_state = objective.optimizer.state_dict()
            for key, value in tensors.items():
                if key.startswith(f"optimizer.{objective_index}."):
                    parameter_index, name = key.split(".")[2:]
                    optimizer_state["state"].setdefault(int(parameter_index), {})[name] = value
            objective.optimizer.load_state_dict(optimizer_state)
        for prefix, weights in (("ema", self.ema_weights), ("best", self.best_weights)):
            _copy_tensors(weights, [tensors[f"{prefix}.{index}"] for index in range(len(weights))])


def _copy_tensors(targets: list[Tensor], values: list[Tensor]) -> None:
    for target, value in zip(targets, values, strict=True):
        target.copy_(value)
