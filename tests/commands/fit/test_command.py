"""`trainprobe fit` and `trainprobe gpus`, as typed."""

import json
import os
import re
import subprocess
import sys

import pytest
from command import trainprobe

import trainprobe as api

TRAIN = """
    import sys, torch
    print("[bold]arguments[/bold]", sys.argv[1:])
    model = torch.nn.Linear(4096, 4096).cuda()
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(3):
        model(torch.randn(int(sys.argv[2]), 4096, device="cuda")).sum().backward()
        optimizer.step()
    torch.save(model.state_dict(), "best.pt")
"""
KEYS = {
    "gpu", "basis", "verdict", "peak_allocated_bytes", "peak_reserved_bytes", "peak_device_bytes",
    "capacity_bytes", "peak_phase", "step_seconds", "assumptions",
}  # fmt: skip


def test_two_cards_and_the_users_files(script, tmp_path):
    (tmp_path / "best.pt").write_text("a month of training")
    words = "--gpu", "Tesla T4,a100-80gb", "--show-output", script(TRAIN), "--gpu", 1 << 19
    run = trainprobe("fit", *words, cwd=tmp_path)
    assert run.status == 1
    assert run.stdout.startswith("OOM on t4 (simulated)") and "FITS on a100-80gb" in run.stdout
    assert "[bold]arguments[/bold] ['--gpu', '524288']" in run.stderr
    assert (run.json["schema"], run.json["command"]) == (1, "fit")
    assert [(r["gpu"], r["verdict"]) for r in run.json["results"]] == [
        ("t4", "oom"),
        ("a100-80gb", "fits"),
    ]
    assert all(set(result) >= KEYS for result in run.json["results"])
    assert run.json["redirected"] == [str(tmp_path / "best.pt")]
    assert (tmp_path / "best.pt").read_text() == "a month of training"
    assert {path.name for path in tmp_path.iterdir()} == {"best.pt", "train.py"}


def test_a_failure_shows_the_programs_own_words(script, tmp_path):
    run = trainprobe("fit", "--json", "-", "--gpu", "t4", "-m", script(TRAIN)[:-3], cwd=tmp_path)
    assert run.status == 3
    assert json.loads(run.stdout)["results"][0]["verdict"] == "unknown"
    assert "[bold]arguments[/bold] []" in run.stderr and "IndexError" in run.stderr
    assert "trainprobe/" not in run.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--gpu rtx409 train.py", "rtx4090"),
        ("--gpu t4 trian.py", "Did you mean train.py?"),
        ("--gpu t4", "Name a target"),
        ("--gpu t4 --bogus train.py", "--bogus"),
        ("--gpu t4 --device cpu train.py", "Give one of them"),
        ("--device t4 train.py", "use --gpu"),
        ("--memory lots train.py", "lots"),
        ("--timeout 0 train.py", "more than zero"),
        ("--values true train.py", "fast or real"),
        ("--set BATCH=2 train.py", "BATCH"),
        ("--json missing/result.json train.py", "no folder"),
        ("--json train.py train.py", "would overwrite"),
    ],
)
def test_bad_input_is_refused_briefly(script, tmp_path, words, message):
    script(TRAIN)
    run = trainprobe("fit", *words.split(), cwd=tmp_path)
    assert (run.status, run.json) == (2, None)
    assert message in run.text and "Traceback" not in run.text


def test_gpus_lists_the_catalogue():
    run = trainprobe("gpus")
    assert run.status == 0
    assert {gpu["name"] for gpu in run.json["gpus"]} == {gpu.name for gpu in api.gpus()}
    assert "14.56 GiB" in run.text


def test_the_supervisor_never_imports_torch():
    command = [sys.executable, "-X", "importtime", "-m", "trainprobe", "--help"]
    done = subprocess.run(command, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "trainprobe.cli.fit" in imported and "torch" not in imported


def test_the_function_takes_a_live_job():
    import torch

    width = 512
    job = api.Job(model=lambda: torch.nn.Linear(width, 2), batch=lambda n: torch.randn(n, width))
    result = api.fit(job, ["--batch-size", 4], gpu=["t4", "h100"])
    assert [(fit.verdict, fit.batch_size) for fit in result.results] == [("fits", 4)] * 2
    assert result.exit_status == 0


def test_verbose_logs_each_trial_and_keeps_our_frames(tmp_path):
    (tmp_path / "train.py").write_text("raise KeyError('lost')")
    quiet, verbose = (
        trainprobe("fit", "--gpu", "t4", *flags, "train.py", cwd=tmp_path)
        for flags in ([], ["--verbose"])
    )
    assert "Trial 1, for a verdict: train.py on a virtual t4" in verbose.stderr
    assert re.search(r"Trial 1 took [\d.]+ m?s: raised", verbose.stderr)
    assert "Trial" not in quiet.text + verbose.stdout
    ours = [
        os.path.join("worker", "launch") in run.json["results"][0]["traceback"]
        for run in (quiet, verbose)
    ]
    assert (ours, quiet.status, verbose.status) == ([False, True], 3, 3)


LONG = """
    import torch
    model = torch.nn.Linear(64, 64).cuda()
    optimizer = torch.optim.SGD(model.parameters())
    for step in range(STEPS):
        model(torch.randn(8, 64, device="cuda")).sum().backward()
        optimizer.step()
"""


def test_an_incomplete_answer_says_so_first_in_every_format(script, tmp_path):
    path = script(LONG.replace("STEPS", "50_000_000"))
    pages = "--html", tmp_path / "a.html", "--markdown", tmp_path / "a.md"
    run = trainprobe("fit", "--gpu", "t4", "--strict", *pages, path, cwd=tmp_path)
    (result,) = run.json["results"]
    assert (run.status, result["verdict"], result["complete"]) == (3, "fits", False)
    assert "of 50,000,000 steps" in result["incomplete_reasons"][0]
    assert "INCOMPLETE" in run.stdout.splitlines()[0]
    assert re.search(
        r"^\*\*FITS\*\* .* INCOMPLETE: ", (tmp_path / "a.md").read_text(), re.MULTILINE
    )
    assert "INCOMPLETE" in (tmp_path / "a.html").read_text()


def test_a_thorough_run_satisfies_strict(script, tmp_path):
    path = script(LONG.replace("STEPS", "2000"))
    run = trainprobe("fit", "--gpu", "t4", "--strict", "--thorough", path, cwd=tmp_path)
    (result,) = run.json["results"]
    assert (run.status, result["complete"], result["updates"]) == (0, True, 2000)
    assert "INCOMPLETE" not in run.stdout


def test_the_report_leads_with_what_matters(script, tmp_path):
    name = script("""
        import pathlib, torch, torchvision
        for file in ("best.pt", "data.lock"):
            pathlib.Path(file).write_text("")
        model = torchvision.models.resnet18().cuda()
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(4):
            model(torch.zeros(900, 3, 224, 224, device="cuda")).sum().backward()
            optimizer.step()
    """)
    run = trainprobe("fit", "--gpu", "t4,h100", "--no-advice", name, cwd=tmp_path)
    lines = run.stdout.splitlines()
    assert lines[0].startswith("OOM on t4") and len(lines) < 35
    assert (
        "torchvision/models/resnet.py:" in run.stdout
        and "Its changes to best.pt were kept" in run.text
    )
    assert "Largest modules" not in run.stdout and "--details" in lines[-1]
    (tmp_path / "saved.json").write_text(json.dumps(run.json))
    whole = trainprobe("report", "--details", "saved.json", cwd=tmp_path).stdout
    assert "Largest modules" in whole and "--details" not in whole
