"""Reject, before any work, paths that a cluster's nodes do not share or that are deleted with a job."""

from pathlib import Path

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from scoehr.cluster.runtime import connect_to_ray
from scoehr.common.errors import ScoehrError
from scoehr.common.storage import PathOrUri, create_probe_file, is_remote, resolve_local_path
from scoehr.config.compute import ComputeConfig

_SHARED_PATH_HINT = "Use an absolute path on a file system that every node mounts, or an s3:// or gs:// URI."


def require_persistent_path(output_path: PathOrUri) -> None:
    """Raise unless a job's `output_path` is outside Ray's temporary directory, writable, and seen by every node."""
    if is_remote(output_path):
        return
    connect_to_ray(ComputeConfig().cluster_address)
    ray_directory = Path(ray.get_runtime_context().get_temp_dir()).resolve()
    is_relative = not Path(output_path).expanduser().is_absolute()
    if is_relative or resolve_local_path(output_path).resolve().is_relative_to(ray_directory):
        raise ScoehrError(f"--out {output_path} is in the Ray job's temporary working directory. {_SHARED_PATH_HINT}")
    with create_probe_file(output_path) as probe_path:
        require_shared_path(probe_path, output_path)


def require_shared_path(location: PathOrUri, display_name: PathOrUri) -> None:
    """Raise unless every running node can see the existing path `location`, which the error calls `display_name`."""
    if is_remote(location):
        return
    path = resolve_local_path(location)
    check_path = ray.remote(num_cpus=0)(lambda: path.exists())
    own_node_id = ray.get_runtime_context().get_node_id()
    nodes = [node for node in ray.nodes() if node["Alive"] and node["NodeID"] != own_node_id]
    # Soft affinity, because the autoscaler may remove an idle node in the meantime.
    results = [
        check_path.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=True)).remote()
        for node in nodes
    ]
    for node, is_visible in zip(nodes, ray.get(results), strict=True):
        if not is_visible:
            raise ScoehrError(
                f"The node at {node['NodeManagerAddress']} cannot see {display_name}. {_SHARED_PATH_HINT}"
            )
