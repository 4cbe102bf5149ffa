"""The scope of torch's deterministic mode."""

import pandas as pd
import pytest
import torch

from scoehr.models.determinism import use_deterministic_kernels
from scoehr.sampling.row_sampler import CHUNK_ROW_COUNT

CUDA = torch.device("cuda")


def test_cpu_changes_no_setting():
    with use_deterministic_kernels(torch.device("cpu")):
        assert not torch.are_deterministic_algorithms_enabled()


def test_settings_are_restored_after_an_error(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    with pytest.raises(KeyboardInterrupt), use_deterministic_kernels(CUDA):
        assert torch.are_deterministic_algorithms_enabled()
        assert not torch.backends.cudnn.benchmark
        raise KeyboardInterrupt
    assert not torch.are_deterministic_algorithms_enabled()
    assert torch.backends.cudnn.benchmark
    assert torch.utils.deterministic.fill_uninitialized_memory


def test_mode_stays_enabled_until_last_context_exits():
    first_context = use_deterministic_kernels(CUDA)
    first_context.__enter__()
    with use_deterministic_kernels(CUDA):
        first_context.__exit__(None, None, None)
        assert torch.are_deterministic_algorithms_enabled()
    assert not torch.are_deterministic_algorithms_enabled()


def test_rows_are_independent_of_thread_count(cuda_device, get_model):
    model = get_model(cuda_device, "mixed")
    previous_thread_count = torch.get_num_threads()
    samples = []
    try:
        for thread_count in (1, 4):
            torch.set_num_threads(thread_count)
            samples.append(model.sample(4 * CHUNK_ROW_COUNT))
    finally:
        torch.set_num_threads(previous_thread_count)
    pd.testing.assert_frame_equal(*samples, check_exact=True)
