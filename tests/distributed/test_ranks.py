"""What one simulated rank sees of the others, and what is said about them."""

import pytest
from command import EXAMPLES, trainprobe

GIB = 2**30
START = """
    import os, torch, torch.distributed as dist
    local = int(os.environ["LOCAL_RANK"])
"""
JOIN = """
    torch.cuda.set_device(local)
    dist.init_process_group("nccl", device_id=torch.device("cuda", local))
    rank, size = dist.get_rank(), dist.get_world_size()
"""
TRAIN = """
    model = torch.nn.Linear(8, 8).cuda()
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(3):
        model(torch.ones(2, 8).cuda()).sum().backward()
        optimizer.step()
"""


def test_collectives_answer_as_if_every_rank_were_alike(ask, script):
    body = """
    import psutil
    import torch.distributed._functional_collectives as functional

    assert dist.is_nccl_available() and dist.get_backend() == "nccl"
    assert (size, torch.cuda.device_count(), local) == (8, 4, rank % 4)
    assert torch.ones(1).cuda().device == torch.device("cuda", local)

    def reduced(op, device="cuda", group=None):
        value = torch.tensor([2.0], device=device)
        dist.all_reduce(value, op, group)
        return value.item()

    op = dist.ReduceOp
    assert [reduced(o) for o in (op.SUM, op.AVG, op.MAX, op.PRODUCT)] == [16, 2, 2, 256]
    side = dist.new_group(backend="gloo")
    assert dist.get_backend(side) == "gloo" and reduced(op.SUM, "cpu", side) == 16
    assert reduced(op.SUM, group=dist.new_subgroups(2)[0]) == 4
    try:
        reduced(op.SUM, "cpu")
        raise AssertionError("NCCL takes no CPU tensors")
    except RuntimeError:
        pass

    own = torch.arange(8, device="cuda")
    parts = [torch.empty_like(own) for _ in range(size)]
    dist.all_gather(parts, own, async_op=True).wait()
    assert [part.tolist() for part in parts] == [list(range(8))] * 8
    share = torch.empty(1, dtype=torch.long, device="cuda")
    dist.reduce_scatter_tensor(share, own)
    assert share.item() == 8 * rank
    assert functional.all_gather_tensor(own, 0, dist.group.WORLD).sum().item() == 8 * 28
    lengths = [None] * size
    dist.all_gather_object(lengths, {"n": 3})
    assert lengths == [{"n": 3}] * 8
    for name in ("first", "second"):
        settings = [name if rank == 0 else None]
        dist.broadcast_object_list(settings)
        assert settings == [name]
    dist.barrier()
    dist.monitored_barrier(side)
    huge = torch.empty(8 * 2**30, dtype=torch.uint8, device="cuda")
    dist.all_gather_into_tensor(huge, huge[: 2**30])
    assert not psutil.Process().net_connections()
    """
    found = ask(script(START, JOIN, body, TRAIN), nproc=4, nodes=2, ranks="6")
    assert found.fit.verdict == "fits", found.fit.traceback
    assert [rank.rank for rank in found.fit.ranks] == [0, 6]
    assert found.record.host_peak_bytes < 2 * GIB


def test_the_verdict_is_the_fullest_ranks(ask, script):
    body = "\n    extra = torch.empty((20 if rank == 2 else 1) * 2**28, device='cuda')\n"
    name = script(START, JOIN, body, TRAIN)
    alone, every = (ask(name, gpu="t4", nproc=3, ranks=ranks).fit for ranks in (None, "all"))
    assert alone.verdict == "fits"
    assert any("Only rank 0" in text for text in alone.assumptions)
    assert (every.verdict, every.rank) == ("oom", 2)
    assert [rank.verdict for rank in every.ranks] == ["fits", "fits", "oom"]
    assert every.needed_bytes > 20 * GIB


def test_tensors_made_before_set_device_crowd_gpu_0(ask, script):
    stray = "\n    torch.zeros(1).cuda()\n"
    tidy, crowded = (ask(script(START, code, JOIN, TRAIN), nproc=8) for code in ("", stray))
    assert not tidy.fit.warnings
    [warning] = crowded.fit.warnings
    assert "GPU 0" in warning and "train.py:5" in warning
    added = crowded.fit.peak_device_bytes - tidy.fit.peak_device_bytes
    assert added == 7 * tidy.trial.gpu.context_bytes


