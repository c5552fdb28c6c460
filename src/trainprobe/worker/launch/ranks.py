"""Programs that start their own ranks, when trainprobe has started them already."""

from collections.abc import Callable
from typing import Any

import torch.multiprocessing

from trainprobe.errors import UsageError
from trainprobe.records.world import World


def spawn_in_place(world: World | None) -> None:
    """Make torch.multiprocessing.spawn run this rank's share here, where it is watched."""

    def spawn(
        fn: Callable[..., Any], args: Any = (), nprocs: int = 1, *more: Any, **rest: Any
    ) -> Any:
        if nprocs != (world.nproc if world else 1):
            raise UsageError(f"The program spawns {nprocs} processes. Pass --nproc {nprocs}.")
        fn(world.local_rank if world else 0, *args)
        return None if rest.get("join", more[0] if more else True) else _Joined()

    torch.multiprocessing.spawn = torch.multiprocessing.start_processes = spawn


class _Joined:
    def join(self, *args: Any, **kwargs: Any) -> bool:
        return True

    def pids(self) -> list[int]:
        return []
