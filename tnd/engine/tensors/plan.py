"""What a fit will do, worked out from shapes alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from tnd.budget import BESIDE_THE_BUDGET
from tnd.engine.passes import PassSpec
from tnd.engine.tensors.schedule import require_room
from tnd.engine.tensors.source import Source
from tnd.kernels.boxes import Shape


@dataclass(frozen=True)
class Plan:
    route: str
    shape: Shape
    block: Shape
    #: Whether the data is read once and kept, and not streamed.
    kept: bool
    #: Full reads on complete data with a clear low-rank part. A flat spectrum takes more.
    expected_passes: int
    driver_bytes: int
    #: None without a cluster.
    worker_bytes: int | None
    #: What they would add, since only a read can tell if there are any. None where there can be none.
    if_cells_are_missing: str | None = None

    @classmethod
    def make(cls, source: Source, route: str, specs: Sequence[PassSpec], passes: int) -> Self:
        """The plan for passes with these specs; work that cannot fit is refused."""
        schedules = [source.schedule(spec) for spec in specs]
        for schedule in schedules:
            require_room(schedule)
        on_cluster = source.resources.client is not None
        return cls(
            route,
            source.shape,
            schedules[0].block,
            source.is_kept,
            1 if source.is_kept else passes,
            max(source.executor.cache.loading_bytes, *(schedule.driver_bytes for schedule in schedules)),
            max(schedule.worker_bytes for schedule in schedules) if on_cluster else None,
        )

    def summary(self) -> dict[str, Any]:
        facts = {name: value for name, value in vars(self).items() if value is not None}
        return facts | {"not_counted": BESIDE_THE_BUDGET}
