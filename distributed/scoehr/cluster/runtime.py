"""Connect to the user's Ray cluster, or start an embedded one that contacts nothing and leaves no files."""

import atexit
import logging
import os
import secrets
import shutil
import signal
import site
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ray
from ray._private import ray_constants
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from scoehr.common.errors import ScoehrError

NETWORK_ISOLATION_ENV = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",  # otherwise a head node reports once that reporting is disabled
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # listen on loopback, and never look up a routable address
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # otherwise `uv run` uploads the working directory
}
_EMBEDDED_RUNTIME_ENV = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",  # polling is cheap on one machine
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # no cloud can preempt it
    "RAY_worker_niceness": "0",  # at Ray's default lower priority, a busy machine starves the workers
}
_CREDENTIAL_FILE_PATHS = {
    "AWS_CONFIG_FILE": ".aws/config",
    "AWS_SHARED_CREDENTIALS_FILE": ".aws/credentials",
    "GOOGLE_APPLICATION_CREDENTIALS": ".config/gcloud/application_default_credentials.json",
}
_MAX_TEMP_DIRECTORY_LENGTH = 12
"""Ray creates Unix sockets in its directory, and their paths are limited to about 100 characters."""
_CONNECT_TIMEOUT_SECONDS = 10


@contextmanager
def isolate_ray_environment() -> Iterator[Path]:
    """Make the Ray processes that start in this context contact nothing, and yield their private home directory.

    Ray's own directories are world-readable and may hold spilled rows, so this one is owner-only and removed at exit.
    """
    parent = "/tmp" if len(tempfile.gettempdir()) > _MAX_TEMP_DIRECTORY_LENGTH else None
    ray_home = Path(tempfile.mkdtemp(prefix="scoehr-", dir=parent))
    atexit.register(shutil.rmtree, ray_home, ignore_errors=True)
    # Without this file Ray queries three clouds' metadata addresses, even with usage reporting disabled.
    (ray_home / "ray_bootstrap_config.yaml").write_text("{}")
    user_home = Path.home()
    defaults = {"RAY_AUTH_TOKEN": secrets.token_hex(32), "PYTHONUSERBASE": site.getuserbase(), **_EMBEDDED_RUNTIME_ENV}
    for name, relative_path in _CREDENTIAL_FILE_PATHS.items():
        if (user_home / relative_path).exists():
            defaults[name] = str(user_home / relative_path)
    for name, value in defaults.items():
        os.environ.setdefault(name, value)
    os.environ.update(NETWORK_ISOLATION_ENV)
    # Ray reads these two variables when it is imported, which the caller may have done before importing this package.
    ray_constants.ENABLE_RAY_CLUSTER = False
    ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = False
    os.environ.update(HOME=str(ray_home), RAY_TMPDIR=str(ray_home))
    try:
        yield ray_home
    finally:
        os.environ["HOME"] = str(user_home)


def connect_to_ray(address: str | None) -> None:
    """Connect to the cluster at `address`, or start an embedded Ray if that is None. An open connection is kept."""
    if ray.is_initialized():
        return
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    if address:
        _connect_to_existing_cluster(address)
        atexit.register(ray.shutdown)
    else:
        _start_embedded_cluster()
    if callable(sigterm_handler) and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, sigterm_handler)  # `ray.init` replaces it


def get_resource_count(resource: str) -> int:
    """Return how many units of `resource`, `CPU` or `GPU`, the cluster's running nodes have."""
    return int(ray.cluster_resources().get(resource, 0))


def get_driver_actor_options() -> dict[str, Any]:
    """Return the options for an actor that must outlive any worker node: it runs on the caller's node."""
    node_id = ray.get_runtime_context().get_node_id()
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node_id, soft=False)}


def _start_embedded_cluster() -> None:
    with isolate_ray_environment() as ray_home:
        ray.init(
            "local",
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.ERROR,
            _temp_dir=str(ray_home / "ray"),  # a subdirectory, because Ray makes it world-writable
        )
    # Exit handlers run in reverse order. The directory is removed after the shutdown, and also before it, because a
    # SIGTERM during the shutdown is fatal.
    atexit.register(ray.shutdown)
    atexit.register(shutil.rmtree, ray_home, ignore_errors=True)


def _connect_to_existing_cluster(address: str) -> None:
    host, _, port = address.rpartition(":")
    if address != "auto" and ("://" in address or not port.isdigit()):
        raise ScoehrError(f"{address} is not a Ray cluster's HOST:PORT. To run from outside it, use `ray job submit`.")
    ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = False
    try:
        if address != "auto":  # Ray itself would retry for minutes
            socket.create_connection((host.strip("[]"), int(port)), timeout=_CONNECT_TIMEOUT_SECONDS).close()
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except OSError:
        raise ScoehrError(f"No Ray cluster answers at {address}.") from None
