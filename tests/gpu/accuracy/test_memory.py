"""Published measurements from real GPUs, one or two for each source, bounded from both sides."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

from trainprobe.commands.verdict.assess import assess

SCRIPT = Path(__file__).resolve().parents[3] / "benchmarks" / "memory_accuracy.py"
benchmark = SimpleNamespace(**runpy.run_path(str(SCRIPT)))

pytestmark = pytest.mark.skipif(
    not benchmark.MEASUREMENTS.is_dir(), reason="needs the measurements in ../shared"
)


def run(runner, name):
    [case] = benchmark.read_cases(f"^{name}$")
    return case, assess(runner, case.trial()).fit


@pytest.mark.parametrize(
    ("name", "tolerances"),
    [
        # The peak holds a bias gradient's reduction buffer, which is 0.9% of it.
        ("mre/timm_convnext_v2-b32-s-1-i224-FP-ac1", {"allocated": 0.002, "reserved": 0.04}),
        # With rising segment addresses, it reserves 9% too little.
        ("fitcheck/TinyLlama-1.1B-Chat-v1.0-b2-s1024-eager-none", {"reserved": 0.01}),
        # Without cuDNN's workspace, it is 23% too low.
        ("carma/vgg-b64", {"device": 0.03}),
    ],
)
def test_a_peak_matches_the_real_one(runner, name, tolerances):
    case, fit = run(runner, name)
    assert fit.verdict == "fits", fit.reason
    rows = {row.kind: row for row in benchmark.compare(case, fit)}
    for kind, tolerance in tolerances.items():
        assert abs(rows[kind].error) < tolerance, kind
    low, high = fit.peak_device_range_bytes
    real = rows.get("device", rows.get("reserved")).on_device
    assert low < real < high < 1.2 * fit.peak_device_bytes


@pytest.mark.parametrize(
    ("name", "verdict"),
    [("xmem/001-ConvNeXtBase-Adam-b300", "fits"), ("xmem/001-ConvNeXtBase-SGD-b400", "oom")],
)
def test_verdicts_on_both_sides_of_a_real_failure(runner, name, verdict):
    assert run(runner, name)[1].verdict == verdict
