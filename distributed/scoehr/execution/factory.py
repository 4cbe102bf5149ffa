"""Choose between local execution and Ray. Ray is imported only if it is chosen."""

import os
from typing import TYPE_CHECKING

from scoehr.common.storage import PathOrUri
from scoehr.config.compute import ComputeConfig
from scoehr.execution.local import LocalExecutor

if TYPE_CHECKING:
    from scoehr.cluster.executor import RayExecutor
    from scoehr.execution.base import Executor

_RAY_JOB_ENV_VAR = "RAY_JOB_CONFIG_JSON_ENV_VAR"
"""Ray sets it for the entry point of a submitted job."""


def create_executor(compute: ComputeConfig) -> "Executor":
    """Return a Ray executor if `compute` has a cluster address or several workers, and otherwise a local one."""
    if compute.cluster_address or (compute.workers or 1) > 1:
        return create_ray_executor(compute)
    return LocalExecutor(compute.device)


def create_ray_executor(compute: ComputeConfig) -> "RayExecutor":
    """Return a Ray executor for `compute`, for features that exist only on Ray."""
    from scoehr.cluster.executor import RayExecutor

    return RayExecutor(compute)


def create_trial_executor(compute: ComputeConfig) -> "Executor":
    """Return the executor for one training on a Ray worker, which starts more workers only if `compute` has several."""
    return create_ray_executor(compute) if (compute.workers or 1) > 1 else LocalExecutor(compute.device)


def check_job_output_path(output_path: PathOrUri) -> None:
    """Inside a Ray job, raise unless `output_path` outlives the job and every node can see it."""
    if _RAY_JOB_ENV_VAR in os.environ:
        from scoehr.cluster.path_checks import require_persistent_path

        require_persistent_path(output_path)
