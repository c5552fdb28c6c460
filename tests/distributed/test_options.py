import pytest

from trainprobe.commands.options.setup import Where, make_target
from trainprobe.errors import UsageError
from trainprobe.gpu.catalogue.cards import find_gpus
from trainprobe.gpu.timing.collectives import collective_seconds
from trainprobe.records.activity import Operator
from trainprobe.records.world import COLLECTIVE
from trainprobe.runner.environment import visible_gpus

JOB = "torchvision:resnet18"


def worlds(**options):
    return [trial.world for trial in Where(gpu="t4", **options).trials(make_target(JOB))]


def test_each_count_gets_the_ranks_that_it_has():
    found = worlds(nproc="8, 2", nodes=2, ranks=[3, 9], network="400Gbps")
    assert [(world.size, world.ranks) for world in found] == [(4, (0, 3)), (16, (0, 3, 9))]
    assert found[0].network_bytes_per_second == 50e9
    assert worlds(nproc=2, nodes=2, network="50 GB/s")[0].network_bytes_per_second == 50e9
    assert worlds() == [None]


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"nproc": 0}, "whole numbers"),
        ({"nproc": "2,"}, "whole numbers"),
        ({"nproc": []}, "whole numbers"),
        ({"nproc": 512}, "--nodes"),
        ({"nodes": 2}, "need --nproc"),
        ({"nproc": 2, "nodes": "1,2"}, "one number"),
        ({"nproc": 2, "ranks": 2}, "no rank 2"),
        ({"nproc": 2, "network": "10Gbps"}, "--nodes"),
        ({"nproc": 2, "nodes": 2, "network": "fast"}, "not a bandwidth"),
        ({"nproc": 2, "nodes": 2, "network": "0Gbps"}, "not a bandwidth"),
    ],
)
def test_bad_options_are_usage_errors(options, says):
    with pytest.raises(UsageError, match=says):
        worlds(**options)


def test_options_that_need_another(monkeypatch):
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    with pytest.raises(UsageError, match="--nproc"):
        Where(gpu="t4").trials(make_target(f"{JOB} --parallel fsdp"))
    with pytest.raises(UsageError, match="every rank runs"):
        Where(device="cpu", nproc=2, ranks=1).trials(make_target(JOB))
    with pytest.raises(UsageError, match="MASTER_ADDR"):
        Where(device="cpu", nproc=2, nodes=2).trials(make_target(JOB))


def test_real_ranks_see_only_gpus_of_the_allocation():
    allocation = {"CUDA_VISIBLE_DEVICES": "4,5,7"}
    assert visible_gpus("cuda:1", 2, allocation) == {"CUDA_VISIBLE_DEVICES": "5,7"}
    assert visible_gpus("cuda", 2, {}) == {"CUDA_VISIBLE_DEVICES": "0,1"}
    with pytest.raises(UsageError):
        visible_gpus("cuda", 4, allocation)


def test_a_ring_by_hand():
    [gpu] = find_gpus("a100-80gb")

    def seconds(kind, ranks, nodes, size=1e9):
        arguments = {"kind": kind, "bytes": size, "ranks": ranks, "nodes": nodes, "network": 10e9}
        return collective_seconds(Operator(COLLECTIVE, arguments, (), ()), gpu)

    assert seconds("all_gather", 8, 1) == pytest.approx((7 * 2.2e6 + 7 / 8 * 1e9) / 225e9)
    assert seconds("all_reduce", 8, 1) == 2 * seconds("reduce_scatter", 8, 1)
    assert seconds("all_gather", 16, 2) == pytest.approx(15 * 1e-5 + 15 / 16 / 7.5)
    assert seconds("all_gather", 8, 1, 800) == pytest.approx(7 * 3e-6 + 2 * 700 / 225e9)


def test_a_switch_that_adds_beats_the_ring_from_three_cards_on():
    def seconds(kind, ranks):
        arguments = {"kind": kind, "bytes": 1e10, "ranks": ranks, "nodes": 1}
        return collective_seconds(Operator(COLLECTIVE, arguments, (), ()), *find_gpus("h100"))

    assert seconds("all_reduce", 2) == 2 * seconds("all_gather", 2)
    assert seconds("all_reduce", 8) == pytest.approx(1e10 / 270e9, rel=0.01)
