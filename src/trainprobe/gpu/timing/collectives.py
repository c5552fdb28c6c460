"""How long a collective occupies the link between GPUs.

This is the textbook ring: a latency for each hop, and the bytes over the slowest link. Nothing
here has been checked against a measurement.
"""

from trainprobe.records.activity import Operator
from trainprobe.records.gpu import Gpu

LAUNCH_SECONDS = 2e-5

_EFFICIENCY = 0.75  # of a link's nominal rate
_NETWORK_LATENCY = 1e-5
# For cards whose file gives no link: PCIe 3.0 through the host.
_LINK_BYTES_PER_SECOND = 15.75e9
_LINK_LATENCY = 1e-5
_TRIPS = {"all_reduce": 2, "barrier": 2, "wait": 0}  # round the ring; the others take one


def collective_seconds(call: Operator, gpu: Gpu) -> float:
    kind, nbytes, ranks, nodes = (call.arguments[k] for k in ("kind", "bytes", "ranks", "nodes"))
    rate = gpu.link_bytes_per_second or _LINK_BYTES_PER_SECOND
    if nodes > 1:
        network = call.arguments["network"]
        rate = network if nodes == ranks else min(rate, network)
    hops = (ranks - nodes) * (gpu.link_latency_seconds or _LINK_LATENCY)
    hops += (nodes - 1) * _NETWORK_LATENCY
    # A rank has its own share already, unless the whole tensor comes from or goes to one rank.
    share = 1 if kind in ("broadcast", "reduce") else (ranks - 1) / ranks
    return _TRIPS.get(kind, 1) * (hops + share * nbytes / (rate * _EFFICIENCY))
