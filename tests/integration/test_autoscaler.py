"""Jobs on a cluster that Ray's real autoscaler scales up from zero workers."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest
import torch

from ray_clusters import wait_until
from ray_clusters.autoscaling import MAX_WORKER_NODES, kill_process_tree, start_autoscaling_cluster
from scoehr import Synthesizer
from scoehr.io.files import read_table
from tiny import TINY

pytestmark = pytest.mark.slow
CPU_WORKERS = ("--workers", 2, "--device", "cpu")
WITHOUT_GPU = pytest.mark.skipif(torch.cuda.is_available(), reason="the nodes' logical GPUs would be usable")


@pytest.fixture(scope="module")
def running_cluster(tmp_path_factory):
    with start_autoscaling_cluster(tmp_path_factory.mktemp("autoscaler")) as cluster:
        yield cluster


@pytest.fixture
def cluster(running_cluster):
    """The cluster with no worker nodes. Each test thereby also checks that the previous job released its nodes."""
    running_cluster.wait_for_scale_down()
    running_cluster.set_limits()
    return running_cluster


def test_train_job_scales_up_and_reports_to_dashboard(cluster, fit_arguments, tmp_path):
    output = cluster.submit_job("train.py", *fit_arguments, *CPU_WORKERS, "--out", tmp_path / "model")
    assert "Waiting for the cluster to scale up to 2 CPUs" in output
    assert len(Synthesizer.load(tmp_path / "model", quiet=True).sample(5)) == 5
    assert [run["status"] for run in cluster.query_dashboard("/api/train/v2/runs/v1")["train_runs"]] == ["FINISHED"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "real.parquet", "tiny.yaml"]


def test_sample_job_scales_up(cluster, model_directory, tmp_path):
    arguments = (model_directory, "--rows", 20_000, "--seed", 1, "--out", tmp_path / "shards")
    assert "scale up" in cluster.submit_job("sample.py", *arguments, *CPU_WORKERS)
    assert len(read_table(tmp_path / "shards")) == 20_000


def test_evaluate_job_scales_up(cluster, real_table, tmp_path):
    for name, rows in {"train": slice(200), "holdout": slice(200, 400), "synthetic": slice(400, 600)}.items():
        real_table[["age", "sex", "heart_rate"]][rows].to_parquet(tmp_path / f"{name}.parquet")
    real_arguments = ("--train", tmp_path / "train.parquet", "--holdout", tmp_path / "holdout.parquet")
    output = cluster.submit_job(
        "evaluate.py", tmp_path / "synthetic.parquet", *real_arguments, "--out", tmp_path / "out"
    )
    assert "scale up" in output
    assert json.loads((tmp_path / "out" / "metrics.json").read_text())["rows"]["synthetic"] == 200


def test_tune_job_scales_up(cluster, fit_arguments, tmp_path):
    (tmp_path / "space.yaml").write_text("score.blocks: [1, 2]")
    search = ("--space", tmp_path / "space.yaml", "--trials", 2, "--repeats", 2, "--out", tmp_path / "search")
    assert "scale up" in cluster.submit_job("tune.py", *fit_arguments, *CPU_WORKERS, *search)
    assert list(pd.read_csv(tmp_path / "search" / "trials.csv")["trial"]) == [0, 1]


@WITHOUT_GPU
@pytest.mark.parametrize("script", ["train.py", "sample.py", "tune.py"])
def test_gpu_nodes_without_usable_gpu_are_an_error(cluster, fit_arguments, model_directory, tmp_path, script):
    arguments = (model_directory, "--rows", 10) if script == "sample.py" else fit_arguments
    output = cluster.submit_job(script, *arguments, "--workers", 2, "--out", tmp_path / "out", exit_code=1)
    assert "scale up to 2 GPUs" in output
    assert re.search("^Error: .*torch finds no usable GPU", output, re.MULTILINE), output
    assert not (tmp_path / "out").exists()


def test_request_beyond_max_workers_fails_with_cause(cluster, fit_arguments, tmp_path):
    worker_count = MAX_WORKER_NODES + 1
    arguments = (*fit_arguments, "--workers", worker_count, "--out", tmp_path / "model")
    output = cluster.submit_job("train.py", *arguments, exit_code=1)
    assert f"{worker_count} workers need {worker_count} GPUs, but the cluster has" in output
    assert f"cannot scale up to {worker_count}" in output


def test_zero_quota_fails_with_cloud_error(cluster, fit_arguments, tmp_path):
    cluster.set_limits(worker_quota=0)
    output = cluster.submit_job("train.py", *fit_arguments, "--out", tmp_path / "model", exit_code=1)
    assert re.search("^Error: No node with a GPU could be started: .*GPU quota is used up", output, re.MULTILINE), (
        output
    )


def test_partial_quota_continues_on_callers_connection(cluster):
    cluster.set_limits(worker_quota=1)
    script = """
import os
import ray
from scoehr.cluster.executor import RayExecutor
from scoehr.config.compute import ComputeConfig
ray.init(os.environ.pop("RAY_ADDRESS"))
print(RayExecutor(ComputeConfig(workers=2)).placement)
"""
    assert "WorkerPlacement(worker_count=1, use_gpus=True)" in cluster.run_python("-c", script)


def test_training_survives_slowly_replaced_node(cluster, real_table, tmp_path):
    real_table.to_parquet(tmp_path / "real.parquet")
    # The autoencoder's checkpoint is saved within seconds, and the score network then trains for about a minute.
    score_settings = TINY["score"] | {"steps": 100_000}
    (tmp_path / "config.yaml").write_text(str(TINY | {"score": score_settings, "max_minutes": 1}))
    arguments = (tmp_path / "real.parquet", "--config", tmp_path / "config.yaml", "--out", tmp_path / "model")
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(cluster.submit_job, "train.py", *arguments, *CPU_WORKERS)
        wait_until(lambda: job.done() or (tmp_path / "model.checkpoint").exists(), 300)
        cluster.set_limits(launch_delay_seconds=150)  # Ray Train's default timeout would expire twice
        lost_nodes = cluster.list_worker_nodes()
        assert lost_nodes, job.result()
        for node in lost_nodes:
            kill_process_tree(node)
        output = job.result()
    assert output.count("Training the autoencoder...") == 1
    assert len(Synthesizer.load(tmp_path / "model", quiet=True).sample(5)) == 5
    latest_run = cluster.query_dashboard("/api/train/v2/runs/v1")["train_runs"][0]
    assert len(latest_run["attempts"]) == 2
    cluster.wait_for_scale_down()
