"""The processes of a distributed run."""

from collections.abc import Mapping
from dataclasses import dataclass, field

# An Operator whose arguments are kind, bytes (of the whole tensor), ranks, nodes, network (the
# group's share of it, in bytes per second) and overlaps.
COLLECTIVE = "trainprobe::collective"

DEFAULT_NETWORK = 100e9 / 8

Broadcasts = Mapping[str, list[bytes]]  # pickled objects in order, by the line that sent them


@dataclass(frozen=True)
class World:
    """What torchrun would start: `nproc` ranks on each of `nodes` machines."""

    nproc: int = 1
    nodes: int = 1
    ranks: tuple[int, ...] = (0,)  # those to simulate
    network_bytes_per_second: float | None = None  # between nodes, for each node
    rank: int = 0  # the one that a worker plays
    broadcasts: Broadcasts = field(default_factory=dict, compare=False)  # from rank 0's run

    @property
    def size(self) -> int:
        return self.nproc * self.nodes

    @property
    def local_rank(self) -> int:
        return self.rank % self.nproc

    def environment(self) -> dict[str, str]:
        """The variables that torchrun gives this rank."""
        variables = {
            "RANK": self.rank,
            "LOCAL_RANK": self.local_rank,
            "GROUP_RANK": self.rank // self.nproc,
            "ROLE_RANK": self.rank,
            "ROLE_NAME": "default",
            "WORLD_SIZE": self.size,
            "LOCAL_WORLD_SIZE": self.nproc,
            "GROUP_WORLD_SIZE": self.nodes,
            "ROLE_WORLD_SIZE": self.size,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": 29500,
            "TORCHELASTIC_RUN_ID": "none",
            "TORCHELASTIC_RESTART_COUNT": 0,
            "TORCHELASTIC_MAX_RESTARTS": 0,
        }
        return {name: str(value) for name, value in variables.items()}
