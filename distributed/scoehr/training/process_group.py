"""The data-parallel workers of a training job, and device selection."""

import torch
from torch import nn

from scoehr.common.errors import ScoehrError, UnrecoverableTrainingError


class ProcessGroup:
    """One worker's view of its group. This class implements a single process; `cluster.train` extends it for Ray."""

    def __init__(self, device: torch.device, rank: int = 0, world_size: int = 1) -> None:
        self.device = device
        self.rank = rank
        self.world_size = world_size

    def get_local_batch_slice(self, batch_size: int) -> slice:
        """Return this worker's rows of a global batch of `batch_size` rows."""
        if batch_size < self.world_size:
            raise UnrecoverableTrainingError(
                f"batch_size={batch_size} is smaller than the number of workers ({self.world_size})."
            )
        return slice(batch_size * self.rank // self.world_size, batch_size * (self.rank + 1) // self.world_size)

    def use_mixed_precision(self) -> torch.autocast:
        """Return a bfloat16 autocast context if the GPU supports it. With float32's range, it needs no loss scaling."""
        is_supported = self.device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.autocast(self.device.type, torch.bfloat16, is_supported)

    def synchronize_device(self) -> None:
        """Wait for queued CUDA kernels, so that a clock reading includes their time."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def wrap_data_parallel(self, module: nn.Module) -> nn.Module:
        """Return `module`, wrapped so that its gradients are averaged over the workers."""
        return module

    def all_reduce_mean(self, *values: float) -> list[float]:
        """Return the mean of each of `values` over the workers, so that all workers make the same decisions."""
        return list(values)


def resolve_local_device(device_name: str) -> torch.device:
    """Return the device for `device_name`: "cpu", "cuda", or "auto" for a GPU if there is one."""
    if device_name == "cuda" and not torch.cuda.is_available():
        raise ScoehrError(
            f"The work needs a GPU, but torch finds no usable GPU on this machine (torch {torch.__version__}, built"
            f" for CUDA {torch.version.cuda}). Check the NVIDIA driver with nvidia-smi, or pass --device cpu."
        )
    return torch.device("cuda" if device_name != "cpu" and torch.cuda.is_available() else "cpu")
