"""Ray's `fake_multinode` provider, with the boot time and the quota of a cloud."""

import json
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest import mock

from ray._private import parameter
from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider
from ray.autoscaler.node_launch_exception import NodeLaunchException


class LimitedNodeProvider(FakeMultiNodeProvider):
    """Reads `launch_delay_seconds` and `worker_quota` from the config's `limits_path` before each launch."""

    def create_node_with_resources_and_labels(self, node_config, tags, count, resources, labels):
        limits = json.loads(Path(self.provider_config["limits_path"]).read_text())
        time.sleep(limits.get("launch_delay_seconds", 0))
        for _ in range(count):
            if len(self.non_terminated_nodes({})) - 1 >= limits.get("worker_quota", 100):
                raise NodeLaunchException("VcpuLimitExceeded", "the account's GPU quota is used up", None)
            # Nodes that shared a temporary directory would replace each other's copy of a job's working directory.
            create_params = partial(parameter.RayParams, temp_dir=tempfile.mkdtemp(prefix="", dir=Path.home()))
            with mock.patch.object(parameter, "RayParams", create_params):
                super().create_node_with_resources_and_labels(node_config, tags, 1, resources, labels)
