"""The interface through which lower layers run tasks without knowing where. `scoehr.execution` implements it."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, Protocol

from scoehr.common.storage import PathOrUri

type DeviceName = Literal["auto", "cpu", "cuda"]

type MapFunction = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]
"""The built-in `map`, or a function like it that runs the calls elsewhere and preserves their order."""


class TaskExecutor(Protocol):
    """Runs independent tasks in this process or on Ray. Results do not depend on the implementation."""

    @property
    def worker_count(self) -> int:
        """The number of model tasks that run concurrently."""

    @property
    def worker_device(self) -> DeviceName:
        """The device on which a model task must run its model."""

    def map_tasks[Item, Result](self, function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Yield `function(item)` for each of `items`, in order. The calls need only a CPU."""

    def map_model_tasks[Item, Result](
        self, function: Callable[[Item], Result], items: Iterable[Item]
    ) -> Iterator[Result]:
        """Yield `function(item)` for each of `items`, in order, from workers that have `worker_device`.

        Each worker keeps one copy of `function`, so a model that it caches is loaded once per worker.
        """

    def check_shared_path(self, location: PathOrUri, display_name: PathOrUri | None = None) -> None:
        """Raise unless every worker can see the existing path `location`, which errors call `display_name`."""
