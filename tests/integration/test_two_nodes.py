"""Real jobs and killed processes, on a two-node Ray on loopback."""

import json
import os
import signal
import subprocess
import sys
from unittest import mock

import pandas as pd
import pyarrow as pa
import pytest
import torch

from ray_clusters import DIRECTORY, ClusterClient, wait_until
from scoehr import Synthesizer
from scoehr.cluster.runtime import isolate_ray_environment
from scoehr.io.files import read_table
from tiny import TINY

pytestmark = pytest.mark.slow
CPU_WORKERS = ("--workers", 2, "--device", "cpu")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    ready_path = tmp_path_factory.mktemp("nodes") / "ready"
    with mock.patch.dict(os.environ, RAY_AUTH_MODE="token"), isolate_ray_environment():
        environment = dict(os.environ)
        nodes = subprocess.Popen([sys.executable, DIRECTORY / "two_nodes.py", ready_path], stdin=subprocess.PIPE)
    with nodes:
        wait_until(lambda: nodes.poll() is not None or (ready_path.exists() and ready_path.read_text()), 180)
        yield ClusterClient(*ready_path.read_text().split(), environment)


def run_until_killed(cluster, fault_directory, *arguments):
    cluster.run_python(DIRECTORY / "faults.py", fault_directory, *arguments, exit_code=-signal.SIGKILL)


def test_job_rejects_temporary_and_unshared_output(cluster, fit_arguments):
    output = cluster.submit_job("train.py", *fit_arguments, "--out", "model", exit_code=1)
    assert "--out model is in the Ray job's temporary working directory" in output
    # Like a directory on one machine's own disk, this path resolves differently in every process.
    script = (
        "import os; from scoehr.cluster.path_checks import require_persistent_path; "
        f"os.chdir({str(fit_arguments[0].parent)!r}); require_persistent_path('/proc/self/cwd/model')"
    )
    assert "The node at 127.0.0.1 cannot see /proc/self/cwd/model" in cluster.run_python("-c", script, exit_code=1)


def test_fixed_size_cluster_rejects_too_many_workers(cluster, fit_arguments, tmp_path):
    output = cluster.submit_job("train.py", *fit_arguments, "--workers", 3, "--out", tmp_path / "model", exit_code=1)
    assert "3 workers need 3 GPUs, but the cluster has 2" in output


def test_killed_training_resumes_to_identical_weights(cluster, fit_arguments, tmp_path):
    arguments = (*fit_arguments, *CPU_WORKERS, "--out")
    cluster.submit_job("train.py", *arguments, tmp_path / "uninterrupted")
    run_until_killed(cluster, tmp_path, "fit", *arguments, tmp_path / "resumed")
    assert (tmp_path / "worker in the autoencoder").exists()
    assert (tmp_path / "worker in the score network").exists()
    steps = (tmp_path / "steps").read_text().splitlines()
    run_counts = [steps.count(f"{stage} {step}") for stage in ("autoencoder", "score network") for step in (0, 9)]
    assert run_counts == [1, 2, 1, 2]
    assert not (tmp_path / "resumed").exists()
    assert "Resuming from" in cluster.submit_job("train.py", *arguments, tmp_path / "resumed", "--resume")
    resumed, expected = (Synthesizer.load(tmp_path / name).artifact for name in ("resumed", "uninterrupted"))
    assert resumed.serialized_weights == expected.serialized_weights


def test_killed_sampling_resumes_to_identical_rows(cluster, real_table, tmp_path):
    table = real_table[["patient_id", "age", "sex", "heart_rate", "admitted"]]
    row_count = 600_000
    synthesizer = Synthesizer(TINY, compute={"device": "cpu"}, quiet=True).fit(table[:400])
    synthesizer.save(tmp_path / "model")
    arguments = (tmp_path / "model", "--rows", row_count, "--seed", 0, "--out", tmp_path / "shards", *CPU_WORKERS)
    run_until_killed(cluster, tmp_path, "sample", *arguments)
    assert (tmp_path / "worker in a shard").exists()
    assert "Resuming from" in cluster.submit_job("sample.py", *arguments, "--resume")
    assert read_table(tmp_path / "shards").equals(pa.concat_tables(synthesizer.sample_chunks(row_count, seed=0)))
    assert not list((tmp_path / "shards").glob(".*"))

    table[:400].to_parquet(tmp_path / "train.parquet")
    table[400:].to_parquet(tmp_path / "holdout.parquet")
    real_arguments = ("--train", tmp_path / "train.parquet", "--holdout", tmp_path / "holdout.parquet")
    cluster.submit_job(
        "evaluate.py", tmp_path / "shards", *real_arguments, "--workers", 2, "--out", tmp_path / "report"
    )
    assert json.loads((tmp_path / "report" / "metrics.json").read_text())["rows"]["synthetic"] == row_count


def test_killed_search_resumes_in_a_job(cluster, fit_arguments, tmp_path):
    (tmp_path / "space.yaml").write_text("score.blocks: [1, 2, 3]")
    search = ("--space", tmp_path / "space.yaml", "--trials", 3, "--finalists", 1, "--repeats", 2)
    arguments = (*fit_arguments, *CPU_WORKERS, *search, "--out", tmp_path / "search")
    run_until_killed(cluster, tmp_path, "tune", *arguments)
    assert cluster.submit_job("tune.py", *arguments, "--resume").count("\nTrial ") == 2
    assert list(pd.read_csv(tmp_path / "search" / "trials.csv")["trial"]) == [0, 1, 2]


