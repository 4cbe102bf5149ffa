"""Aggregate the synthetic table block by block, so that memory use does not depend on its row count."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from scoehr.common.executor import MapFunction
from scoehr.io.partitions import PartitionedTable
from scoehr.metrics.data.encoded_table import EncodedTable


@dataclass(frozen=True)
class RowBlock:
    """Consecutive rows of the synthetic table, in raw and encoded form."""

    row_offset: int
    """The index of the block's first row in the whole table."""
    table: pa.Table
    encoded_table: EncodedTable


type BlockAggregator = Callable[[RowBlock], Any]
"""Returns a summary of one block. The summaries of two blocks are merged with `+`."""

type BlockAggregates = dict[str, Any]
"""The merged summary of each aggregator, by the aggregator's name."""

type BlockEncoder = Callable[[pa.Table, int], EncodedTable]
"""Encodes a block, given the index of its first row."""


def aggregate_blocks(
    source: PartitionedTable, encoder: BlockEncoder, aggregators: Mapping[str, BlockAggregator], mapper: MapFunction
) -> BlockAggregates:
    """Return each aggregator's summary of the whole table, from one pass over `source`.

    Args:
        source: The synthetic table.
        encoder: Encodes a block, given the index of its first row.
        aggregators: The summaries to compute, by name.
        mapper: Runs the tasks.
    """
    return source.reduce_blocks(partial(_aggregate_block, encoder, aggregators), mapper, _merge_aggregates)


def select_block_rows(row_indices: np.ndarray, block: RowBlock) -> list[EncodedTable]:
    """Return the rows of `block` whose index in the whole table is among `row_indices`."""
    is_in_block = (row_indices >= block.row_offset) & (row_indices < block.row_offset + len(block.encoded_table))
    return [block.encoded_table.take_rows(row_indices[is_in_block] - block.row_offset)]


def _aggregate_block(
    encoder: BlockEncoder, aggregators: Mapping[str, BlockAggregator], table: pa.Table, row_offset: int
) -> BlockAggregates:
    block = RowBlock(row_offset, table, encoder(table, row_offset))
    return {name: aggregate(block) for name, aggregate in aggregators.items()}


def _merge_aggregates(first: BlockAggregates, second: BlockAggregates) -> BlockAggregates:
    return {name: first[name] + second[name] for name in first}