def test_naming_gpu_0_from_another_rank_is_a_warning(ask, script):
    name = script(START, JOIN, "\n    torch.zeros(1, device='cuda:0')\n", TRAIN)
    fit = ask(name, nproc=2, ranks=1).fit
    assert fit.verdict == "fits"
    assert any("cuda:0 is named" in warning for warning in fit.warnings)


@pytest.mark.parametrize(("location", "strays"), [(None, True), ("cpu", False)])
def test_a_checkpoint_without_map_location_lands_on_gpu_0(ask, script, location, strays):
    body = f"""
    torch.save(torch.zeros(2**20, device="cuda"), "state.pt")
    torch.load("state.pt", map_location={location!r})
    """
    fit = ask(script(START, JOIN, body, TRAIN), nproc=8).fit
    assert any("map_location" in warning for warning in fit.warnings) == strays


def test_a_block_used_on_another_stream_is_not_reused_until_that_is_waited_for(ask, script):
    body = """
    def address():
        tensor = torch.empty(2**24, device="cuda")
        tensor.record_stream(side)
        return tensor.data_ptr()

    side = torch.cuda.Stream()
    first = address()
    event = torch.cuda.current_stream().record_event()
    second = address()
    torch.ones(1, device="cuda")
    event.synchronize()
    third, fourth = address(), address()
    assert first == third and len({first, second, fourth}) == 3
    """
    fit = ask(script(START, JOIN, body, TRAIN), nproc=2).fit
    assert fit.verdict == "fits", fit.traceback


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ("dist.send(torch.ones(1).cuda(), 1)", "pipeline"),
        ("torch.nn.DataParallel(torch.nn.ReLU())(torch.ones(4).cuda())", "DataParallel"),
        ("torch.nn.Linear(2, 2).to('cuda:1')", "cuda:1"),
    ],
)
def test_work_spread_from_one_process_is_unknown(ask, script, line, says):
    fit = ask(script(START, JOIN, f"\n    {line}\n", TRAIN), nproc=2).fit
    assert fit.verdict == "unknown"
    assert says in fit.reason


@pytest.mark.parametrize(
    "code",
    [
        "import os; os.environ['LOCAL_RANK']",
        "import torch; torch.distributed.init_process_group('nccl')",
        "import torch; torch.distributed.init_process_group('nccl', rank=0, world_size=4)",
    ],
)
def test_a_torchrun_script_run_alone_points_to_nproc(ask, script, code):
    fit = ask(script(code)).fit
    assert fit.verdict == "unknown"
    assert "--nproc" in fit.reason


def test_ranks_that_never_meet_are_warned_about(ask, script):
    fit = ask(script(START, "\n    torch.cuda.set_device(local)\n", TRAIN), nproc=2).fit
    assert any("never joined" in warning for warning in fit.warnings)


def test_a_program_that_spawns_its_ranks_runs_as_one_of_them(ask, script):
    name = script("""
        import torch, torch.distributed as dist

        def main(rank, size):
            dist.init_process_group("nccl", "tcp://127.0.0.1:1", rank=rank, world_size=size)
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8).to(rank))
            optimizer = torch.optim.SGD(model.parameters())
            for _ in range(3):
                model(torch.ones(2, 8).to(rank)).sum().backward()
                optimizer.step()

        count = torch.cuda.device_count()
        torch.multiprocessing.spawn(main, (count,), count)
    """)
    fit = ask(name, nproc=4, ranks=2).fit
    assert (fit.verdict, fit.updates, fit.global_batch_size) == ("fits", 3, 8), fit.traceback


def test_the_command_prints_the_scaling_table_and_the_fewest_cards():
    where = ("--gpu", "t4", "--memory", "2GiB", "--nproc", "1,4,8")
    job = ("torchvision:vgg11", "--input", "3x32x32", "--parallel", "fsdp", "--precision", "bf16")
    run = trainprobe("fit", *where, *job, cwd=EXAMPLES)
    results = run.json["results"]
    assert [fit["global_batch_size"] for fit in results] == [8, 32, 64]
    assert run.status == 1
    assert results[0]["verdict"] == "oom"
    fewest = next(fit["world_size"] for fit in results if fit["verdict"] in ("fits", "tight"))
    assert run.json["fewest_cards"] == {"t4": fewest}
    assert f"Fewest cards that fit: {fewest} x t4." in run.text
