"""Read a table in blocks, so that memory use does not depend on its row count."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, reduce
from itertools import batched, chain
from operator import add
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
from pyarrow.fs import FileType

from scoehr.common.errors import ScoehrError
from scoehr.common.executor import MapFunction
from scoehr.common.storage import resolve_filesystem
from scoehr.io import parquet
from scoehr.io.dataframes import sanitize_table
from scoehr.io.loading import DEFAULT_READ_OPTIONS, ReadOptions, TableSource, load_table

BLOCK_ROW_COUNT = 16_384
MAX_TASK_COUNT = 16


STREAMING_ROW_THRESHOLD = 100_000
"""A Parquet table of more rows is read where the work runs, so every worker must be able to see its path."""


def open_large_parquet_dataset(data: TableSource) -> ds.Dataset | None:
    """Return `data` as an Arrow dataset if it is the path of a large Parquet table, and otherwise None."""
    if isinstance(data, str | Path):
        files, path = resolve_filesystem(data)
        with suppress(ScoehrError, pa.ArrowException, OSError):  # `read_table` will say what is wrong with it
            if files.get_file_info(path).type == FileType.Directory:
                dataset = parquet.open_parquet_dataset(files, path)
            else:
                dataset = ds.dataset(path, filesystem=files, format="parquet")
            return dataset if dataset.count_rows() > STREAMING_ROW_THRESHOLD else None
    return None


@dataclass(frozen=True)
class TablePartition:
    """Rows in memory, or one row group of a Parquet file."""

    row_offset: int
    source: pa.Table | ds.ParquetFileFragment

    def __reduce__(self) -> tuple:
        """A slice would carry its whole table's buffers to a worker, so it travels as a copy."""
        source = self.source
        return TablePartition, (
            self.row_offset,
            source.take(np.arange(len(source))) if isinstance(source, pa.Table) else source,
        )

    def iterate_tables(self) -> Iterator[pa.Table]:
        if isinstance(self.source, pa.Table):
            yield self.source
            return
        # Not a dataset's scanner, which reads ahead of a slow consumer without limit.
        with self.source.open() as stream:
            file = pq.ParquetFile(stream, buffer_size=1 << 16, pre_buffer=False)
            for batch in file.iter_batches(BLOCK_ROW_COUNT, [self.source.row_groups[0].id], use_threads=False):
                for name, value in ds.get_partition_keys(self.source.partition_expression).items():
                    batch = (
                        batch if name in batch.column_names else batch.append_column(name, pa.repeat(value, len(batch)))
                    )
                yield sanitize_table(pa.Table.from_batches([batch]))


@dataclass(frozen=True)
class PartitionedTable:
    """A table as partitions that can be read independently."""

    partitions: list[TablePartition]
    column_names: list[str]
    row_count: int

    @classmethod
    def from_data(cls, data: TableSource, options: ReadOptions = DEFAULT_READ_OPTIONS) -> Self:
        """Partition `data`: lazily by row group if it is a large Parquet table, or else loaded with `options`."""
        if dataset := open_large_parquet_dataset(data):
            row_groups = [group for file in dataset.get_fragments() for group in file.split_by_row_group()]
            offsets = np.cumsum([0, *(group.row_groups[0].num_rows for group in row_groups)]).tolist()
            return cls(list(map(TablePartition, offsets, row_groups)), dataset.schema.names, offsets[-1])
        table = load_table(data, options)
        partitions = [
            TablePartition(offset, table.slice(offset, BLOCK_ROW_COUNT))
            for offset in range(0, len(table), BLOCK_ROW_COUNT)
        ]
        return cls(partitions, table.column_names, len(table))

    def reduce_blocks[Result](
        self,
        function: Callable[[pa.Table, int], Result],
        mapper: MapFunction,
        combine: Callable[[Result, Result], Result] = add,
    ) -> Result:
        """Apply `function` to every block and combine the results in row order.

        Block and task boundaries do not depend on `mapper`, so neither does the result.

        Args:
            function: Receives a block and the index of its first row in the whole table.
            mapper: Runs the tasks.
            combine: Merges the results of two adjacent row ranges.
        """
        partitions_per_task = math.ceil(len(self.partitions) / MAX_TASK_COUNT)
        tasks = batched(self.partitions, partitions_per_task)
        results = mapper(partial(_reduce_partitions, function, combine), tasks)
        return reduce(combine, chain.from_iterable(results))


def _reduce_partitions[Result](
    function: Callable[[pa.Table, int], Result],
    combine: Callable[[Result, Result], Result],
    partitions: Iterable[TablePartition],
) -> list[Result]:
    """Return the combined result of `partitions` in a list, which is empty if they have no rows."""
    total: list[Result] = []
    for partition in partitions:
        row_offset = partition.row_offset
        for table in partition.iterate_tables():
            total = [reduce(combine, [*total, function(table, row_offset)])]
            row_offset += len(table)
    return total
