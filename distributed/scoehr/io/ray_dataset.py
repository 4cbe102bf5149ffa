"""Read a `ray.data.Dataset` through its own methods, without importing Ray."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from scoehr.common.errors import ScoehrError
from scoehr.common.storage import PathOrUri, create_scratch_directory, resolve_filesystem

_BATCH_ROW_COUNT = 65_536


def is_ray_dataset(data: object) -> bool:
    """Return whether `data` is a `ray.data.Dataset`. The caller who made one has imported Ray Data already."""
    ray_data = sys.modules.get("ray.data")
    return ray_data is not None and isinstance(data, ray_data.Dataset)


def collect_ray_dataset(dataset: Any) -> pa.Table:
    """Execute `dataset` and return its rows, in order, as one table."""
    return _concatenate_batches(list(_iterate_batches(dataset)))


@contextmanager
def spill_ray_dataset(data: Any, max_cell_count: int, scratch_directory: PathOrUri | None = None) -> Iterator[Any]:
    """Yield `data` in a form that can be read several times. A Ray dataset is executed once.

    Args:
        data: Any table source. Only a Ray dataset is converted.
        max_cell_count: A dataset with at most this many cells becomes an Arrow table. A larger one becomes a
            private directory of Parquet files, which is removed on exit.
        scratch_directory: The path of that directory, or None for a temporary one.
    """
    if not is_ray_dataset(data):
        yield data
        return
    batches = _iterate_batches(data)
    buffered_batches = []
    cell_count = 0
    for batch in batches:
        buffered_batches.append(batch)
        cell_count += batch.num_rows * batch.num_columns
        if cell_count > max_cell_count:
            break
    else:
        yield _concatenate_batches(buffered_batches)
        return
    with create_scratch_directory(scratch_directory) as directory:
        filesystem, path = resolve_filesystem(directory)
        remaining_batches = chain(_drain_list(buffered_batches), batches)
        for index, batch in enumerate(remaining_batches):
            pq.write_table(batch, f"{path}/part-{index:06}.parquet", filesystem=filesystem)
        yield directory


def _drain_list(batches: list[pa.Table]) -> Iterator[pa.Table]:
    """Yield the batches in order, releasing each one's memory."""
    while batches:
        yield batches.pop(0)


def _iterate_batches(dataset: Any) -> Iterator[pa.Table]:
    # The row order determines splits and batches, so a seed is reproducible only if Ray Data preserves it.
    options = dataset.context.execution_options
    was_ordered = options.preserve_order
    options.preserve_order = True
    try:
        yield from dataset.iter_batches(batch_size=_BATCH_ROW_COUNT, batch_format="pyarrow")
    finally:
        options.preserve_order = was_ordered


def _concatenate_batches(batches: list[pa.Table]) -> pa.Table:
    if not batches:
        raise ScoehrError("The Ray dataset has no rows.")
    return pa.concat_tables(batches, promote_options="permissive")  # a block's all-null column has the null type
