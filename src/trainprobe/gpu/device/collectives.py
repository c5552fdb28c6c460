"""The collectives of torch.distributed, answered as if every rank held what this one holds.

They replace c10d's operators, so C++ callers such as DDP's reducer get them too. Results are
written with ordinary operators, which keeps large ones lazy.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from trainprobe.gpu.device import backend, values
from trainprobe.gpu.device.card import card
from trainprobe.gpu.device.tensors import BLANK, buffer_of, is_virtual
from trainprobe.gpu.nested import leaves
from trainprobe.gpu.operators.registry import Arguments
from trainprobe.records.world import COLLECTIVE, DEFAULT_NETWORK
from trainprobe.units import format_size

NCCL_BYTES = 512 << 20  # for each communicator

Tensor = torch.Tensor

_connected: set[str] = set()


def install() -> None:
    for name, (kind, fill) in _COLLECTIVES.items():
        if op := backend.find(f"c10d::{name}"):
            backend.implement(f"c10d::{name}", _kernel(op, kind, fill), "CPU", backend.KEY)
    for name in ("send", "recv_", "recv_any_source_"):
        backend.implement(f"c10d::{name}", _refuse_messages, "CPU", backend.KEY)
    _watch_waits()
    _wait_after_backward()


def connect(name: str, size: int) -> None:
    """Count the memory that NCCL takes from the driver for a new communicator."""
    if size == 1 or name in _connected:
        return
    _connected.add(name)
    card.ledger.take_outside(NCCL_BYTES)
    card.estimated_bytes = max(card.estimated_bytes, 2 * NCCL_BYTES * len(_connected))
    card.assume(
        f"NCCL is taken to hold {format_size(NCCL_BYTES)} for each process group in use, counted "
        "with the context. Its real size is not published, so the range allows for twice that."
    )


def _kernel(op: backend.Op, kind: str, fill: Callable[[Arguments], Any]) -> Callable[..., Any]:
    names = [argument.name for argument in op._schema.arguments]
    returns = len(op._schema.returns)

    def kernel(*args: Any) -> Any:
        named = dict(zip(names, args, strict=False))
        group = dist.ProcessGroup.unbox(named["process_group"])
        # Each operator lists its results first, and its inputs next if they are apart.
        results, sent = leaves(Tensor, args[0]), leaves(Tensor, args[1])
        on_device = any(map(is_virtual, results + sent))
        if not on_device and kind != "barrier" and torch.device("cpu") not in group._device_types:
            raise RuntimeError("No backend type associated with device type cpu")
        named |= {"out": args[0], "in": args[1], "size": group.size(), "rank": group.rank()}
        with _unrecorded():
            fill(named)
        if on_device:
            connect(group.group_name, group.size())
            nbytes = max(sum(tensor.nbytes for tensor in side) for side in (results, sent))
            _record(kind, nbytes, group, named.get("async_op", True))
        work = _finished(results)
        return (None, work, (args[0], work))[returns]

    return kernel


@contextmanager
def _unrecorded() -> Iterator[None]:
    """The operators that write a result are not ones that the GPU would run."""
    before = len(card.sequence)
    with torch.no_grad(), torch._C._AutoDispatchBelowADInplaceOrView():
        yield
    del card.sequence[before:]


def _finished(results: list[Tensor]) -> Any:
    future: Any = torch.futures.Future()
    future.set_result(results)
    return torch._C._distributed_c10d._create_work_from_future(future).boxed()


def _record(kind: str, nbytes: int, group: Any, is_async: bool) -> None:
    if group.size() == 1:
        return
    # DDP broadcasts its buffers from C++, and waits for them there.
    overlaps = bool(card.thread.stream) or (is_async and kind not in ("broadcast", "barrier"))
    ranks = dist.get_process_group_ranks(group)
    nodes = len({rank // card.world.nproc for rank in ranks})
    _append(kind, nbytes, len(ranks), nodes, overlaps)


def _append(kind: str, nbytes: int, ranks: int, nodes: int, overlaps: bool) -> None:
    # A group with only some of a machine's ranks shares its network with the groups beside it.
    world = card.world
    network = (world.network_bytes_per_second or DEFAULT_NETWORK) * ranks / nodes / world.nproc
    arguments = {"kind": kind, "bytes": nbytes, "ranks": ranks, "nodes": nodes}
    card.note(COLLECTIVE, **arguments, network=network, overlaps=overlaps)


def _watch_waits() -> None:
    """A collective that is waited for at once overlaps with nothing."""
    wait, wait_tensor = dist.Work.wait, backend.find("_c10d_functional::wait_tensor")

    def waited() -> None:
        last = card.operators[card.sequence[-1]] if card.sequence else None
        if last and last.name == COLLECTIVE and not card.thread.stream:
            card.sequence.pop()
            card.note(COLLECTIVE, **last.arguments | {"overlaps": False})

    def wait_for_work(*args: Any, **kwargs: Any) -> Any:
        waited()
        return wait(*args, **kwargs)

    def wait_for_tensor(tensor: Tensor) -> Tensor:
        waited()
        return backend.on_cpu_kernel(wait_tensor, tensor)

    dist.Work.wait = wait_for_work  # type: ignore[method-assign]
    backend.implement("_c10d_functional::wait_tensor", wait_for_tensor, backend.KEY)


def _wait_after_backward() -> None:
    """The optimizer needs the gradients that are still on their way."""
    run = torch.autograd._engine_run_backward

    def run_and_wait(*args: Any, **kwargs: Any) -> Any:
        result = run(*args, **kwargs)
        if _connected and not card.thread.in_backward:
            _append("wait", 0, 1, 1, overlaps=False)
        return result

    torch.autograd._engine_run_backward = run_and_wait


def _refuse_messages(*args: Any) -> Any:
    raise card.refuse(
        "its ranks send tensors to each other, as pipeline stages do, so one rank cannot be run "
        "without the others"
    )


def _reduce(tensor: Tensor, a: Arguments) -> None:
    """Minima, maxima and means of equal values are those values."""
    operations: Any = dist.ReduceOp
    operation = a["reduce_op"].op()
    if tensor.dtype == torch.bool:
        return
    if operation == int(operations.SUM):
        tensor.mul_(a["size"])
    elif operation == int(operations.PRODUCT):
        tensor.pow_(a["size"])


def _all_reduce(a: Arguments) -> None:
    for tensor in a["out"]:
        _reduce(tensor, a)
        is_bucket = card.thread.in_backward and tensor.dim() == 1 and is_virtual(tensor)
        if is_bucket and (held := buffer_of(tensor).held):
            held[1].role = "gradients"


def _unknown(tensors: Iterable[Tensor]) -> None:
    """Another rank sent these. This rank's own values stand in, if it has any."""
    for tensor in tensors:
        if is_virtual(tensor) and buffer_of(tensor).node is BLANK:
            values.forget(tensor)


