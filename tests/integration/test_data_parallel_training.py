"""Two workers on Ray give what one process gives."""

from pathlib import Path
from unittest import mock

import pandas as pd
import pytest
import ray
import torch

from scoehr import Synthesizer, evaluate
from scoehr.common.errors import ScoehrError
from scoehr.config.compute import ComputeConfig
from scoehr.datasets.simulated import simulate_emergency_visits
from scoehr.execution.factory import create_executor
from scoehr.sampling.row_sampler import CHUNK_ROW_COUNT
from scoehr.training.batch_source import InMemoryBatchSource
from scoehr.training.job import TrainingJob


def test_two_workers_split_batches_and_match_one_worker(two_workers, real_table, tiny_config, monkeypatch, tmp_path):
    class RecordingJob(TrainingJob):
        def run_training(self, process_group, monitor):
            from scoehr.training.trainer import Trainer

            def record_step(trainer, step, original=Trainer._run_training_step):
                loss = original(trainer, step)
                stage = trainer.stage
                weights = torch.cat(
                    [weight.detach().flatten() for weight in stage.objectives[0].loss_module.parameters()]
                )
                recorded[stage.name, step] = weights
                return loss

            def record_batch(source, *arguments, original=InMemoryBatchSource.get_batch):
                batch = original(source, *arguments)
                if arguments[-1] != slice(None):  # a step's rows, not the sample that every worker takes whole
                    recorded.setdefault("rows", batch["quantiles"])
                return batch

            recorded = {}
            with (
                mock.patch.object(Trainer, "_run_training_step", record_step),
                mock.patch.object(InMemoryBatchSource, "get_batch", record_batch),
                mock.patch("scoehr.training.trainer.MAX_VALIDATIONS_WITHOUT_IMPROVEMENT", 99),
            ):
                weights = super().run_training(process_group, monitor)
            torch.save(recorded, tmp_path / f"{process_group.rank} of {process_group.world_size}")
            return weights

    monkeypatch.setattr("scoehr.execution.model_fitter.TrainingJob", RecordingJob)
    for compute in ({}, two_workers):
        Synthesizer(tiny_config, compute=compute, quiet=True).fit(real_table)
    single, first, second = (torch.load(tmp_path / name) for name in ("0 of 1", "0 of 2", "1 of 2"))
    for stage in ("autoencoder", "score network"):
        assert torch.equal(first[stage, 19], second[stage, 19])
        # Not the largest difference: where a gradient is next to nothing, Adam makes a whole step of its rounding.
        assert (first[stage, 19] - single[stage, 19]).norm() < 0.01 * (single[stage, 19] - single[stage, 0]).norm()
    assert torch.equal(torch.cat([first["rows"], second["rows"]]), single["rows"])
    assert not {str(row) for row in first["rows"].tolist()} & {str(row) for row in second["rows"].tolist()}


def test_ray_directory_is_private(two_workers):
    directory = Path(ray.get_runtime_context().get_temp_dir()).parent
    assert directory.name.startswith("scoehr-")
    assert directory.stat().st_mode & 0o777 == 0o700


def test_sample_is_identical_on_two_workers(two_workers, model_directory):
    one, two = (
        Synthesizer.load(model_directory, compute=compute, quiet=True).sample(2 * CHUNK_ROW_COUNT + 5, seed=3)
        for compute in ({"device": "cpu"}, two_workers)
    )
    pd.testing.assert_frame_equal(one, two, check_exact=True)


def test_cohorts_and_imputations_are_identical_on_two_workers(two_workers, model_directory, real_table):
    one, two = (
        Synthesizer.load(model_directory, compute=compute, quiet=True) for compute in ({"device": "cpu"}, two_workers)
    )
    for generate in (
        lambda synthesizer: synthesizer.sample(CHUNK_ROW_COUNT + 5, seed=3, where="age>=65", balance="sex"),
        lambda synthesizer: synthesizer.impute(real_table[:100], seed=3, draws=2),
    ):
        pd.testing.assert_frame_equal(generate(one), generate(two), check_exact=True)


def test_evaluation_is_identical_on_ray(two_workers, real_table):
    columns = ["age", "sex", "heart_rate", "admitted"]
    synthetic = simulate_emergency_visits(20_000, seed=1)[columns]
    real = real_table[columns]
    one, two = (
        evaluate(synthetic, train=real[:400], holdout=real[400:], target="admitted", mapper=mapper).metrics
        for mapper in (map, create_executor(ComputeConfig(**two_workers)).map_tasks)
    )
    assert one == two


def test_divergence_on_two_workers_gives_one_error(two_workers, real_table, tiny_config):
    with pytest.raises(ScoehrError, match="diverged"):
        Synthesizer(tiny_config, autoencoder={"learning_rate": 1e4}, compute=two_workers, quiet=True).fit(real_table)


def test_too_many_workers_are_rejected(two_workers, scoehr, model_directory, tmp_path):
    outcome = scoehr(
        "sample", model_directory, "--rows", 5, "--out", tmp_path / "x.csv", "--workers", 9999, "--device", "cpu"
    )
    assert outcome.code == 1
    assert outcome.err.splitlines()[-1].startswith("Error: 9999 workers need 9999 CPUs, but this machine has")
    assert not list(tmp_path.iterdir())
