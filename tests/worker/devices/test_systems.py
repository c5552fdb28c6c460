"""macOS and Windows. On Linux, what differs there is imitated in every process."""

import os
import sys

import pytest
from command import trainprobe

from trainprobe.runner.environment import worker_environment

UNGUARDED = """
    import torch
    import torch.distributed as dist
    from torch.utils.data import DataLoader, TensorDataset
    dist.init_process_group("nccl")
    torch.multiprocessing.set_sharing_strategy("file_system")  # as on a Mac
    data = TensorDataset(torch.randn(32, 16))
    model = torch.nn.Linear(16, 1).cuda()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loader = DataLoader(data, batch_size=8, num_workers=1, persistent_workers=True)
    for epoch in range(2):
        for (x,) in loader:
            model(x.cuda()).sum().backward()
            optimizer.step()
"""
MAC = """
    import multiprocessing
    multiprocessing.set_start_method("spawn")
"""
WINDOWS = """
    multiprocessing.get_all_start_methods = lambda: ["spawn"]
    from trainprobe.when_imported import when_imported
    when_imported("torch._dynamo", lambda _: delattr(__import__("torch").distributed, "HashStore"))
"""
SYSTEMS = {"mac": [MAC], "windows": [MAC, WINDOWS]} if sys.platform == "linux" else {"this": []}


@pytest.mark.parametrize("system", SYSTEMS)
def test_a_script_for_linux_with_workers_gets_a_verdict(script, tmp_path, system):
    script(UNGUARDED)
    temporary = tmp_path / ("t" * 50)  # as long as a Mac's
    for folder in (temporary, tmp_path / "site"):
        folder.mkdir()
    script(*SYSTEMS[system], name="site/sitecustomize.py")
    paths = os.pathsep.join(filter(None, [str(tmp_path / "site"), os.environ.get("PYTHONPATH")]))
    env = {"PYTHONPATH": paths, "TMPDIR": str(temporary), "TRAINPROBE_PROTECTION": "redirect"}
    run = trainprobe("fit", "--gpu", "t4", "--nproc", 1, "train.py", cwd=tmp_path, env=env)
    assert run.status == 0, run.text
    assert run.json["results"][0]["updates"] == 8
    assert ("without their workers" in run.text) == (system == "windows" or os.name == "nt")


def test_cards_are_hidden_on_windows(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    assert worker_environment(None, {})["CUDA_VISIBLE_DEVICES"] == "-1"


def test_a_script_for_a_mac_gets_a_verdict(script, tmp_path):
    script("""
        import torch
        model = torch.nn.Linear(1 << 15, 1 << 15).to("mps")
        model(torch.ones(1, 1 << 15, device="mps")).sum().backward()
    """)
    run = trainprobe("fit", "--gpu", "m2,m2-max", "--no-advice", "train.py", cwd=tmp_path)
    assert [fit["verdict"] for fit in run.json["results"]] == ["oom", "fits"]
    assert "No measurement has checked Apple's GPUs" in run.text
