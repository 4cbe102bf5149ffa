"""Fixtures that run a test on each device, with small tables that reach every branch of the models."""

from contextlib import contextmanager, nullcontext
from functools import cache
from itertools import count
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode

from scoehr import Config, Synthesizer
from scoehr.common.checkpoint_store import CheckpointStore
from scoehr.datasets.simulated import simulate_clinic_visits, simulate_emergency_visits
from tiny import TINY

ROW_COUNT = 600
MATRIX_PRODUCTS = {"mm", "bmm", "mv", "dot", "addmm", "addmv", "addbmm", "baddbmm", "matmul", "linear"}
REQUIRES_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no CUDA device")


class MatrixProductChecker(TorchDispatchMode):
    """Fails on a matrix product with an empty operand, or with a CUDA output whose strides cuBLASLt rejects."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.overloadpacket.__name__.rstrip("_") in MATRIX_PRODUCTS:
            shapes = [tuple(operand.shape) for operand in args if isinstance(operand, torch.Tensor)]
            assert all(0 not in shape for shape in shapes), f"{operator} has an empty operand: {shapes}"
        if operator is torch.ops.aten.addmm_.default and args[0].is_cuda:
            assert args[0].stride() == (args[0].shape[1], 1), f"{operator} has output strides {args[0].stride()}"
        return operator(*args, **(kwargs or {}))


def check_products(device):
    """A dispatch mode changes which kernels torch selects, so CUDA runs without one, as it does for users."""
    return MatrixProductChecker() if device == "cpu" else nullcontext()


def build_high_cardinality_table():
    """Two categorical columns of more than 100 tokens, and no other column."""
    rng = np.random.default_rng(0)
    codes = np.char.add("C", np.arange(110).astype(str))
    return pd.DataFrame({name: rng.permutation(np.resize(codes, 1500)) for name in ("primary", "secondary")})


def build_mixed_table():
    """Dates, constraints, missing values, continuous and high-cardinality columns, and a flag group."""
    rng = np.random.default_rng(0)
    code_table = build_high_cardinality_table()
    flags = {f"drug_{name}": rng.binomial(1, 0.15, len(code_table)) for name in "abcdef"}
    cost = np.where(rng.random(len(code_table)) < 0.2, np.nan, rng.lognormal(7, 1, len(code_table)))
    weight = rng.normal(80, 12, len(code_table))
    return simulate_emergency_visits(len(code_table)).join(code_table).assign(cost=cost, weight=weight, **flags)


TABLE_BUILDERS = {
    "mixed": build_mixed_table,
    "high_cardinality": build_high_cardinality_table,
    "visits": lambda: simulate_clinic_visits(250),
    "categorical": lambda: simulate_emergency_visits(ROW_COUNT)[["sex", "complaint", "admitted"]],
    "continuous": lambda: pd.DataFrame(np.random.default_rng(0).normal(size=(ROW_COUNT, 2)).cumsum(1), columns=[*"xy"]),
    "constant": lambda: pd.DataFrame({"site": ["north"] * ROW_COUNT}),
}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=REQUIRES_CUDA)])
def device(request):
    """Each available device. On the CPU, a matrix product with an empty operand fails the test."""
    with check_products(request.param):
        yield request.param


@pytest.fixture(params=[pytest.param("cuda", marks=REQUIRES_CUDA)])
def cuda_device(request):
    return request.param


@pytest.fixture
def use_fake_cuda():
    """Return a context that moves a model to a fake CUDA device, which checks devices and shapes without a GPU."""

    @contextmanager
    def move_model(model):
        device = torch.device("cuda", 0)
        previous_setting = torch.__future__.get_overwrite_module_params_on_conversion()
        torch.__future__.set_overwrite_module_params_on_conversion(True)  # A real parameter cannot hold fake data.
        try:
            with (
                FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv()),
                MatrixProductChecker(),
                torch.no_grad(),
            ):
                model.to(device)
                yield device
        finally:
            torch.__future__.set_overwrite_module_params_on_conversion(previous_setting)

    return move_model


@pytest.fixture(scope="package")
def get_table():
    return cache(lambda table_name: TABLE_BUILDERS[table_name]())


@pytest.fixture(scope="package")
def build_config():
    def build_device_config(device, preset="default", **overrides):
        stage_config = {"steps": 6, "batch_size": 32}
        config = Config.from_source(
            TINY,
            preset=preset,
            compute={"device": device},
            autoencoder=stage_config,
            score=stage_config,
            gan=stage_config,
        )
        return Config.from_source(
            Config.from_source(config, score={"depth": 2, "blocks": 1, "time_embedding": 8}), **overrides
        )

    return build_device_config


@pytest.fixture(scope="package")
def get_model(get_table, build_config):
    """Return a function that fits each combination of device, table and preset once."""

    @cache
    def fit_model(device, table_name, preset):
        return Synthesizer(build_config(device, preset), quiet=True).fit(get_table(table_name))

    return lambda device, table_name, preset="default": fit_model(device, table_name, preset)


@pytest.fixture
def interrupt_training(monkeypatch, tmp_path, get_table, build_config):
    """Return a function that interrupts a fit halfway through its second stage and returns the checkpoint path."""

    def interrupt_fit(device, table_name, preset):
        save_checkpoint = CheckpointStore.save_checkpoint
        checkpoints = []

        def save_then_interrupt(monitor, checkpoint):
            save_checkpoint(monitor, checkpoint)
            checkpoints.append(checkpoint)
            if len(checkpoints) == 9:  # Six steps of the first stage and three of the second.
                raise KeyboardInterrupt

        path = tmp_path / "checkpoint"
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(CheckpointStore, "save_checkpoint", save_then_interrupt)
            patch.setattr("scoehr.training.job.time", SimpleNamespace(monotonic=count(step=60).__next__))
            Synthesizer(build_config(device, preset), quiet=True).fit(get_table(table_name), checkpoint=path)
        return path

    return interrupt_fit
