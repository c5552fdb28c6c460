"""Commands typed as their users run them."""

import os

import pytest

from trainprobe.commands.options.setup import Alone, Where
from trainprobe.commands.verdict.assess import assess
from trainprobe.errors import UsageError
from trainprobe.records.trial import Launcher, Target
from trainprobe.records.world import World
from trainprobe.runner.targets import command_line, parse_target, shell_line
from trainprobe.worker.launch import launchers

SHARDED = """
    import torch
    from accelerate import Accelerator
    accelerator = Accelerator()
    model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(4)))
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    for _ in range(3):
        accelerator.backward(model(torch.ones(4, 1024, device="cuda")).sum())
        optimizer.step()
        optimizer.zero_grad()
"""
CONFIG = """
    compute_environment: LOCAL_MACHINE
    distributed_type: FSDP
    num_processes: 4
    num_machines: 1
    mixed_precision: bf16
    fsdp_config:
      fsdp_version: 2
      fsdp_auto_wrap_policy: SIZE_BASED_WRAP
      fsdp_min_num_params: 1000
      fsdp_reshard_after_forward: true
      fsdp_cpu_ram_efficient_loading: false
"""
BY_HAND = {
    "ACCELERATE_USE_FSDP": "true",
    "ACCELERATE_MIXED_PRECISION": "bf16",
    "FSDP_VERSION": "2",
    "FSDP_AUTO_WRAP_POLICY": "SIZE_BASED_WRAP",
    "FSDP_MIN_NUM_PARAMS": "1000",
    "FSDP_RESHARD_AFTER_FORWARD": "true",
}


def trial(line, **options):
    return Where(gpu="a100-80gb", **options).trials(parse_target(line.split()))[0]


def test_accelerates_configuration_is_the_same_as_its_variables(script, runner, monkeypatch):
    script(SHARDED)
    script(CONFIG, name="fsdp.yaml")
    typed = assess(runner, trial("accelerate launch --config_file fsdp.yaml train.py")).fit
    plain = assess(runner, trial("train.py", nproc=4)).fit
    for name, value in BY_HAND.items():
        monkeypatch.setenv(name, value)
    by_hand = assess(runner, trial("train.py", nproc=4)).fit
    assert (typed.verdict, typed.world_size) == ("fits", 4)
    assert typed.peak_allocated_bytes == by_hand.peak_allocated_bytes
    assert typed.peak_allocated_bytes < 0.6 * plain.peak_allocated_bytes


def test_torchrun_is_the_same_as_nproc(script):
    script("")
    line = "A=1 torchrun --nnodes 2 --nproc_per_node=4 -m train --lr 2"
    typed, given = trial(line), trial("-m train --lr 2", nproc=4, nodes=2)
    assert typed.world == given.world == World(4, 2)
    assert (typed.target.kind, typed.target.args) == ("module", ("--lr", "2"))
    assert command_line(typed.target) == shell_line(typed.target, typed.world) == line
    assert shell_line(given.target, given.world).startswith("torchrun --nproc-per-node=4 --nnodes")


@pytest.mark.parametrize(
    ("name", "line", "expected"),
    [
        ("torchrun", "--standalone --nproc-per-node gpu t.py", (None, 1, "")),
        ("torchrun", "--nnodes 2:4 t.py", (1, 2, "")),
        ("torch.distributed.launch", "--nproc_per_node 2 t.py", (2, 1, "--local-rank")),
        ("deepspeed", "--num_gpus=8 --num_nodes 2 t.py", (8, 2, "--local_rank")),
        ("deepspeed", "--include localhost:1,2 --no_local_rank t.py", (2, 1, "")),
    ],
)
def test_flags(name, line, expected):
    start = launchers.read(name, [*line.split(), "--own", "1"])
    assert (start.nproc, start.nodes, start.rank_flag) == expected
    assert start.words == ["t.py", "--own", "1"]


@pytest.mark.parametrize(
    ("line", "message"),
    [("--gpus 2 t.py", "unrecognized arguments: --gpus"), ("--nproc-per-node x t.py", "not x")],
)
def test_bad_flags(line, message):
    with pytest.raises(UsageError, match=message):
        launchers.read("torchrun", line.split())


def test_the_count_comes_from_one_place():
    def target(nproc, ranked=True, **variables):
        launcher = Launcher(("torchrun",), nproc, ranked=ranked)
        return Target("script", "t.py", variables=variables, launcher=launcher)

    assert Where(gpu="t4").trials(target(None, CUDA_VISIBLE_DEVICES="2,3"))[0].world == World(2)
    assert Where(gpu="t4", nproc=8).trials(target(None))[0].world == World(8)
    assert Where(gpu="t4").trials(target(None, ranked=False))[0].world is None
    assert Alone(device="cpu").trials(target(4))[0].environment["WORLD_SIZE"] == "1"
    with pytest.raises(UsageError, match="--nproc is 2, but torchrun is set to 4"):
        Where(gpu="t4", nproc=2).trials(target(4))


@pytest.mark.parametrize(
    "start",
    [
        "subprocess.run([sys.executable, 'train.py', 'x'], env={**os.environ, 'A': 'b'})",
        "os.environ['A'] = 'b'; subprocess.run('torchrun --nproc-per-node 2 train.py x'.split())",
        "os.environ['A'] = 'b'; run.main('--nproc-per-node 2 train.py x'.split())",
    ],
)
def test_a_console_script_hands_over_to_its_program(script, runner, monkeypatch, start):
    script("import os, sys, torch\nprint(sys.argv, os.environ['A'], torch.ones(1).cuda().device)")
    imports = "import os, subprocess, sys\nfrom torch.distributed import run\n"
    script(f"{imports}def main(): {start}", name="tool.py")
    os.mkdir("tool-1.dist-info")
    script("Name: tool\nVersion: 1", name="tool-1.dist-info/METADATA")
    script("[console_scripts]\nmy-tool = tool:main", name="tool-1.dist-info/entry_points.txt")
    monkeypatch.syspath_prepend(".")
    line, ranked = "PYTHONPATH=. my-tool", "nproc" in start
    record = runner.run(trial(line, nproc=2 if ranked else None))
    assert record.output == "['train.py', 'x'] b cuda:0\n"
    if "main" in start:
        with pytest.raises(UsageError, match=r"my-tool starts 2 processes\. Pass --nproc 2"):
            runner.run(trial(line))
