"""Sample rows in chunks. A chunk depends only on the seed and its index, not on the worker that generates it."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from scoehr.common.seeding import RandomStream, SampleSeed
from scoehr.models.base import GenerativeModel
from scoehr.models.noise import NoiseSource
from scoehr.sampling.batching import MICRO_BATCH_SIZE, get_batch_range, sample_in_micro_batches
from scoehr.sampling.conditional_model import ConditionalModel, get_conditional_model
from scoehr.sampling.rejection import MAX_REJECTION_ROUNDS, RejectionStatistics, sample_rows_with_rejection
from scoehr.serialization.artifact import ModelArtifact
from scoehr.training.process_group import resolve_local_device

CHUNK_ROW_COUNT = 8192

SampledChunk = tuple[pa.Table, RejectionStatistics]
MessageCallback = Callable[[str], None]
"""Receives a message for the user."""


@dataclass
class RowSampler:
    """Samples independent, unconditional rows, and is the base class of the other samplers.

    A sampler can be pickled and sent to a worker, which builds the model on first use.
    """

    artifact: ModelArtifact
    row_count: int
    seed: SampleSeed
    device: str
    max_chunk_row_count: int | None = field(default=None, kw_only=True)
    """A smaller chunk size than the default, for a root table whose rows have many descendants."""

    @property
    def chunk_row_count(self) -> int:
        return self.max_chunk_row_count or CHUNK_ROW_COUNT

    @property
    def chunk_count(self) -> int:
        return math.ceil(self.row_count / self.chunk_row_count)

    @property
    def local_device(self) -> torch.device:
        return resolve_local_device(self.device)

    @property
    def micro_batch_size(self) -> int:
        """The batch size of unguided sampling. An accelerator processes a whole chunk at once."""
        return MICRO_BATCH_SIZE if self.local_device.type == "cpu" else self.chunk_row_count

    @cached_property
    def model(self) -> GenerativeModel:
        return self.artifact.load_model().to(self.local_device)

    @property
    def conditional_model(self) -> ConditionalModel:
        return get_conditional_model(self.model)

    def describe_request(self) -> dict[str, Any]:
        """Describe everything that determines the rows, except the seed, the device and the artifact.

        The result is JSON-serializable, is the same in every process, and contains no value of an input table.
        """
        return {"sampler": "rows", "row_count": self.row_count, "chunk_row_count": self.chunk_row_count}

    @torch.inference_mode()
    def sample_chunk(self, chunk_index: int) -> SampledChunk:
        """Generate the chunk `chunk_index`.

        Call it with one torch thread: a parallel reduction can round differently, and so change a sampled token.
        """
        row_range = get_batch_range(range(self.row_count), self.chunk_row_count, chunk_index)
        return self._sample_row_range(row_range, chunk_index)

    def _sample_row_range(self, row_range: range, chunk_index: int) -> SampledChunk:
        """Generate the rows of one chunk. Each subclass overrides this method."""
        key = (RandomStream.ROWS, self.seed.value, chunk_index)

        def sample_candidates(candidate_count: int, round_index: int) -> tuple[np.ndarray, np.ndarray]:
            def sample_micro_batch(batch_range: range) -> tuple[torch.Tensor, torch.Tensor]:
                noise = NoiseSource((*key, round_index, batch_range.start), len(batch_range), device=self.local_device)
                return self.model.sample_rows(noise)

            return sample_in_micro_batches(sample_micro_batch, candidate_count, self.micro_batch_size)

        decoding_rng = NoiseSource((*key, MAX_REJECTION_ROUNDS), 0).rng  # no round has this index
        return sample_rows_with_rejection(
            self.artifact.metadata.codec, sample_candidates, row_range, self.row_count, decoding_rng, self.seed
        )

    def sample_chunk_single_threaded(self, chunk_index: int) -> SampledChunk:
        """Generate the chunk `chunk_index` in a worker process. It sets the process's torch thread count to 1."""
        torch.set_num_threads(1)
        return self.sample_chunk(chunk_index)

    def sample_chunks_locally(self, chunk_indices: range | None = None) -> Iterator[SampledChunk]:
        """Yield the chunks `chunk_indices`, or all chunks, in order.

        Chunks are generated concurrently on as many threads as torch would use, with a bounded prefetch.
        """
        thread_count = torch.get_num_threads()
        if chunk_indices is None:
            chunk_indices = range(self.chunk_count)
        if thread_count == 1:  # as on Ray workers, where each shard's new thread would retain its own heap
            yield from map(self.sample_chunk, chunk_indices)
            return
        self.model  # noqa: B018 (build it once, before the threads start)
        pending_chunks: deque[Future[SampledChunk]] = deque()
        try:
            with ThreadPoolExecutor(thread_count, initializer=torch.set_num_threads, initargs=(1,)) as pool:
                for chunk_index in chunk_indices:
                    pending_chunks.append(pool.submit(self.sample_chunk, chunk_index))
                    if len(pending_chunks) > thread_count:
                        yield pending_chunks.popleft().result()
                while pending_chunks:
                    yield pending_chunks.popleft().result()
        finally:
            torch.set_num_threads(thread_count)
