"""How quick and small `fit` is. Run it on a quiet machine: python benchmarks/fit_speed.py"""

import statistics
import time

from measure import EXAMPLES, HERE, fit, process, report

from trainprobe.commands.options.setup import Where, make_target
from trainprobe.commands.verdict.assess import assess
from trainprobe.runner.runner import Runner

GIB = 1 << 30
ROUNDS = 3


def after_imports(runner: Runner, gpu: str, *words: object) -> float:
    """Median seconds for a verdict from a worker that has done its imports."""
    (trial,) = Where(gpu).trials(make_target([str(word) for word in words]))
    times = []
    for _ in range(ROUNDS + 1):
        began = time.perf_counter()
        assert assess(runner, trial).fit.verdict == "fits"
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:])


def beside_memtracker(runner: Runner) -> None:
    script = HERE / "resnet_steps.py"
    theirs = [process(script, "memtracker") for _ in range(ROUNDS)]
    their_whole = statistics.median(seconds for seconds, _, _ in theirs)
    their_work = statistics.median(float(output.split()[0]) for _, _, output in theirs)
    whole = statistics.median(fit("--gpu", "t4", script)[0] for _ in range(ROUNDS))
    for what, ours, other, target in (
        ("after imports", after_imports(runner, "t4", script), their_work, 20),
        ("whole process", whole, their_whole, 2),
    ):
        figure = f"{ours:.2f} s, {other:.2f} s: {other / ours:.1f}x"
        report(
            f"ResNet-50, ours and MemTracker, {what}", figure, f"{target}x", other / ours >= target
        )


def scaling(runner: Runner) -> None:
    script = EXAMPLES / "efficientnet_pairs.py"
    _, peak, _ = fit("--gpu", "t4", script)
    report("EfficientNet pairs, host memory", f"{peak / GIB:.2f} GiB", "1.5 GiB", peak < 1.5 * GIB)
    small, large = (after_imports(runner, "h200", script, "--batch-size", n) for n in (8, 80))
    figure = f"{small:.2f} s, {large:.2f} s: {large / small:.2f}x"
    report("EfficientNet pairs, batch 8 and 80", figure, "under 1.2x", large / small < 1.2)


def big_model() -> None:
    imports = process("-c", "import torch, transformers")[0]
    seconds, peak, result = fit("--gpu", "h200", HERE / "big_model_script.py")
    assert result["verdict"] == "fits" and result["parameters"] > 8e9
    figure = f"{seconds:.1f} s, {imports:.1f} s: {seconds / imports:.1f}x"
    report("8B Llama, verdict and bare imports", figure, "under 10x", seconds < 10 * imports)
    report("8B Llama, host memory", f"{peak / GIB:.2f} GiB", "3 GiB", peak < 3 * GIB)


if __name__ == "__main__":
    with Runner() as shared:
        beside_memtracker(shared)
        scaling(shared)
    big_model()
