"""A time limit stops each stage within one step. The clock is fake: only a training step advances it."""

import math
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch

from scoehr import Config
from scoehr.config.features import FeatureSpec
from scoehr.config.model import PRESETS
from scoehr.models.registry import build_model
from scoehr.training import trainer
from scoehr.training.job import TrainingJob
from scoehr.training.process_group import ProcessGroup
from tiny import TINY

CPU = torch.device("cpu")
LIMIT_SECONDS = 60
EXPECTED_STAGE_SECONDS = {
    "default": {"autoencoder": 30, "score network": 30},
    "paper-no-autoencoder": {"score network": 60},
    **{preset: {"autoencoder": 15, "score network": 45} for preset in ("paper", "paper-ed")},
    **{preset: {"autoencoder": 15, "GAN": 45} for preset in ("medgan", "medwgan", "medbgan")},
}


class FakeClock(threading.local):
    """Each thread is a worker with its own time."""

    def __init__(self):
        self.stage_seconds = Counter()
        self.step_counts = Counter()

    def monotonic(self):
        return self.stage_seconds.total()


class ThreadProcessGroup(ProcessGroup):
    """Workers in threads. `all_reduce_mean` times out unless every worker calls it equally often."""

    def __init__(self, rank, barrier, shared_values):
        super().__init__(CPU, rank, barrier.parties)
        self.barrier = barrier
        self.shared_values = shared_values

    def all_reduce_mean(self, *values):
        self.shared_values[self.rank] = values
        self.barrier.wait()
        means = np.mean(self.shared_values, 0).tolist()
        self.barrier.wait()
        return means


class SilentMonitor:
    def report_progress(self, progress):
        assert progress.completed_steps <= progress.total_steps

    def save_checkpoint(self, checkpoint):
        self.checkpoint = checkpoint

    def load_checkpoint(self):
        return getattr(self, "checkpoint", None)


@pytest.fixture
def install_clock(monkeypatch):
    """Return a function that installs a clock on which a step takes `get_step_seconds(rank, step)`."""

    def install_fake_clock(get_step_seconds):
        clock = FakeClock()
        run_step = trainer.Trainer._run_training_step

        def run_timed_step(stage_trainer, step):
            clock.stage_seconds[stage_trainer.stage.name] += get_step_seconds(stage_trainer.process_group.rank, step)
            clock.step_counts[stage_trainer.stage.name] += 1
            return run_step(stage_trainer, step)

        monkeypatch.setattr(trainer, "time", clock)
        monkeypatch.setattr(trainer.Trainer, "_run_training_step", run_timed_step)
        return clock

    return install_fake_clock


def build_job(preset, step_count=10**7):
    stage = {"steps": step_count, "batch_size": 12}
    config = Config.from_source(
        TINY, preset=preset, autoencoder=stage, gan=stage, score=stage | {"depth": 1, "blocks": 1}
    )
    arrays = {
        "tokens": np.random.default_rng(0).integers(2, size=(24, 2), dtype=np.int16),
        "quantiles": np.zeros((24, 0, 2), np.float32),
    }
    return TrainingJob(
        FeatureSpec.from_token_frequencies([[0.5, 0.5]] * 2, []), config, 0, arrays, arrays, LIMIT_SECONDS
    )


@pytest.mark.parametrize("step_seconds", [7, 100])
@pytest.mark.parametrize("preset", PRESETS)
def test_stage_stops_at_first_step_past_limit(install_clock, preset, step_seconds):
    clock = install_clock(lambda rank, step: step_seconds)
    build_job(preset).run_training(ProcessGroup(CPU), SilentMonitor())
    expected = {name: math.ceil(seconds / step_seconds) for name, seconds in EXPECTED_STAGE_SECONDS[preset].items()}
    assert clock.step_counts == expected


@pytest.mark.parametrize(
    ("get_step_seconds", "expected_step_count"),
    [
        pytest.param(lambda rank, step: 1 if step else 35, 26, id="slow first step"),
        pytest.param(lambda rank, step: 0.25 if step < 44 else 20, 47, id="slowdown between reports"),
        pytest.param(lambda rank, step: 0 if step < 2 else 20, 5, id="coarse clock"),
    ],
)
def test_limit_holds_when_the_speed_changes(install_clock, get_step_seconds, expected_step_count):
    clock = install_clock(get_step_seconds)
    build_job("paper-no-autoencoder").run_training(ProcessGroup(CPU), SilentMonitor())
    assert clock.step_counts == {"score network": expected_step_count}


@pytest.mark.parametrize("worker_count", [2, 3])
def test_workers_stop_together_despite_different_clocks(install_clock, worker_count):
    clock = install_clock(lambda rank, step: 4 + 2 * rank - (worker_count - 1))  # The mean is 4.
    barrier = threading.Barrier(worker_count, timeout=60)
    shared_values = [None] * worker_count

    def run_worker(rank):
        build_job("medgan").run_training(ThreadProcessGroup(rank, barrier, shared_values), SilentMonitor())
        return clock.step_counts

    with torch.random.fork_rng(devices=[]), ThreadPoolExecutor(worker_count) as pool:
        step_counts = list(pool.map(run_worker, range(worker_count)))
    assert step_counts == [{"autoencoder": 4, "GAN": 12}] * worker_count


def test_stage_of_one_step_keeps_that_step(install_clock):
    install_clock(lambda rank, step: 100)
    job = build_job("default")
    trained = safetensors.torch.load(job.run_training(ProcessGroup(CPU), SilentMonitor()))
    initial = build_model(job.feature_spec, job.config, job.seed).state_dict()
    assert not torch.equal(
        trained["diffusion.unet.output_projection.weight"], initial["diffusion.unet.output_projection.weight"]
    )


def test_resumed_run_counts_elapsed_time(install_clock):
    clock = install_clock(lambda rank, step: 20)
    monitor = SilentMonitor()
    for _ in range(2):
        build_job("medgan").run_training(ProcessGroup(CPU), monitor)
    assert clock.step_counts == {"autoencoder": 1, "GAN": 3}


def test_unreached_limit_changes_no_weight(install_clock):
    install_clock(lambda rank, step: 0.01)
    job = build_job("default", step_count=10)
    expected = replace(job, time_limit_seconds=None).run_training(ProcessGroup(CPU), SilentMonitor())
    assert job.run_training(ProcessGroup(CPU), SilentMonitor()) == expected
