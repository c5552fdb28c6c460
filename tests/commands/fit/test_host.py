"""Host memory and files, over the whole run."""

from dataclasses import replace

import pytest
from command import trainprobe

from trainprobe.commands.options.setup import Where, make_target
from trainprobe.commands.verdict.assess import assess

MIB = 1 << 20
SAVES = """
    import torch
    model = torch.nn.Linear(8192, 8192, bias=False).cuda()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for epoch in range(2000):
        for step in range(20):
            model(torch.ones(1, 8192, device="cuda")).sum().backward()
            optimizer.step()
        torch.save(model.state_dict(), f"{NAME}.pt")
"""


@pytest.fixture
def fit(script, runner):
    def run(program, **options):
        (trial,) = Where(gpu="a100-80gb", **options).trials(make_target(script(program)))
        return assess(runner, replace(trial, pace=replace(trial.pace, seconds=0.3))).fit

    return run


def test_checkpoints_count_at_their_real_size_in_every_epoch(fit):
    kept = fit(SAVES.replace("NAME", "epoch"), disk="20GiB")
    assert kept.written_bytes == pytest.approx(2000 * 256 * MIB, rel=0.01)
    assert kept.verdict == "oom" and "500.00 GiB of disk" in kept.reason
    replaced = fit(SAVES.replace("NAME", "'last'"), disk="20GiB")
    assert replaced.verdict == "fits"
    assert replaced.written_bytes == pytest.approx(256 * MIB, rel=0.01)


def test_under_the_redirect_only_what_was_written_counts(script, tmp_path):
    with (tmp_path / "data.bin").open("wb") as file:
        file.truncate(1 << 30)
    (tmp_path / "last.pt").write_bytes(old := b"precious" * (10 * MIB))
    name = script("""
        import torch
        model = torch.nn.Linear(8192, 8192, bias=False).cuda()
        for _ in range(3):
            model(torch.ones(1, 8192).cuda()).sum().backward()
            torch.save(model.state_dict(), "last.pt")
    """)
    run = trainprobe(
        "fit", "--gpu", "t4", name, cwd=tmp_path, env={"TRAINPROBE_PROTECTION": "redirect"}
    )
    assert run.json["results"][0]["written_bytes"] == pytest.approx(256 * MIB, rel=0.01)
    assert (tmp_path / "last.pt").read_bytes() == old


def test_hollow_weights_count(fit):
    found = fit(
        """
        import torch
        model = torch.nn.Sequential(*(torch.nn.Linear(16384, 16384) for _ in range(20))).cuda()
        model(torch.ones(1, 16384, device="cuda"))
        """,
        host_memory="16GiB",
    )
    assert 20 << 30 < found.peak_host_bytes < 22 << 30
    assert found.verdict == "oom" and "of host memory" in found.reason


def test_workers_copy_what_they_read(fit):
    program = """
        import torch
        class Data:
            rows = [[float(i + j) for j in range(400)] for i in range(8000)]
            def __len__(self): return len(self.rows)
            def __getitem__(self, i): return torch.tensor([x % 7 for x in self.rows[i]])
        model = torch.nn.Linear(400, 1).cuda()
        loader = torch.utils.data.DataLoader(
            Data(), 64, shuffle=True, num_workers=WORKERS, persistent_workers=WORKERS > 0
        )
        for epoch in range(8):
            for x in loader:
                model(x.cuda()).sum().backward()
    """
    alone, two = (fit(program.replace("WORKERS", n)).peak_host_bytes for n in "02")
    floats = 8000 * 400 * 32
    assert 1.8 * floats < two - alone < 3 * floats
