"""One rank of a world: process groups that answer to nccl and gloo, and open no socket."""

import functools
import inspect
import os
import pickle
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from trainprobe.gpu.device import collectives, parallel
from trainprobe.gpu.device.card import card
from trainprobe.records.world import World

# The devices that a group serves decide where its object collectives put their bytes.
_STAND_INS = {"standin": ["cuda"], "standin_with_cpu": ["cpu", "cuda"]}


def install() -> None:
    if not dist.is_available():
        return
    c10d: Any = dist.distributed_c10d
    for name, devices in _STAND_INS.items():
        dist.Backend.register_backend(name, _idle_backend, devices=devices)
    c10d._new_process_group_helper = _standing_in(c10d._new_process_group_helper)
    c10d.rendezvous = _rendezvous
    public: Any = dist
    public.is_nccl_available = lambda: True
    public.TCPStore = _LocalStore
    for name in ("broadcast_object_list", "scatter_object_list"):
        relay = _relayed(getattr(c10d, name))
        setattr(c10d, name, relay)
        setattr(public, name, relay)
    collectives.install()
    parallel.install()


def join(world: World) -> None:
    """Become `world.rank`, before the program starts."""
    card.world, card.count = world, world.nproc
    card.device = torch.device(card.kind, world.local_rank)
    card.has_chosen = world.nproc == 1
    os.environ.update(world.environment())
    os.environ.pop("TORCH_DIST_INIT_BARRIER", None)


def _idle_backend(store: Any, rank: int, size: int, timeout: Any) -> Any:
    """torch wants a backend in each group, although the collectives never reach it."""
    fake: Any = torch._C._distributed_c10d.FakeProcessGroup
    return getattr(fake, "_create_internal", fake)(rank, size)


_Store: Any = getattr(dist, "HashStore", None) or getattr(dist, "FileStore", object)


class _LocalStore(_Store):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if hasattr(dist, "HashStore"):
            super().__init__()
        else:  # Windows
            super().__init__(os.path.join(tempfile.mkdtemp(), "store"))


def _rendezvous(url: str, rank: int = -1, size: int = -1, **options: Any) -> Iterator[Any]:
    if min(rank, size) < 0 and not {"RANK", "WORLD_SIZE"} <= os.environ.keys():
        raise ValueError("init_process_group needs the environment variables RANK and WORLD_SIZE")
    rank = int(os.environ["RANK"]) if rank < 0 else rank
    yield _LocalStore(), rank, int(os.environ["WORLD_SIZE"]) if size < 0 else size


def _standing_in(create: Callable[..., Any]) -> Callable[..., Any]:
    c10d: Any = dist.distributed_c10d
    signature = inspect.signature(create)

    def create_stand_in(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        asked, size = given["backend"], given["group_size"]
        if not given["global_ranks_in_group"]:
            _check_world(size)
        config = c10d.BackendConfig(asked)
        serves = config.get_device_backend_map()
        eager = given.pop("device_id", None)  # with one, subgroups would be split off natively
        given["backend"] = dist.Backend("standin_with_cpu" if "cpu" in serves else "standin")
        group, store = create(**given)
        if isinstance(group, dist.ProcessGroup):
            c10d._world.pg_map[group] = (asked, store)
            c10d._world.pg_backend_config[group] = str(config)
            if eager is not None:
                collectives.connect(group.group_name, size)
        return group, store

    return create_stand_in


def _check_world(size: int) -> None:
    if size != card.world.size:
        raise card.refuse(
            f"it asks for a world of {size} ranks and was started as one of {card.world.size}; "
            f"pass --nproc {size}"
        )
    card.has_joined = True
    if size > 1:
        card.assume(
            "Collectives were answered as if every rank held the same shapes and values as the "
            "simulated one."
        )


def _relayed(collective: Callable[..., None]) -> Callable[..., None]:
    """Objects cannot be made up, so those that rank 0 sends are kept for the other ranks' runs."""
    signature = inspect.signature(collective)
    received: dict[str, int] = {}

    @functools.wraps(collective)
    def relay(*args: Any, **kwargs: Any) -> None:
        given = signature.bind(*args, **kwargs).arguments
        objects, group = next(iter(given.values())), given.get("group")
        source = given.get("src") or 0
        if given.get("group_src") is not None:
            source = dist.get_global_rank(group or dist.group.WORLD, given["group_src"])  # type: ignore[arg-type]
        line = f"{collective.__name__} {card.ledger.where()[0]}"
        if source == card.world.rank:
            collective(*args, **kwargs)
            if len(card.world.ranks) > 1:
                card.broadcasts.setdefault(line, []).append(pickle.dumps(objects))
        elif source == 0 and (sent := card.world.broadcasts.get(line)):
            received[line] = received.get(line, -1) + 1
            objects[:] = pickle.loads(sent[min(received[line], len(sent) - 1)])
        else:
            card.assume(f"Objects from rank {source} are unknown, so this rank kept its own.")

    return relay
