"""How long a collective occupies the link between GPUs.

It is a ring over the slowest link, in whichever of two ways is quicker, as NCCL chooses. Small
messages go at once, at half the rate. Large ones go at the full rate once a pipeline has filled.
The constants are fitted to published all-reduce rates within one machine; see docs/multi-gpu.md.
"""

from trainprobe.gpu.timing.rates import PCIE_3
from trainprobe.records.activity import Operator
from trainprobe.records.gpu import Gpu

LAUNCH_SECONDS = 2e-5

_EFFICIENCY = 0.75  # of a link's nominal rate
_SWITCH_EFFICIENCY = 0.6  # where the switch adds, and each rank sends its tensor only once
_ADDING_SWITCH = 450e9  # the rate of NVLink from Hopper on
_CHUNK_BYTES, _LONGEST_CHUNK = 2.2e6, 1e-5  # that fill the pipeline at each hop; seconds
_NETWORK_LATENCY = 1e-5
_LINK_LATENCY = 1e-5  # through the host, for a card whose file gives none
_TRIPS = {"all_reduce": 2, "barrier": 2, "wait": 0}  # round the ring; the others take one


def collective_seconds(call: Operator, gpu: Gpu) -> float:
    kind, nbytes, ranks, nodes = (call.arguments[k] for k in ("kind", "bytes", "ranks", "nodes"))
    rate, latency = _rate(call, gpu), gpu.link_latency_seconds or _LINK_LATENCY
    # A rank has its own share already, unless the whole tensor comes from or goes to one rank.
    share = 1 if kind in ("broadcast", "reduce") else (ranks - 1) / ranks
    moving, hops = share * nbytes / rate, ranks - nodes
    filling = max(min(_CHUNK_BYTES / rate, _LONGEST_CHUNK), latency)
    trip = min(hops * latency + 2 * moving, hops * filling + moving)
    return _TRIPS.get(kind, 1) * (trip + (nodes - 1) * _NETWORK_LATENCY)


def _rate(call: Operator, gpu: Gpu) -> float:
    """What NCCL's tests call the bus bandwidth."""
    ranks, nodes = call.arguments["ranks"], call.arguments["nodes"]
    link = gpu.link_bytes_per_second or PCIE_3
    if nodes > 1:
        network = call.arguments["network"]
        return _EFFICIENCY * (network if nodes == ranks else min(link, network))
    adds = call.arguments["kind"] == "all_reduce" and link >= _ADDING_SWITCH
    return link * max(_EFFICIENCY, adds * _SWITCH_EFFICIENCY * 2 * (ranks - 1) / ranks)
