"""Deterministic CUDA kernels, so that a seed gives the same weights and rows on every run."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
import torch.utils.deterministic


class _DeterministicMode:
    """Reference-counts torch's process-wide deterministic mode, which concurrent sampling threads share."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._reference_count = 0
        self._previous_settings = _get_settings()

    @contextmanager
    def enable_determinism(self) -> Iterator[None]:
        with self._lock:
            if not self._reference_count:
                self._previous_settings = _get_settings()
                # Filling each new allocation costs a kernel launch, and no code here reads uninitialized memory.
                _apply_settings("error", fill_memory=False, benchmark=False)
            self._reference_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._reference_count -= 1
                if not self._reference_count:
                    _apply_settings(*self._previous_settings)


def _get_settings() -> tuple[int, bool, bool]:
    fill_memory = torch.utils.deterministic.fill_uninitialized_memory  # type: ignore[attr-defined]
    return torch.get_deterministic_debug_mode(), fill_memory, torch.backends.cudnn.benchmark


def _apply_settings(debug_mode: int | str, fill_memory: bool, benchmark: bool) -> None:
    torch.set_deterministic_debug_mode(debug_mode)
    torch.utils.deterministic.fill_uninitialized_memory = fill_memory  # type: ignore[attr-defined]
    torch.backends.cudnn.benchmark = benchmark


_DETERMINISTIC_MODE = _DeterministicMode()


def use_deterministic_kernels(device: torch.device) -> AbstractContextManager[None]:
    """Return a context in which operations on `device` are deterministic. The caller's settings are restored on exit.

    By default `index_add_`, `cumsum` and several backward passes add floats in a varying order on CUDA. The CPU
    kernels are already deterministic, so a CPU `device` changes no setting.
    """
    return _DETERMINISTIC_MODE.enable_determinism() if device.type == "cuda" else nullcontext()


@contextmanager
def use_single_thread() -> Iterator[None]:
    """Use one torch thread: parallel reductions round differently, and seeded rows must not depend on core count."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)
