"""The environment in which an embedded Ray starts. No Ray starts here, and no request is made."""

import os
from pathlib import Path
from unittest import mock

import pytest
import ray
from ray._common.usage import usage_lib
from ray._private import ray_constants, services

from scoehr.cluster import runtime
from scoehr.cluster.executor import RayExecutor
from scoehr.common.errors import ScoehrError
from scoehr.config.compute import ComputeConfig


@pytest.fixture
def ray_init(monkeypatch):
    """Replace `ray.init`, in a process that imported Ray with its default settings."""
    assert not ray.is_initialized()
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    with mock.patch.dict(os.environ, RAY_USAGE_STATS_ENABLED="1"), mock.patch.object(ray, "init") as init:
        yield init


def test_embedded_ray_contacts_nothing(ray_init, monkeypatch):
    query_cloud_metadata = mock.Mock(side_effect=ConnectionRefusedError)
    find_routable_address = mock.Mock(side_effect=ConnectionRefusedError)
    monkeypatch.setattr(usage_lib, "get_cloud_from_metadata_requests", query_cloud_metadata)
    monkeypatch.setattr(services, "node_ip_address_from_perspective", find_routable_address)
    user_home = Path.home()
    observed = {}

    def run_head_startup(address, **options):
        usage_lib.get_cluster_config_to_report(str(Path.home() / "ray_bootstrap_config.yaml"))
        observed.update(options, address=address, home=Path.home(), ip=services.get_node_ip_address())
        observed.update(is_reporting=usage_lib.usage_stats_enabled(), report_url=usage_lib._usage_stats_report_url())

    ray_init.side_effect = run_head_startup
    runtime.connect_to_ray(None)
    query_cloud_metadata.assert_not_called()
    find_routable_address.assert_not_called()
    assert (observed["address"], observed["ip"]) == ("local", "127.0.0.1")
    assert (observed["is_reporting"], observed["report_url"]) == (False, "")
    assert not observed["include_dashboard"]
    assert Path(observed["_temp_dir"]).parent == observed["home"]
    assert observed["home"].stat().st_mode & 0o777 == 0o700
    assert Path.home() == user_home != observed["home"]

    with pytest.raises(ConnectionRefusedError):  # without the bootstrap file, Ray does call the replaced function
        usage_lib.get_cluster_config_to_report(str(observed["home"] / "absent.yaml"))


def test_too_many_workers_are_rejected_before_ray_starts(ray_init):
    with pytest.raises(ScoehrError, match="9999 workers need 9999 CPUs"):
        RayExecutor(ComputeConfig(workers=9999)).map_tasks(str, [1])
    ray_init.assert_not_called()