def test_prepare_compare_and_pipeline_jobs(cluster, fit_arguments, real_table, tmp_path):
    data_path, *config = fit_arguments
    codes = pd.DataFrame({"patient_id": real_table["patient_id"], "icd_code": "I1" + real_table["triage"].astype(str)})
    pd.concat([codes, codes[::3].assign(icd_code="E11.9")]).to_csv(tmp_path / "codes.csv", index=False)
    cohort_path = tmp_path / "cohort.parquet"
    cluster.submit_job("prepare.py", "codes", tmp_path / "codes.csv", "--patients", data_path, "--out", cohort_path)
    cluster.submit_job(
        "compare.py", cohort_path, *config, *CPU_WORKERS, "--set-rows", 100, "--out", tmp_path / "tables"
    )
    assert "| tiny |" in (tmp_path / "tables" / "table.md").read_text()
    cluster.submit_job("pipeline.py", cohort_path, *config, *CPU_WORKERS, "--out", tmp_path / "run")
    assert read_table(tmp_path / "run" / "release" / "synthetic.parquet").shape == read_table(cohort_path).shape


SEARCH_SCRIPT = """
from functools import partial
from pathlib import Path
import ray
from scoehr.cluster.tune import RaySearchExecutor
from scoehr.config.compute import ComputeConfig
from scoehr.config.root import Config
from scoehr.tuning.proposals import TrialProposer
from scoehr.tuning.search_space import SearchSpace
from scoehr.tuning.trial_log import TrialRecord, TrialScore
directory = Path({directory!r})
(directory / "space.yaml").write_text("score.blocks: [1, 2, 3]")
space = SearchSpace.from_source(directory / "space.yaml")
"""


def test_stopped_nested_trials_do_not_hang(cluster, fit_arguments, tmp_path):
    script = f"""{SEARCH_SCRIPT.format(directory=str(tmp_path))}
from scoehr.preprocessing.prepare import load_and_prepare_table
from scoehr.workflows.trial_runner import DataSplit, TrialRunner
config = Config.from_source({TINY})
table, schema = load_and_prepare_table({str(fit_arguments[0])!r}, None, config)
executor = RaySearchExecutor(ComputeConfig(device="cpu"), workers_per_trial=2)
runner = TrialRunner(config, schema, executor.monitor_factory, executor.trial_compute)
perfect = TrialScore(value=0, detection_auc=0, is_memorizing=False)
finished = [TrialRecord(number=0, hyperparameters={{"score.blocks": 1}}, screening_score=perfect, full_score=perfect)]
score_trial = partial(runner.score_trial, DataSplit(table[:400], table[400:]))
record = lambda trial: print("state:", trial.error_message or trial.state)
executor.run_trials(score_trial, TrialProposer(config, space, finished), 3, finished, record, directory / "tune")
"""
    output = cluster.run_python("-c", script)
    assert output.count("state: stopped") == 2, output


def test_trials_and_model_tasks_each_get_a_gpu(cluster, tmp_path):
    script = f"""{SEARCH_SCRIPT.format(directory=str(tmp_path))}
executor = RaySearchExecutor(ComputeConfig(), workers_per_trial=1)
count_gpus = lambda *_: TrialScore(value=len(ray.get_gpu_ids()), detection_auc=0, is_memorizing=False)
record = lambda trial: print("trial:", trial.full_score.value)
executor.run_trials(count_gpus, TrialProposer(Config(), space, []), 1, [], record, directory / "tune")
print("tasks:", *(score.value for score in executor.map_trials(count_gpus, range(2))))
"""
    output = cluster.run_python("-c", script)
    assert {"trial: 1.0", "tasks: 1.0 1.0"} <= set(output.splitlines()), output


@pytest.mark.skipif(torch.cuda.is_available(), reason="the nodes' logical GPUs would be usable")
def test_nested_trials_check_their_gpus(cluster, fit_arguments, tmp_path):
    arguments = (*fit_arguments, "--trials", 1, "--workers-per-trial", 2, "--out", tmp_path / "search")
    output = cluster.submit_job("tune.py", *arguments, exit_code=1)
    assert "Error: No trial gave a model that can be used: On the node at 127.0.0.1: The work needs a GPU" in output


def test_worker_cuda_error_reaches_the_user(cluster, fit_arguments, tmp_path):
    script = """
import sys
import torch
from scoehr import cli
from scoehr.execution import model_fitter
from scoehr.training.job import TrainingJob
class FailingJob(TrainingJob):
    def run_training(self, process_group, monitor):
        if process_group.rank == 1:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return TrainingJob.run_training(self, process_group, monitor)
model_fitter.TrainingJob = FailingJob
cli.main()
"""
    arguments = ("fit", *fit_arguments, *CPU_WORKERS, "--out", tmp_path / "model")
    output = cluster.run_python("-c", script, *arguments, exit_code=1)
    assert "Worker 1: OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB" in output
