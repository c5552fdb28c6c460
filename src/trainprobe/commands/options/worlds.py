"""The options --nproc, --nodes, --ranks and --network, checked."""

import os
import re

from trainprobe.errors import UsageError
from trainprobe.records.changes import Flag
from trainprobe.records.trial import Launcher, Target
from trainprobe.records.world import World
from trainprobe.units import Counts, parse_counts

_MOST_PER_NODE = 64
_MOST_RANKS = 1 << 17
_RATE = re.compile(r"(\d+\.?\d*) ?([MGT])(bps|bit/s|b/s|B/s)")


def make_worlds(
    nproc: Counts, nodes: int | str, ranks: Counts, network: str | None, simulated: bool
) -> list[World | None]:
    """One for each count in `nproc`. Without it, the one plain process."""
    machines, *more = parse_counts("--nodes", nodes, "2")
    if more:
        raise UsageError("--nodes takes one number. List several counts in --nproc instead.")
    if nproc is None:
        if machines > 1 or ranks is not None or network is not None:
            raise UsageError("--nodes, --ranks and --network need --nproc, as in --nproc 8.")
        return [None]
    counts = sorted(parse_counts("--nproc", nproc, "2,4,8"))
    if counts[-1] > _MOST_PER_NODE or counts[-1] * machines > _MOST_RANKS:
        raise UsageError(
            f"--nproc is the GPUs in one machine, up to {_MOST_PER_NODE}, and --nodes the "
            f"machines, up to {_MOST_RANKS:,} ranks in all. Try --nproc 8 --nodes 64."
        )
    if network is not None and machines == 1:
        raise UsageError("--network is the link between machines. Give --nodes too.")
    if not simulated:
        _check_real(machines, ranks, network)
    largest = counts[-1] * machines
    named = range(largest) if ranks == "all" else ranks or 0
    chosen = sorted(parse_counts("--ranks", named, "1,7", least=0))
    if chosen[-1] >= largest:
        raise UsageError(f"There is no rank {chosen[-1]}: they run from 0 to {largest - 1}.")
    rate = None if network is None else _rate(network)
    # Rank 0 always runs, since it sends the others their settings and often holds the most.
    return [
        World(count, machines, (0, *(rank for rank in chosen if 0 < rank < count * machines)), rate)
        for count in counts
    ]


def launched_counts(
    launcher: Launcher | None, nproc: Counts, nodes: int | str, cards: int
) -> tuple[Counts, int | str]:
    """--nproc and --nodes, as the typed launcher sets them on a machine with so many cards."""
    if launcher is None:
        return nproc, nodes
    for flag, given, typed in (
        ("--nproc", nproc, launcher.nproc),
        ("--nodes", None if str(nodes) == "1" else nodes, launcher.nodes),
    ):
        if given is not None and typed and [*parse_counts(flag, given, "2")] != [typed]:
            name = launcher.words[0]
            raise UsageError(f"{flag} is {given}, but {name} is set to {typed}. Give only one.")
    count = nproc or launcher.nproc or cards
    if count == 1 and launcher.nodes == 1 and not launcher.ranked:
        return None, 1
    return count, launcher.nodes


def parallel_target(target: Target, has_ranks: bool) -> Target:
    """A job on several ranks uses DDP, unless it says otherwise."""
    chosen = target.has_flag("--parallel")
    if target.kind != "job" or chosen == has_ranks:
        return target
    if chosen:
        raise UsageError("--parallel needs the number of GPUs: put --nproc N before the target.")
    return Flag("--parallel", "ddp").edit(target)


def _rate(text: str) -> float:
    match = _RATE.fullmatch(str(text).strip())
    if match is None or not float(match[1]):
        raise UsageError(f"{text!r} is not a bandwidth. Write it like 400Gbps or 50GB/s.")
    rate = float(match[1]) * 1000 ** (2 + "MGT".index(match[2]))
    return rate if match[3] == "B/s" else rate / 8


def _check_real(nodes: int, ranks: Counts, network: str | None) -> None:
    if ranks is not None or network is not None:
        raise UsageError("--ranks and --network are for --gpu. On a real device every rank runs.")
    if nodes > 1 and ("MASTER_ADDR" not in os.environ or node_rank() is None):
        raise UsageError(
            "To measure on several machines, start trainprobe once on each, with MASTER_ADDR and "
            "NODE_RANK set (srun sets the second). To simulate them, use --gpu."
        )


def node_rank() -> int | None:
    text = os.environ.get("NODE_RANK") or os.environ.get("SLURM_NODEID", "")
    return int(text) if text.isdecimal() else None
