"""Decide how many workers a job gets and whether they have GPUs, and wait for the autoscaler to add them.

Ray waits indefinitely for resources that a cluster cannot have, and publishes no limit of its autoscaler. So the
workers are requested as a placement group, and the autoscaler's status shows whether that request is feasible.
"""

import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import ray
from ray._raylet import GcsClient  # type: ignore[attr-defined]
from ray.autoscaler.v2.utils import is_autoscaler_v2
from ray.core.generated.autoscaler_pb2 import (  # type: ignore[attr-defined]
    GangResourceRequest,
    GetClusterStatusReply,
)
from ray.util.placement_group import placement_group, remove_placement_group

from scoehr.cluster.runtime import get_resource_count
from scoehr.common.errors import ScoehrError
from scoehr.config.compute import ComputeConfig

NODE_STARTUP_TIMEOUT_SECONDS = 20 * 60
"""How long a cloud may take to launch a node and install the dependencies on it."""
_AUTOSCALER_RESPONSE_TIMEOUT_SECONDS = 120
_LAUNCH_STALL_SECONDS = 90
"""How long to wait for further nodes while none is booting."""
_POLL_INTERVAL_SECONDS = 1
_MONITOR_LOG_HINT = "see monitor.log on the head node."


@dataclass(frozen=True)
class WorkerPlacement:
    worker_count: int
    use_gpus: bool

    @property
    def resource(self) -> str:
        """The resource of which each worker needs one unit."""
        return "GPU" if self.use_gpus else "CPU"


def acquire_workers(compute: ComputeConfig) -> WorkerPlacement:
    """Return the placement that `compute` asks for, once the cluster's nodes have the resources for it.

    If the cloud launches only some of the nodes, the placement has fewer workers than requested.

    Raises:
        ScoehrError: If the cluster cannot grow to the requested size, or no node could be launched.
    """
    requested_count = compute.workers or 1
    # The caller may have connected to a cluster with `ray.init`, and so have no address.
    is_single_machine = not compute.cluster_address and not _has_autoscaler() and len(ray.nodes()) == 1
    if compute.device == "auto" and is_single_machine:
        use_gpus = get_resource_count("GPU") >= requested_count  # two workers on a one-GPU laptop use its CPUs
    else:
        use_gpus = compute.device == "cuda" or (compute.device == "auto" and _can_provide_gpu())
    if use_gpus and compute.workers is None:
        requested_count = max(int(ray.available_resources().get("GPU", 0)), 1)
    placement = WorkerPlacement(requested_count, use_gpus)
    if get_resource_count(placement.resource) >= requested_count:
        return placement
    with _request_resources(placement.resource, requested_count) as is_feasible:
        if is_feasible:
            return WorkerPlacement(_wait_for_nodes(placement.resource, requested_count), use_gpus)
    message = f"{requested_count} workers need {requested_count} {placement.resource}s, but "
    available_count = get_resource_count(placement.resource)
    if is_single_machine:
        raise ScoehrError(f"{message}this machine has {available_count}.")
    raise ScoehrError(
        f"{message}the cluster has {available_count} and cannot scale up to {requested_count}. "
        "Lower --workers, or raise max_workers in the cluster's config."
    )


def _has_autoscaler() -> bool:
    return is_autoscaler_v2(fetch_from_server=True, gcs_client=GcsClient(ray.get_runtime_context().gcs_address))


def _can_provide_gpu() -> bool:
    if get_resource_count("GPU"):
        return True
    with _request_resources("GPU", 1) as is_feasible:
        return is_feasible


@contextmanager
def _request_resources(resource: str, count: int) -> Iterator[bool]:
    """Hold a demand for `count` units of `resource`, and yield whether the autoscaler can meet it.

    Unlike `ray.autoscaler.sdk.request_resources`, a placement group is not overwritten by other requests, and it is
    released if this process dies.
    """
    if not _has_autoscaler():
        yield False
        return
    group = placement_group([{resource: 1}] * count)
    try:
        yield _wait_for_feasibility(group.id.hex(), resource, count)
    finally:
        remove_placement_group(group)


def _get_cluster_status() -> GetClusterStatusReply:
    """Return the raw status. `ray.autoscaler.v2.sdk.get_cluster_status` omits the infeasible requests."""
    gcs_client = GcsClient(ray.get_runtime_context().gcs_address)
    return GetClusterStatusReply.FromString(gcs_client.get_cluster_status(timeout_s=60))


def _wait_for_feasibility(group_id: str, resource: str, count: int) -> bool:
    """Return the autoscaler's verdict on a placement group, from the first cluster state that includes it."""

    def contains_group(requests: list[GangResourceRequest]) -> bool:
        return any(request.details.startswith(group_id) for request in requests)

    deadline = time.monotonic() + _AUTOSCALER_RESPONSE_TIMEOUT_SECONDS
    request_version = None
    while get_resource_count(resource) < count:
        status = _get_cluster_status()
        if request_version is None and contains_group(status.cluster_resource_state.pending_gang_resource_requests):
            request_version = status.cluster_resource_state.cluster_resource_state_version
        if request_version and status.autoscaling_state.last_seen_cluster_resource_state_version > request_version:
            return not contains_group(status.autoscaling_state.infeasible_gang_resource_requests)
        if time.monotonic() > deadline:
            raise ScoehrError(
                f"The cluster's autoscaler did not answer in {_AUTOSCALER_RESPONSE_TIMEOUT_SECONDS} seconds: "
                f"{_MONITOR_LOG_HINT}"
            )
        time.sleep(_POLL_INTERVAL_SECONDS)
    return True


def _wait_for_nodes(resource: str, count: int) -> int:
    """Wait until the cluster has `count` units of `resource` or cannot get more, and return how many to use."""
    print(f"Waiting for the cluster to scale up to {count} {resource}s...", file=sys.stderr)
    start_time = time.time()
    last_boot_time = start_time
    launch_error = None
    while (available_count := get_resource_count(resource)) < count:
        state = _get_cluster_status().autoscaling_state
        now = time.time()
        if state.pending_instances:
            last_boot_time = now
        has_failed_launch = any(request.failed_ts >= int(start_time) for request in state.failed_instance_requests)
        if has_failed_launch and launch_error is None:
            launch_error = _read_launch_error()
            print(f"A node could not be launched: {launch_error}", file=sys.stderr)
        # AWS launches as many nodes as the quota allows and reports no error, so a stall also ends the wait.
        is_stalled = now - last_boot_time > _LAUNCH_STALL_SECONDS and (available_count > 0 or launch_error is not None)
        if is_stalled or now - start_time > NODE_STARTUP_TIMEOUT_SECONDS:
            if not available_count:
                raise ScoehrError(f"No node with a {resource} could be started: {launch_error or _MONITOR_LOG_HINT}")
            print(f"Continuing with {available_count} of {count} {resource}s.", file=sys.stderr)
            return available_count
        time.sleep(_POLL_INTERVAL_SECONDS)
    return count


def _read_launch_error() -> str:
    """Return the cloud's latest launch error. Ray writes it only to the head node's log, where jobs also run."""
    log_path = Path(ray.get_runtime_context().get_temp_dir(), "session_latest", "logs", "monitor.log")
    log_text = log_path.read_text(errors="replace") if log_path.exists() else ""
    errors = re.findall(r"Failed to launch \d+ nodes of type \S+: (.+)", log_text)
    return errors[-1] if errors else _MONITOR_LOG_HINT
