"""Settings of workers and devices."""

import os

from pydantic import PositiveInt

from scoehr.common.executor import DeviceName
from scoehr.common.frozen_model import FrozenModel


class ComputeConfig(FrozenModel):
    """Where the work runs. It changes no result beyond rounding, and is not saved with a model."""

    workers: PositiveInt | None = None
    """The number of processes that train or sample. The default is one, or on a cluster one for each GPU."""
    address: str | None = None
    """The `HOST:PORT` of a running Ray cluster. A Ray job uses its own cluster without it."""
    device: DeviceName = "auto"
    """`auto` selects a GPU if there is one."""
    log_directory: str | None = None
    """A directory or URI to which training writes its losses as a TensorBoard event file."""

    @property
    def cluster_address(self) -> str | None:
        """`address`, or the address that Ray gives to a job."""
        return self.address or os.environ.get("RAY_ADDRESS") or None