def _copy(target: Tensor, source: Tensor) -> None:
    if target.shape == source.shape:
        target.copy_(source)
    elif target.numel() == source.numel() and source.is_contiguous():
        target.copy_(source.view(target.shape))
    else:
        _unknown([target])


def _gather_into_lists(a: Arguments) -> None:
    for targets, source in zip(a["out"], a["in"], strict=False):
        for target in targets:
            _copy(target, source)


def _gather_into_tensors(a: Arguments) -> None:
    for target, source in zip(leaves(Tensor, a["out"]), leaves(Tensor, a["in"]), strict=True):
        if target.numel() != source.numel() * a["size"]:
            if "root_rank" in a and a["root_rank"] != a["rank"]:
                continue
            raise ValueError("output tensor size must be equal to world_size times input size")
        if source.numel():
            rows, rank = target.view(a["size"], -1), a["rank"]
            is_in_place = target.untyped_storage() is source.untyped_storage()
            for others in (rows[:rank], rows[rank + 1 :]) if is_in_place else (rows,):
                others.copy_(source.reshape(1, -1))


def _scatter_lists(a: Arguments) -> None:
    _unknown(a["out"])
    for target, sources in zip(a["out"], a["in"], strict=False):
        _copy(target, sources[a["rank"]])
        if "reduce_op" in a:
            _reduce(target, a)


def _scatter_tensors(a: Arguments) -> None:
    for target, source in zip(leaves(Tensor, a["out"]), leaves(Tensor, a["in"]), strict=True):
        if source.numel() != target.numel() * a["size"]:
            raise ValueError("input tensor must be the same size as output size times world size")
        if target.numel():
            _copy(target, source.reshape(a["size"], -1)[a["rank"]])
            _reduce(target, a)


def _exchange(a: Arguments) -> None:
    """Each rank is taken to get back as much as it sent, which keeps routed tokens balanced."""
    for target, source in zip(leaves(Tensor, a["out"]), leaves(Tensor, a["in"]), strict=True):
        _copy(target, source)
    card.assume("In all-to-all exchanges, each rank is taken to receive what it sent.")


_COLLECTIVES: dict[str, tuple[str, Callable[[Arguments], Any]]] = {
    "allreduce_": ("all_reduce", _all_reduce),
    "allreduce_coalesced_": ("all_reduce", _all_reduce),
    "reduce_": ("reduce", _all_reduce),
    "broadcast_": ("broadcast", lambda a: _unknown(a["out"])),
    "allgather_": ("all_gather", _gather_into_lists),
    "allgather_coalesced_": ("all_gather", lambda a: _unknown(leaves(Tensor, a["out"]))),
    "_allgather_base_": ("all_gather", _gather_into_tensors),
    "allgather_into_tensor_coalesced_": ("all_gather", _gather_into_tensors),
    "gather_": ("gather", _gather_into_lists),
    "gather_into_tensor_": ("gather", _gather_into_tensors),
    "scatter_": ("scatter", _scatter_lists),
    "reduce_scatter_": ("reduce_scatter", _scatter_lists),
    "_reduce_scatter_base_": ("reduce_scatter", _scatter_tensors),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter", _scatter_tensors),
    "alltoall_": ("all_to_all", _exchange),
    "alltoall_base_": ("all_to_all", _exchange),
    "barrier": ("barrier", lambda a: None),
    "monitored_barrier_": ("barrier", lambda a: None),
}
