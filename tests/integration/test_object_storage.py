"""Data, checkpoints, models and output on S3 and GCS emulators on loopback."""

import os
import subprocess
import sys
import urllib.request
from unittest import mock

import pytest
from gcp_storage_emulator.server import create_server
from moto.server import ThreadedMotoServer

from ray_clusters import find_free_port
from scoehr import Synthesizer
from scoehr.common import storage
from scoehr.common.checkpoint_store import CheckpointStore
from scoehr.common.errors import ScoehrError
from scoehr.io.files import read_table
from scoehr.workflows.release_files import list_previous_outputs
from tiny import TINY


@pytest.fixture(scope="module", autouse=True)
def s3_server():
    """No client is made until it has keys, a region and an address, so none looks for AWS or its metadata."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    environment |= {"AWS_EC2_METADATA_DISABLED": "true", "AWS_REGION": "us-east-1", "no_proxy": "127.0.0.1"}
    environment |= {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test"}
    with mock.patch.dict(os.environ, environment, clear=True):
        server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        server.start()
        os.environ["AWS_ENDPOINT_URL"] = address = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        for bucket in ("ward", "model-root", "shard.root"):
            opener.open(urllib.request.Request(f"{address}/{bucket}", method="PUT")).close()
        yield
        server.stop()


def test_overwrite_in_bucket_keeps_user_files():
    for name in (
        "metrics.json",
        "release/synthetic.csv",
        "release/approval.txt",
        "model/model.json",
        "model/notes.txt",
    ):
        storage.write_bytes(f"s3://ward/earlier/{name}", b"old")
    outdated_files = list_previous_outputs("s3://ward/earlier")
    with storage.stage_output("s3://ward/earlier", True, "metrics.json", outdated_files) as staging_directory:
        for name in ("metrics.json", "release/synthetic.parquet", "model/model.json"):
            (staging_directory / name).parent.mkdir(exist_ok=True)
            (staging_directory / name).write_bytes(b"new")
    assert storage.list_directory("s3://ward/earlier/release") == ["approval.txt", "synthetic.parquet"]
    assert storage.list_directory("s3://ward/earlier/model") == ["model.json", "notes.txt"]
    assert storage.read_bytes("s3://ward/earlier/model/model.json") == b"new"


def test_fit_resumes_and_samples_within_a_bucket(scoehr, real_table, tiny_config, model_directory, monkeypatch):
    storage.write_bytes("s3://ward/fit/real.parquet", real_table.to_parquet(index=False))
    storage.write_bytes("s3://ward/fit/tiny.yaml", str(tiny_config).encode())
    fit = ("fit", "s3://ward/fit/real.parquet", "--config", "s3://ward/fit/tiny.yaml", "--out", "s3://ward/fit/model/")

    def save_and_stop(self, checkpoint, save=CheckpointStore.save_checkpoint):
        save(self, checkpoint)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(CheckpointStore, "save_checkpoint", save_and_stop)
        assert scoehr(*fit).code
    assert storage.list_directory("s3://ward/fit") == ["model.checkpoint", "real.parquet", "tiny.yaml"]
    assert "other data or settings" in scoehr(*fit, "--resume", "--seed", 1).err
    assert "Resuming from s3://ward/fit/model.checkpoint" in scoehr(*fit, "--resume").err
    assert (
        Synthesizer.load("s3://ward/fit/model").artifact.serialized_weights
        == Synthesizer.load(model_directory).artifact.serialized_weights
    )
    assert "already exists" in scoehr(*fit).err

    for out in ("rows.csv.gz", "shards/"):
        assert scoehr("sample", "s3://ward/fit/model", "--rows", 50, "--out", f"s3://ward/fit/{out}").code == 0
        assert len(read_table(f"s3://ward/fit/{out}")) == 50
    assert storage.list_directory("s3://ward/fit") == ["model", "real.parquet", "rows.csv.gz", "shards", "tiny.yaml"]


def test_nested_output_is_replaced_and_user_files_stay():
    for name in ("first", "second"):
        with storage.stage_output(
            "s3://ward/run", overwrite=True, marker_filename="done", stale_paths=["release/first"]
        ) as staging_directory:
            (staging_directory / "release").mkdir()
            (staging_directory / "release" / name).write_text(name)
            (staging_directory / "done").touch()
        storage.write_bytes(f"s3://ward/run/{name} notes", b"mine")
    assert storage.list_directory("s3://ward/run") == ["done", "first notes", "release", "second notes"]
    assert storage.list_directory("s3://ward/run/release") == ["second"]
    assert storage.read_bytes("s3://ward/run/release/second") == b"second"


def test_missing_bucket_is_rejected_before_any_work():
    with pytest.raises(ScoehrError, match="Cannot use s3://absent/out"), storage.stage_output("s3://absent/out", False):
        pytest.fail("the work began")


@pytest.mark.parametrize(
    "url", ["s3://key:hunter2@ward/x.csv", "s3://key:hunter2/z@ward/x.csv", "s3://ward/x?k=hunter2"]
)
def test_url_secret_is_rejected_and_not_echoed(url):
    with pytest.raises(ScoehrError, match="cannot hold keys") as error:
        read_table(url)
    assert "hunter2" not in str(error.value)


def test_bucket_root_is_a_valid_output(scoehr, fit_arguments):
    assert scoehr("fit", *fit_arguments, "--out", "s3://model-root/").code == 0
    assert storage.list_directory("s3://model-root") == ["model.json", "weights.safetensors"]
    assert scoehr("sample", "s3://model-root", "--rows", 50, "--out", "s3://shard.root").code == 0
    assert storage.list_directory("s3://shard.root") == ["_SUCCESS", "part-000000.parquet"]


def test_ray_train_checkpoints_and_logs_go_to_a_bucket():
    from tensorboardX.proto.event_pb2 import Event

    # A new process starts its own Ray. The workers of one that is already running lack the emulator's address and
    # keys, and would look for AWS.
    script = f"""
