"""Ray's real autoscaler on loopback, with the node types of `cluster.yaml` and logical GPUs."""

import json
import os
import urllib.request
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import psutil
import yaml
from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID

from ray_clusters import DIRECTORY, RAY_COMMAND, REPOSITORY_ROOT, ClusterClient, find_free_port, wait_until
from scoehr.cluster.runtime import isolate_ray_environment

MAX_WORKER_NODES = 2
IDLE_TIMEOUT_MINUTES = 0.5
OBJECT_STORE_BYTES = 200 * 2**20


@dataclass
class AutoscalingCluster(ClusterClient):
    head_process: psutil.Process
    limits_path: Path

    def set_limits(self, **limits):
        self.limits_path.write_text(json.dumps(limits))

    def list_worker_nodes(self):
        """Return the raylet process of each running worker node."""
        raylets = []
        for process in self.head_process.children(recursive=True):
            with suppress(psutil.Error):
                is_raylet = process.name() == "raylet" and process.status() != psutil.STATUS_ZOMBIE
                if is_raylet and process.ppid() != self.head_process.pid:
                    raylets.append(process)
        return raylets

    def wait_for_scale_down(self):
        wait_until(lambda: not self.list_worker_nodes(), 180)

    def query_dashboard(self, path):
        headers = {"Authorization": f"Bearer {self.environment['RAY_AUTH_TOKEN']}"}
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(urllib.request.Request(self.dashboard_url + path, headers=headers), timeout=60) as response:
            return json.load(response)


def build_autoscaling_config(address, limits_path):
    shipped = yaml.safe_load((REPOSITORY_ROOT / "cluster.yaml").read_text())
    node_types = {
        name: node_type | {"node_config": {}, "max_workers": MAX_WORKER_NODES if "max_workers" in node_type else 0}
        for name, node_type in shipped["available_node_types"].items()
    }
    for node_type in node_types.values():
        node_type["resources"]["object_store_memory"] = OBJECT_STORE_BYTES
    head_node_type = "ray.head.default"  # the fake provider tags its head node with this type
    node_types[head_node_type] = node_types.pop(shipped["head_node_type"])
    return {
        "cluster_name": shipped["cluster_name"],
        "max_workers": MAX_WORKER_NODES,
        "upscaling_speed": shipped["upscaling_speed"],
        "idle_timeout_minutes": IDLE_TIMEOUT_MINUTES,
        "available_node_types": node_types,
        "head_node_type": head_node_type,
        "auth": {},
        "file_mounts": {},
        "cluster_synced_files": [],
        **{key: [] for key in shipped if key.endswith("_commands")},
        "provider": {
            "type": "external",  # Ray's wheel lacks the defaults file of the type `fake_multinode`
            "module": "ray_clusters.node_provider.LimitedNodeProvider",
            "gcs_address": address,
            "limits_path": str(limits_path),
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
        },
    }


@contextmanager
def start_autoscaling_cluster(directory):
    """Yield a cluster with no workers. Its processes are stopped by ID, because `ray stop` would stop any Ray."""
    port = find_free_port()
    dashboard_port = find_free_port()
    address = f"127.0.0.1:{port}"
    limits_path = directory / "limits.json"
    limits_path.write_text("{}")
    config = build_autoscaling_config(address, limits_path)
    (directory / "autoscaling.yaml").write_text(yaml.safe_dump(config))
    with mock.patch.dict(os.environ, RAY_AUTH_MODE="token"), isolate_ray_environment() as ray_home:
        environment = dict(os.environ)
    head_environment = environment | {
        "PYTHONPATH": os.pathsep.join([str(DIRECTORY.parent), environment.get("PYTHONPATH", "")]),
        "RAY_FAKE_CLUSTER": "1",
        "RAY_enable_autoscaler_v2": "1",  # as `ray up` sets it
        "RAY_CLOUD_INSTANCE_ID": FAKE_HEAD_NODE_ID,
        "RAY_NODE_TYPE_NAME": config["head_node_type"],
        "AUTOSCALER_UPDATE_INTERVAL_S": "1",
        "AUTOSCALER_METRIC_PORT": str(find_free_port()),
        "RAY_enable_worker_prestart": "0",  # each node would start a process for each of its eight logical CPUs
    }
    command = [
        *(RAY_COMMAND, "start", "--head", "--block", "--disable-usage-stats"),
        *("--node-ip-address=127.0.0.1", f"--port={port}", f"--temp-dir={ray_home / 'ray'}"),
        *("--dashboard-host=127.0.0.1", f"--dashboard-port={dashboard_port}"),
        *(f"--dashboard-agent-listen-port={find_free_port()}", f"--object-store-memory={OBJECT_STORE_BYTES}"),
        f"--num-cpus={config['available_node_types'][config['head_node_type']]['resources']['CPU']}",
        f"--autoscaling-config={directory / 'autoscaling.yaml'}",
    ]
    log_path = directory / "head.log"
    with log_path.open("w") as log:
        head = psutil.Popen(command, env=head_environment | {"PYTHONUNBUFFERED": "1"}, stdout=log, stderr=log)
    try:
        wait_until(lambda: head.poll() is not None or "Ray runtime started" in log_path.read_text(), 180)
        assert head.poll() is None, log_path.read_text()
        yield AutoscalingCluster(address, f"http://127.0.0.1:{dashboard_port}", environment, head, limits_path)
    finally:
        with suppress(psutil.NoSuchProcess):
            kill_process_tree(head)


def kill_process_tree(root):
    for process in [root, *root.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            process.kill()
