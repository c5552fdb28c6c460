"""batch, plan and the remedies, on several ranks."""

import pytest
from sharing import Sharing

from trainprobe.commands.batch.command import Limits, search_all
from trainprobe.commands.describe.ranks import batches
from trainprobe.commands.fit.case import Case
from trainprobe.commands.fit.remedies.sharding import sharding
from trainprobe.commands.options.setup import Where, make_target
from trainprobe.commands.plan import command
from trainprobe.errors import UsageError
from trainprobe.records.trial import TimingOptions

DDP = """
    import os, sys, torch, torch.distributed as dist
    from torch.utils.data import DataLoader, DistributedSampler

    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8).cuda())
    optimizer = torch.optim.SGD(model.parameters())
    data = torch.zeros(960, 8)
    loader = DataLoader(data, int(sys.argv[1]), sampler=DistributedSampler(data))
    for epoch in range(3):
        for batch in loader:
            model(batch.cuda()).sum().backward()
            optimizer.step()
"""
# 1 GiB of weights, and so 5 GiB in Adam's step.
LARGE = """
    import os, torch
    from torch import nn

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(4096, 4096)

        def forward(self, x):
            return self.linear(x)

    model = nn.Sequential(*(Block() for _ in range(16)))
    early = {early} and torch.optim.Adam(model.parameters())
    if "RANK" in os.environ:
        torch.cuda.set_device(0)
        torch.distributed.init_process_group("nccl")
    model.to("cuda")
    if "RANK" in os.environ:
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = early or torch.optim.Adam(model.parameters())
    for _ in range(3):
        model(torch.ones(2, 4096, device="cuda")).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
"""


def test_batch_gives_the_size_for_a_rank_and_for_all(runner, script):
    trials = Where("t4", nproc=4).trials(make_target([script(DDP), "{batch}"]))
    result = search_all(runner, trials, Limits())
    [found] = result.results
    assert (found.batch_size, found.global_batch_size, found.limited_by) == (240, 960, "dataset")
    assert found.command_line == "torchrun --nproc-per-node=4 train.py 240"
    assert batches(found) in " ".join(str(result).split())


def test_the_effective_batch_is_shared_among_the_ranks(runner, script):
    trials = Where("t4", nproc=4).trials(make_target([script(DDP), "{batch}"]))
    [found] = search_all(runner, trials, Limits(max=8, effective=96)).results
    assert (found.batch_size, found.accumulation_steps, found.updates_per_epoch) == (8, 3, 10)
    with pytest.raises(UsageError, match="multiple of 4"):
        search_all(runner, trials, Limits(effective=6))


def test_plan_divides_an_epoch_among_the_ranks_and_pays_for_each_card(runner, script, monkeypatch):
    monkeypatch.setattr(command, "TIMING", TimingOptions(0.1, 0.1))
    asked = {"gpu": "t4", "nproc": "2,8", "budget": "10m", "price": "t4=1"}
    result = command.plan([script(DDP), "12"], **asked, _caller=Sharing(runner))
    for plan, cards in zip(result.results, (2, 8), strict=True):
        assert (plan.samples, plan.batch_size, plan.global_batch_size) == (960, 12, 12 * cards)
        assert plan.batches == plan.epochs * 960 // (12 * cards)
        assert plan.cost == pytest.approx(cards * plan.total_seconds / 3600)
    assert {rank.world_size for rank in result.ranking} == {2, 8}


@pytest.mark.parametrize("nproc", [None, 2])
def test_sharding_is_simulated_on_a_script_that_does_not_shard(runner, ask, script, nproc):
    text = LARGE.format(early=False)
    if nproc is None:
        text = text.replace('"RANK" in os.environ', "False")
    base = ask(script(text), gpu="t4", memory="3GiB", nproc=nproc)
    assert base.fit.verdict == "oom"
    tested = sharding(Case(runner, base))
    assert "fully_shard" in tested.change and "4 x t4" in tested.change
    assert tested.assessment.fit.breakdown_bytes["optimizer_state"] == pytest.approx(2**29, 0.05)


def test_sharding_is_not_promised_where_the_optimizer_would_miss_the_shards(runner, ask, script):
    text = LARGE.format(early=True).replace('"RANK" in os.environ', "False")
    base = ask(script(text), gpu="t4", memory="3GiB")
    assert base.fit.verdict == "oom"
    assert sharding(Case(runner, base)) is None


def test_a_jobs_sharding_remedy_keeps_its_promise(runner, ask):
    job, where = ("torchvision:vit_b_16", "--batch-size", "1"), {"gpu": "t4", "memory": "1800MiB"}
    tested = sharding(Case(runner, ask(*job, **where)))
    promised = tested.assessment.fit
    kept = ask(*job, "--parallel", "fsdp", nproc=promised.world_size, **where).fit
    assert f"--nproc {promised.world_size}" in tested.change
    assert (kept.verdict, kept.peak_device_bytes) == ("fits", promised.peak_device_bytes)