from scoehr import Synthesizer
from scoehr.common import storage
from scoehr.datasets.simulated import simulate_emergency_visits
storage.remove_path = lambda location: None  # keeps Ray Train's directory for inspection
compute = dict(workers=2, device="cpu", log_directory="s3://ward/ray/logs")
Synthesizer({TINY}, compute=compute).fit(simulate_emergency_visits(600), checkpoint="s3://ward/ray/checkpoint")
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=600)
    assert any(
        name.startswith("checkpoint_2") for name in storage.list_directory("s3://ward/ray/checkpoint.ray/scoehr")
    )
    [event_filename] = storage.list_directory("s3://ward/ray/logs")
    records = storage.read_bytes(f"s3://ward/ray/logs/{event_filename}")
    tags = set()
    while records:  # each record is a length, its CRC, an event and its CRC
        length = int.from_bytes(records[:8], "little")
        tags.update(value.tag for value in Event.FromString(records[12 : 12 + length]).summary.value)
        records = records[16 + length :]
    assert tags == {
        f"{stage}/{name}_loss" for stage in ("autoencoder", "score_network") for name in ("train", "validation")
    }


@pytest.fixture
def gcs_server(monkeypatch):
    """With an emulator's address, the client is anonymous and so never looks for credentials."""
    port = find_free_port()
    server = create_server("127.0.0.1", port, in_memory=True, default_bucket="ward")
    server.start()
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{port}")
    yield
    server.stop()


def test_gcs_prefix_without_marker_is_removed(gcs_server):
    storage.write_bytes("gs://ward/scratch/part", b"rows")
    storage.remove_path("gs://ward/scratch")
    assert storage.list_directory("gs://ward") == []


def test_streamed_fit_and_shards_on_gcs(gcs_server, scoehr, fit_arguments, tmp_path, monkeypatch):
    monkeypatch.setattr("scoehr.io.partitions.STREAMING_ROW_THRESHOLD", 0)
    (tmp_path / "streamed.yaml").write_text(str(TINY | {"max_cells_in_memory": 5000}))
    outcome = scoehr("fit", fit_arguments[0], "--config", tmp_path / "streamed.yaml", "--out", "gs://ward/out/model")
    assert "it is streamed" in outcome.err
    assert outcome.code == 0, outcome.err
    assert scoehr("sample", "gs://ward/out/model", "--rows", 50, "--out", "gs://ward/out/shards/").code == 0
    assert len(read_table("gs://ward/out/shards")) == 50
    assert storage.list_directory("gs://ward/out") == ["model", "shards"]
