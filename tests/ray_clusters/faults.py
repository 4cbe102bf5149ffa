"""`python faults.py DIRECTORY ARGUMENTS...` runs `scoehr ARGUMENTS...` with processes that kill themselves.

Each kill happens once, and leaves a file of its name in DIRECTORY.
"""

import os
import signal
import sys
import time
from dataclasses import replace
from pathlib import Path

from scoehr import cli
from scoehr.common.checkpoint_store import CheckpointStore
from scoehr.common.progress import ProgressReporter
from scoehr.execution import model_fitter
from scoehr.sampling import shard_writer
from scoehr.training.job import TrainingJob

DIRECTORY = Path(sys.argv.pop(1))


def kill_process_once(name):
    if not (DIRECTORY / name).exists():
        (DIRECTORY / name).touch()
        os.kill(os.getpid(), signal.SIGKILL)


class FaultyTrainingJob(TrainingJob):
    def run_training(self, process_group, monitor):
        from scoehr.training.trainer import Trainer

        def run_step(trainer, step, original=Trainer._run_training_step):
            if process_group.rank:
                with (DIRECTORY / "steps").open("a") as step_log:
                    print(trainer.stage.name, step, file=step_log)
                if step == 9:
                    time.sleep(3)  # so that the controller has polled the latest checkpoint
                    kill_process_once(f"worker in the {trainer.stage.name}")
                if (trainer.stage.name, step) == ("score network", 30):
                    time.sleep(60)  # so that the driver dies with work left to do
            return original(trainer, step)

        Trainer._run_training_step = run_step
        return TrainingJob.run_training(replace(self, checkpoint_interval_seconds=0), process_group, monitor)


def save_checkpoint(self, checkpoint, original=CheckpointStore.save_checkpoint):
    original(self, checkpoint)
    if sys.argv[1] == "tune":
        kill_process_once("driver")


def run_shard_task(sampler, directory, shard_index):
    from scoehr.sampling import shard_writer

    def sample_chunk(chunk_index, original=sampler.sample_chunk):
        if chunk_index == 5:
            kill_process_once("worker in a shard")
        return original(chunk_index)

    sampler.sample_chunk = sample_chunk
    return shard_writer._run_shard_task(sampler, directory, shard_index)


def update_progress(self, task_name, completed, total):
    if (task_name, completed) == ("Sampling", 1) or (task_name == "Training the score network" and completed > 10):
        kill_process_once("driver")


model_fitter.TrainingJob = FaultyTrainingJob
shard_writer._run_shard_task = run_shard_task
CheckpointStore.save_checkpoint = save_checkpoint
ProgressReporter.update_progress = update_progress
cli.main()
