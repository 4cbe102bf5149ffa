"""Run a two-node Ray on loopback until standard input closes. Start it inside `isolate_ray_environment()`."""

import os
import sys
from pathlib import Path

from ray.cluster_utils import Cluster

sys.path.insert(0, str(Path(__file__).parents[1]))
from ray_clusters import find_free_port

home = Path.home()
assert (home / "ray_bootstrap_config.yaml").read_text() == "{}"
assert os.environ["RAY_USAGE_STATS_REPORT_URL"] == ""
cluster = Cluster()
dashboard_port = find_free_port()
# One CPU on each node, so that any two workers are on different nodes. The GPUs are logical resources only.
node_options = {"num_cpus": 1, "num_gpus": 1, "object_store_memory": 300 * 2**20, "node_ip_address": "127.0.0.1"}
try:
    head_options = {"include_dashboard": True, "dashboard_host": "127.0.0.1", "dashboard_port": dashboard_port}
    cluster.add_node(**node_options, **head_options, dashboard_agent_listen_port=find_free_port())
    cluster.add_node(**node_options, dashboard_agent_listen_port=find_free_port(), temp_dir=str(home / "b"))
    Path(sys.argv[1]).write_text(f"{cluster.address} http://127.0.0.1:{dashboard_port}")
    sys.stdin.read()
finally:
    cluster.shutdown()
