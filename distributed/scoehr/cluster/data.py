"""Run independent tasks on Ray Data: stateless ones in a task pool, and those that load a model in an actor pool."""

import logging
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from typing import Any

import pyarrow as pa
import ray
from ray import cloudpickle
from ray.data import ActorPoolStrategy, Dataset, TaskPoolStrategy
from ray.exceptions import NodeDiedError, ObjectLostError, OutOfMemoryError, RayActorError, WorkerCrashedError

from scoehr.cluster.autoscaling import WorkerPlacement
from scoehr.common.errors import ScoehrError, describe_exception

MAX_TASK_RETRIES = 3
"""Ray's default is unlimited, so a task that always kills its worker would never end."""

_WORKER_DEATH_ERRORS = (WorkerCrashedError, RayActorError, OutOfMemoryError, NodeDiedError, ObjectLostError)
_WORKER_DEATH_MESSAGE = f"Ray's workers died {MAX_TASK_RETRIES + 1} times on the same task. Check their memory."

type TableTask = Callable[[int], pa.Table]
"""Returns the output of the task with the given index."""


def create_actor_pool_dataset(
    task: TableTask, task_count: int, placement: WorkerPlacement, restart_actors: bool = True
) -> Dataset:
    """Return the lazy dataset of all tasks' tables, in order, from actors that each keep one copy of `task`.

    Args:
        task: Computes one table.
        task_count: The number of tables.
        placement: The maximum number of actors, and their resources.
        restart_actors: Whether Ray restarts a dead actor and retries its task. Otherwise the dataset fails.
    """
    pool_size = min(placement.worker_count, task_count)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")  # no named parameter limits retries yet
        return _create_index_dataset(task_count).map_batches(
            _TaskActor,
            fn_constructor_args=[task],
            batch_size=1,
            batch_format="pyarrow",
            # The pool starts working with its first actor, without waiting for the others.
            compute=ActorPoolStrategy(
                min_size=1, initial_size=pool_size, max_size=pool_size, max_tasks_in_flight_per_actor=1
            ),
            num_cpus=1,
            num_gpus=1 if placement.use_gpus else None,
            max_restarts=-1 if restart_actors else 0,
            max_task_retries=MAX_TASK_RETRIES if restart_actors else 0,
        )


def map_on_actor_pool[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], placement: WorkerPlacement
) -> Iterator[Result]:
    """Yield `function(item)` for each of `items`, in order, from the actors of `placement`."""
    item_refs = [ray.put(item) for item in items]
    failure_count = 0
    # A new pool takes over if a worker dies. With restartable actors, Ray would print an error message for every pool.
    while item_refs:
        task = partial(_run_serialized_task, function, list(item_refs))
        try:
            for result in _iterate_results(create_actor_pool_dataset(task, len(item_refs), placement, False)):
                failure_count = 0
                del item_refs[0]
                yield result
        except _WORKER_DEATH_ERRORS as error:
            failure_count += 1
            if failure_count > MAX_TASK_RETRIES:
                raise ScoehrError(_WORKER_DEATH_MESSAGE) from error


def map_on_task_pool[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], max_concurrency: int | None
) -> Iterator[Result]:
    """Yield `function(item)` for each of `items`, in order, from at most `max_concurrency` CPU tasks at a time.

    Successive calls reuse Ray's worker processes, so they do not pay an actor's start-up time.
    """
    item_refs = [ray.put(item) for item in items]
    if not item_refs:
        return
    function_ref = ray.put(function)

    def run_batch(batch: pa.Table) -> pa.Table:
        return _run_serialized_task(_get_cached_function(function_ref), item_refs, batch["index"][0].as_py())

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")
        dataset = _create_index_dataset(len(item_refs)).map_batches(
            run_batch,
            batch_size=1,
            batch_format="pyarrow",
            compute=TaskPoolStrategy(size=max_concurrency),
            num_cpus=1,
            max_retries=MAX_TASK_RETRIES,
        )
    try:
        yield from _iterate_results(dataset)
    except _WORKER_DEATH_ERRORS as error:
        raise ScoehrError(_WORKER_DEATH_MESSAGE) from error


class _TaskActor:
    def __init__(self, task: TableTask) -> None:
        self._task = task

    def __call__(self, batch: pa.Table) -> pa.Table:
        return self._task(batch["index"][0].as_py())


def _create_index_dataset(task_count: int) -> Dataset:
    """Return one block per task index. Unlike `ray.data.range` it needs no CPU, all of which actors may hold."""
    dataset = ray.data.from_items([{"index": index} for index in range(task_count)], override_num_blocks=task_count)
    dataset.context.execution_options.preserve_order = True
    return dataset


@lru_cache(maxsize=1)
def _get_cached_function(function_ref: ray.ObjectRef) -> Callable[[Any], Any]:
    """Deserialize a function once per worker process. It may hold the encoded real tables."""
    return ray.get(function_ref)


def _run_serialized_task(function: Callable[[Any], Any], item_refs: list[ray.ObjectRef], index: int) -> pa.Table:
    """Return a task's result or exception, pickled in a table of one cell.

    Ray Data would unify the dictionaries of result tables, and log an exception's message, which may quote a cell.
    """
    try:
        outcome = function(ray.get(item_refs[index]))
    except (ScoehrError, OSError, MemoryError) as error:
        outcome = error
    except Exception as error:
        outcome = ScoehrError(f"A Ray worker failed: {describe_exception(error)}")
    return pa.table({"outcome": pa.array([cloudpickle.dumps(outcome)], pa.large_binary())})


def _iterate_results(dataset: Dataset) -> Iterator[Any]:
    dataset.context.enable_progress_bars = False
    dataset.context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    warnings.filterwarnings("ignore", "The maximum number of concurrent tasks|The minimum number of concurrent actors")
    for batch in dataset.iter_batches(batch_size=None, batch_format="pyarrow"):
        for cell in batch["outcome"]:
            outcome = cloudpickle.loads(cell.as_buffer())
            if isinstance(outcome, Exception):
                raise outcome
            yield outcome
