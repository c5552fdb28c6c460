"""The code for real cards, run over a virtual one that every new process is given."""

import os
import subprocess
import sys

import pytest
from command import ROOT, trainprobe

CARD = """
    import dataclasses, os, sys
    from trainprobe.when_imported import when_imported

    def plug_in(torch):
        import torch._dynamo
        from trainprobe.gpu.catalogue.cards import find_gpu
        from trainprobe.gpu.device.install import install
        torch.seen_at_import = os.environ.get("EARLY")
        install(dataclasses.replace(find_gpu("t4"), title="Unlisted card"))

    when_imported("torch", plug_in)
"""
SURVIVES = """
    import os
    os.environ["EARLY"] = "yes"
    import torch

    class Model(torch.nn.Linear):
        def forward(self, x):
            if len(x) == 5:  # as cuDNN tries a workspace
                try:
                    torch.empty(64 << 30, dtype=torch.uint8, device="cuda")
                except torch.OutOfMemoryError:
                    pass
            return super().forward(x)

    model = Model(4096, 4096).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(64, 4096, device="cuda")).sum().backward()
        optimizer.step()
    print(torch.seen_at_import, torch.cuda.max_memory_allocated())
    torch.cuda.reset_peak_memory_stats()
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()
    with torch.no_grad():
        model(torch.randn(5, 4096, device="cuda"))
"""


@pytest.fixture
def machine(script, tmp_path):
    """The variables of a machine with that card."""
    (tmp_path / "site").mkdir()
    script(CARD, name="site/sitecustomize.py")
    script("#!/bin/sh", name="site/nvidia-smi")
    (tmp_path / "site/nvidia-smi").chmod(0o755)
    given = {name: os.environ.get(name) for name in ("PATH", "PYTHONPATH")}
    return {k: os.pathsep.join(filter(None, [f"{tmp_path}/site", v])) for k, v in given.items()}


def measure(tmp_path, machine):
    run = trainprobe(
        "fit", "--device", "cuda", "--no-advice", "train.py", cwd=tmp_path, env=machine
    )
    return run.json["results"][0]


def test_a_survived_refusal_is_no_oom_and_the_program_keeps_its_peak(script, tmp_path, machine):
    script(SURVIVES)
    fit = measure(tmp_path, machine)
    assert (fit["verdict"], fit["basis"]) == ("fits", "measured")
    assert fit["output"] == f"yes {fit['peak_allocated_bytes']}\n"
    assert fit["peak_allocated_bytes"] > 5 * 64 << 20


def test_no_engine_without_a_refusal_is_no_oom(script, tmp_path, machine):
    script("""
        import torch
        x = torch.ones(1, device="cuda")
        raise RuntimeError("GET was unable to find an engine to execute this computation")
    """)
    assert measure(tmp_path, machine)["verdict"] == "unknown"


def test_the_steps_of_make_test_gpu(tmp_path, machine):
    """The virtual card keeps no allocator trace, so that recording must be reported as failed."""
    out = tmp_path / "out"
    out.mkdir()
    (out / "card.toml").write_text("from an earlier run")
    chosen = ["RECORD=trace_oom", "QUICK=--quick", "ONLY=resnet50"]
    command = ["make", "test-gpu", f"PYTHON={sys.executable}", f"OUT={out}", *chosen]
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | machine, capture_output=True, text=True
    )
    assert "1 passed" in done.stdout, done.stdout + done.stderr
    assert done.returncode and "These recordings failed: trace_oom." in done.stderr
    assert "Unlisted card" in (out / "card.toml").read_text()
