"""Two real processes under torchrun, talking gloo over loopback."""

from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parent / "scripts"
# Leaves only tensors: no cuBLAS workspace, and no slack in the allocator's blocks.
TENSORS_ONLY = {
    "CUBLAS_WORKSPACE_CONFIG": ":0:0",
    "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",
}


@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_simulated_tensor_bytes_match_a_real_run(ask, strategy):
    words = SCRIPTS / "strategies.py", strategy
    real = ask(*words, device="cpu", nproc=2).fit
    simulated = ask(*words, nproc=2, ranks="all", environment=TENSORS_ONLY).fit
    assert (real.verdict, real.basis, len(real.ranks)) == ("fits", "measured", 2), real.reason
    for ours, theirs in zip(simulated.ranks, real.ranks, strict=True):
        assert theirs.step_seconds > 0
        assert ours.peak_allocated_bytes == pytest.approx(theirs.peak_allocated_bytes, rel=0.03)


def test_ranks_that_differ_in_speed_and_data_shorten_alike_and_keep_off_the_disk(ask, script):
    name = script("""
        import time, torch, torch.distributed as dist

        def main(rank):
            dist.init_process_group("gloo", "tcp://127.0.0.1:1", rank=rank, world_size=2)
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
            optimizer = torch.optim.SGD(model.parameters())
            rows = [torch.ones(2 + rank * (n % 50), 8) for n in range(60)]
            for epoch in range(1000):
                for batch in torch.utils.data.DataLoader(rows, None):
                    model(batch).sum().backward()
                    optimizer.step()
                    time.sleep(0.01 * rank)
                until = time.process_time() + 1.2 * rank * (epoch < 5)
                while time.process_time() < until:  # so that the ranks' clocks disagree
                    pass
            for batch in [torch.ones(2 + rank * (n == 50), 8) for n in range(60)]:
                model(batch).sum().backward()
                optimizer.step()
            torch.save(model.state_dict(), f"rank{rank}.pt")

        torch.multiprocessing.spawn(main, nprocs=2)
    """)
    found = ask(name, device="cpu", nproc=2, timeout=120)
    assert [rank.verdict for rank in found.fit.ranks] == ["fits", "fits"], found.fit.reason
    assert "ran to its end" in found.fit.covers
    assert found.fit.updates < 200
    assert [Path(path).name for path in found.record.redirected] == ["rank0.pt", "rank1.pt"]
    assert not list(Path().glob("*.pt"))


@pytest.mark.parametrize(
    ("trouble", "says"),
    [
        ("raise", "Rank 1 failed, which ended them all. The program raised ValueError"),
        ("die", "Rank 1 failed, which ended them all. The program was killed by SIGKILL"),
        ("hang", "troubled.py, line 22"),
    ],
)
def test_one_ranks_trouble_ends_them_all(ask, trouble, says):
    timeout = 5 if trouble == "hang" else 120
    fit = ask(SCRIPTS / "troubled.py", trouble, device="cpu", nproc=2, timeout=timeout).fit
    assert [rank.verdict for rank in fit.ranks] == ["unknown", "unknown"]
    assert says in fit.reason
