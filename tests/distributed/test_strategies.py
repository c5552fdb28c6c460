"""torch's own parallel code, run as one rank on the virtual GPU."""

from pathlib import Path

import pytest

from trainprobe.records.world import COLLECTIVE

SCRIPTS = Path(__file__).parent / "scripts"
STRATEGIES = SCRIPTS / "strategies.py"
WEIGHTS = 4 * 4 * (2 * 512 * 1024 + 1024 + 512)
BATCH = 256


def collectives(assessment):
    activity = assessment.record.findings
    calls = (activity.operators[index] for index in activity.sequence)
    return [call.arguments for call in calls if call.name == COLLECTIVE]


def state_bytes(assessment):
    allocations = assessment.record.findings.allocations
    return sum(each.requested for each in allocations if each.role == "optimizer_state")


@pytest.mark.parametrize(
    ("words", "shards", "replicas"),
    [
        ("ddp", 1, 4),
        ("ddp unused", 1, 4),
        ("ddp static", 1, 4),
        ("ddp norm", 1, 4),
        ("ddp compress", 1, 4),
        ("zero save", 4, 4),
        ("fsdp save", 4, 4),
        ("fsdp2 save", 4, 4),
        ("hsdp", 2, 4),
        ("tp", 4, 1),
        ("2d", 4, 2),
    ],
)
def test_each_strategy_holds_its_share_of_the_optimizer(ask, words, shards, replicas):
    found = ask(STRATEGIES, *words.split(), nproc=4)
    assert found.fit.verdict == "fits", found.fit.reason
    assert state_bytes(found) == pytest.approx(2 * WEIGHTS / shards, rel=0.01)
    assert (found.fit.world_size, found.fit.global_batch_size) == (4, BATCH * replicas)
    assert not found.fit.warnings


def test_offloaded_shards_leave_the_gpu_and_the_steps_are_still_seen(ask):
    found = ask(STRATEGIES, "fsdp2", "offload", nproc=4)
    assert (found.fit.verdict, found.fit.global_batch_size) == ("fits", 4 * BATCH)
    assert state_bytes(found) == 0


def test_real_values_give_the_same_peak(ask):
    fast, real = (ask(STRATEGIES, "fsdp2", nproc=2, values=v).fit for v in ("fast", "real"))
    assert real.peak_allocated_bytes == fast.peak_allocated_bytes, real.reason


def test_ddp_keeps_a_second_copy_of_the_gradients_unless_they_are_views(ask):
    plain, views = (ask(STRATEGIES, "ddp", option, nproc=2).fit for option in ("", "view"))
    saved = plain.peak_allocated_bytes - views.peak_allocated_bytes
    assert saved == pytest.approx(WEIGHTS, rel=0.01)
    assert plain.breakdown_bytes["gradients"] == pytest.approx(2 * WEIGHTS, rel=0.01)


def test_ddp_reduces_every_gradient_once_a_step_while_backward_goes_on(ask):
    found = ask(STRATEGIES, "ddp", nproc=2, nodes=3)
    reduced = [call for call in collectives(found) if call["kind"] == "all_reduce"]
    assert sum(call["bytes"] for call in reduced) == 4 * WEIGHTS
    assert {(c["ranks"], c["nodes"], c["overlaps"]) for c in reduced} == {(6, 3, True)}


def test_tensor_parallel_layers_wait_for_their_sums_and_stay_in_one_machine(ask):
    found = ask(STRATEGIES, "2d", nproc=2, nodes=2)
    calls = collectives(found)
    assert {c["nodes"] for c in calls if c["kind"] == "all_reduce"} == {1}
    assert not all(c["overlaps"] for c in calls if c["kind"] == "all_reduce")
    assert {(c["nodes"], c["overlaps"]) for c in calls if c["kind"] == "all_gather"} == {(2, True)}


def test_a_slower_network_makes_a_slower_step_and_the_time_is_labelled(ask):
    fast, slow = (
        ask(STRATEGIES, "ddp", nproc=2, nodes=2, network=rate).fit for rate in ("400Gbps", "1Gbps")
    )
    on_the_wire = 2 * 3 / 4 * WEIGHTS / (1e9 / 8)
    assert fast.step_seconds < on_the_wire < slow.step_seconds < 1.5 * on_the_wire
    assert slow.samples_per_second == pytest.approx(4 * BATCH / slow.step_seconds)
    assert any("unvalidated" in text for text in slow.assumptions)
    assert any("NCCL" in text for text in slow.assumptions)


def test_the_work_of_simulating_does_not_grow_with_the_world(ask):
    few, many = (ask(STRATEGIES, "fsdp2", nproc=8, nodes=n).record.findings for n in (8, 64))
    assert len(many.sequence) == len(few.sequence)
    assert len(many.allocations) == len(few.allocations)


def test_jobs_replicate_by_default_and_shard_on_request(ask):
    job = ("torchvision:resnet18", "--input", "3x32x32", "--accumulate", "2")
    copied, sharded = ask(*job, nproc=4), ask(*job, "--parallel", "fsdp", nproc=4)
    assert state_bytes(sharded) == pytest.approx(state_bytes(copied) / 4, rel=0.01)
    reduced = sum(call["bytes"] for call in collectives(copied) if call["kind"] == "all_reduce")
    assert reduced == copied.fit.updates * copied.fit.parameters * 4  # not once a micro-batch


@pytest.mark.parametrize(
    ("library", "strategy"),
    [(name, how) for name in ("trainer", "lightning") for how in ("ddp", "fsdp")]
    + [("accelerate", "ddp")],
)
def test_libraries_take_their_distributed_paths(ask, library, strategy):
    ranks = 3 if (library, strategy) == ("lightning", "ddp") else None  # it broadcasts its folder
    found = ask(SCRIPTS / "libraries.py", library, strategy, nproc=4, ranks=ranks)
    assert found.fit.verdict == "fits", found.fit.reason
    assert "world 4 nccl" in found.fit.output
    assert (found.fit.updates, found.fit.global_batch_size) == (3, 16)  # 48 samples in all
    kinds = {call["kind"] for call in collectives(found)}
    assert ("reduce_scatter" if strategy == "fsdp" else "all_reduce") in kinds
    assert not found.fit.warnings
