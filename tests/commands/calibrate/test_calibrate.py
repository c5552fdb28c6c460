import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from command import trainprobe

from trainprobe import UsageError, calibrate
from trainprobe.commands.calibrate.command import calibration_trial, measure_into
from trainprobe.commands.options.setup import Where, make_target
from trainprobe.commands.verdict.assess import assess
from trainprobe.gpu.catalogue.cards import find_gpu
from trainprobe.gpu.timing.predict import predict
from trainprobe.gpu.timing.probes import probe_backend, probe_operator
from trainprobe.records.trial import Target, Trial

SAMPLE = Path(__file__).with_name("sample_profile_v1.toml")
CONVOLVES = """
    import torch
    layer = torch.nn.Conv2d(64, 64, 3, padding=1, device="cuda")
    with torch.no_grad():
        for _ in range(3):
            layer(torch.empty({}, 64, 56, 56, device="cuda"))
"""


def simulate(runner, gpu, program):
    return assess(runner, Where(str(gpu)).trials(make_target(program))[0]).fit


def test_the_whole_loop_on_the_cpu(runner, script, tmp_path):
    (tmp_path / "cpu.toml").write_text("old")
    words = "--device", "cpu", "--quick", "--force", "--output", "cpu.toml"
    run = trainprobe("calibrate", *words, cwd=tmp_path)
    assert (run.status, run.json["file"], run.json["warnings"]) == (0, "cpu.toml", [])
    assert "fit --gpu cpu.toml" in run.text
    gpu = find_gpu("cpu.toml")
    assert gpu.memory_bytes == pytest.approx(run.json["capacity_bytes"], abs=1 << 20)
    layer = next(t for t in gpu.timings if t[:2] == ("convolution", "fp32"))
    slower = [t._replace(seconds=3 * t.seconds) for t in gpu.timings]
    found, tripled = (
        predict([probe_operator(layer, gpu)], [0], card, {}).kinds["convolution"]
        for card in (gpu, replace(gpu, timings=tuple(slower)))
    )
    assert tripled == pytest.approx(3 * found, rel=0.05)
    fit = simulate(runner, "cpu.toml", script(CONVOLVES.format(2)))
    assert (fit.gpu, fit.verdict) == ("cpu", "fits")
    assert fit.step_seconds > 0


def test_cuda_path_on_the_virtual_gpu_gives_back_its_memory(runner, script, tmp_path):
    """The times are of no real card, but the rest of the file must describe this one."""
    card = find_gpu("a100-40gb")
    trial = replace(calibration_trial("cpu", quick=True), device=None, gpu=card)
    result = measure_into(tmp_path / "again.toml", runner, trial, force=False)
    assert (result.reason, result.warnings) == ("", [])
    assert {rate.precision for rate in result.rates} == {"fp32", "tf32", "fp16", "bf16"}
    again = find_gpu("again.toml")
    assert (again.context_bytes, again.fp16_tflops) == (card.context_bytes, card.fp16_tflops)
    assert again.memory_bytes == pytest.approx(card.memory_bytes, abs=1 << 20)
    assert result.largest_workspace_bytes > 0
    program = script(CONVOLVES.format(32))
    peaks = [
        simulate(runner, gpu, program).peak_allocated_bytes for gpu in (card.name, "again.toml")
    ]
    assert peaks[1] == pytest.approx(peaks[0], rel=0.02)


def test_the_model_reproduces_every_timing_in_a_profile():
    gpu = find_gpu(str(SAMPLE))
    assert (gpu.context_bytes, len(gpu.timings)) == (160 << 20, 7)
    for timing in gpu.timings:
        found = predict([probe_operator(timing, gpu)], [0], gpu, probe_backend(timing.precision))
        assert found.seconds == pytest.approx(timing.seconds, rel=0.02), timing


def test_a_measured_workspace_is_scaled_to_the_layer(runner, script):
    operands = 2 * 16 * 64 * 56 * 56 * 4
    fit = simulate(runner, SAMPLE, script(CONVOLVES.format(16)))
    assert fit.peak_allocated_bytes == pytest.approx(operands + (256 << 20), rel=0.02)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("seconds = 0.06", "seconds = 0"),
        ("seconds = 0.06", "seconds = nan"),
        ("seconds = 0.06", 'seconds = "fast"'),
        (", seconds = 0.06", ""),
        ('"launch"', '"lunch"'),
        ('"launch"', '["launch"]'),
        ("[8, 16, 2048]", "[8, 16]"),
        ("[8]", "[0]"),
        ('"fp16"', '"fp4"'),
        ("bytes = 536870912", "bytes = -1"),
    ],
)
def test_a_damaged_profile_is_refused(tmp_path, old, new):
    (tmp_path / "bad.toml").write_text(SAMPLE.read_text().replace(old, new))
    with pytest.raises(UsageError, match="calibrate` again"):
        find_gpu(str(tmp_path / "bad.toml"))


@pytest.mark.parametrize(
    ("name", "force", "hint"),
    [("mine.toml", False, "--force"), ("train.py", True, ".toml"), ("no/a.toml", True, "folder")],
)
def test_files_are_not_overwritten(tmp_path, name, force, hint):
    for each in ("mine.toml", "train.py"):
        (tmp_path / each).write_text("kept")
    with pytest.raises(UsageError, match=re.escape(hint)):
        calibrate(tmp_path / name, device="cpu", force=force)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["kept", "kept"]


def test_a_failed_measurement_writes_nothing(runner, tmp_path):
    broken = SimpleNamespace(entry="no_such_module:task")
    trial = Trial(Target("job", "calibrate"), find_gpu("t4"), task=broken)
    result = measure_into(tmp_path / "gpu.toml", runner, trial, force=False)
    assert (result.exit_status, list(tmp_path.iterdir())) == (3, [])
    assert result.reason
