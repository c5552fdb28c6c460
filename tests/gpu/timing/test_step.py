"""Step times of real programs on the virtual GPU."""

from dataclasses import replace

import pytest

from trainprobe.commands.options.setup import Where, make_target
from trainprobe.commands.verdict.assess import assess
from trainprobe.gpu.catalogue.cards import find_gpu
from trainprobe.gpu.timing import rates, work
from trainprobe.gpu.timing.kernels import Setting
from trainprobe.gpu.timing.step import step_time

MODEL = """
    import torch
    from torch import nn
    model = nn.Linear(4096, 4096, bias=False, device="cuda")
    optimizer = torch.optim.SGD(model.parameters())
    x = torch.randn(2048, 4096, device="cuda")
"""
PRODUCT = 2 * 2048 * 4096 * 4096  # flops; the input needs no gradient, so training takes two
LOOP = """
    for i in range(8):
        model(x).sum().backward()
        if (i + 1) % {} == 0:
            optimizer.step()
            optimizer.zero_grad()
"""


@pytest.fixture
def simulate(runner, script):
    def run(*parts, gpu="a100-40gb", **where):
        return assess(runner, Where(gpu, **where).trials(make_target(script(*parts)))[0])

    return run


def flops(found):
    return step_time(found.record.findings, found.trial.gpu).prediction.flops


def test_a_step_is_the_whole_accumulation_window(simulate):
    single, double = simulate(MODEL, LOOP.format(1)), simulate(MODEL, LOOP.format(2))
    assert (flops(single), flops(double)) == (2 * PRODUCT, 4 * PRODUCT)
    assert single.fit.samples_per_second == 2048 / single.fit.step_seconds
    assert double.fit.samples_per_second == 4096 / double.fit.step_seconds
    assert (single.fit.step_bound, single.fit.slowest_operators[0].name) == (
        "compute",
        "matrix product",
    )


def test_a_step_holds_every_optimizer_of_an_iteration_and_no_evaluation(simulate):
    found = simulate(MODEL, """
    other = nn.Linear(4096, 2048, bias=False, device="cuda")
    second = torch.optim.SGD(other.parameters())
    for i in range(6):
        for net, stepper in ((model, optimizer), (other, second)):
            net(x).sum().backward()
            stepper.step()
        with torch.no_grad():
            model(x)
    """)  # fmt: skip
    assert flops(found) == 3 * PRODUCT


def test_inference_is_one_forward_pass(simulate):
    found = simulate(MODEL.replace("optimizer =", "#"), """
    with torch.no_grad():
        for i in range(4):
            model(x)
    """)  # fmt: skip
    assert flops(found) == pytest.approx(PRODUCT)


def test_the_programs_tf32_switch_counts_and_an_oom_has_a_time(simulate):
    strict = simulate(MODEL, LOOP.format(1), memory="600MiB")
    relaxed = simulate(MODEL, "torch.set_float32_matmul_precision('high')", LOOP.format(1))
    assert strict.fit.verdict == "oom"
    assert strict.fit.step_seconds > 3 * relaxed.fit.step_seconds


def test_a_card_without_rates_says_why_there_is_no_time(runner, script):
    trial = Where("t4").trials(make_target(script(MODEL, LOOP.format(1))))[0]
    fit = assess(runner, replace(trial, gpu=replace(trial.gpu, fp32_tflops=None))).fit
    assert (fit.verdict, fit.step_seconds) == ("fits", None)
    assert any("fp32_tflops" in text for text in fit.assumptions)


def test_every_rule_serves_the_real_operators(simulate):
    found = simulate("""
    import torch
    from torch import nn
    from torch.nn import functional as F
    torch.set_default_device("cuda")
    images = nn.Sequential(
        nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.MaxPool2d(2), nn.Conv2d(16, 16, 3, groups=16),
        nn.Conv2d(16, 16, 3, groups=2), nn.ConvTranspose2d(16, 16, 2, 2), nn.GroupNorm(2, 16),
        nn.Upsample(scale_factor=2), nn.Conv2d(16, 16, 3), nn.AdaptiveAvgPool2d(3), nn.Flatten(2),
        nn.Conv1d(16, 8, 2),
    )
    words = nn.Sequential(
        nn.Embedding(9, 16), nn.TransformerEncoderLayer(16, 2, 16), nn.RMSNorm(16),
        nn.LSTM(16, 8, 2, bidirectional=True),
    )
    wide = nn.Conv2d(128, 128, 3, groups=2).to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam([*images.parameters(), *words.parameters()])
    for amp in (False, True, True):
        with torch.autocast("cuda", enabled=amp):
            x = images(torch.randn(2, 3, 32, 32)).float()
            wide(torch.randn(2, 128, 8, 8)).sum().backward()
            y = words(torch.zeros(4, 2, dtype=torch.long))[0].flatten(1)
            loss = F.cross_entropy(torch.cat([y, y], 1), torch.zeros(4, dtype=torch.long))
        row, empty = x[0, 0].detach(), torch.zeros(0, 8)
        torch.mm(empty, x[0].detach(), out=torch.empty(0, 8)), row @ row, row.sort(), row.max()
        torch.addmv(row, x[0], row), torch.baddbmm(x, x, x), torch.fft.rfft(row), row[0].softmax(0)
        (loss + x[x.argmax(0)[0]].sum()).backward()
        optimizer.step()
    """)  # fmt: skip
    activity, constants = found.record.findings, rates.fitted_constants()
    calls = [activity.operators[i] for i in set(activity.sequence)]
    families = set()
    for gpu in map(find_gpu, ("p100", "t4", "b200")):
        for call in calls:
            for kernel in work.rule_for(call.name)(call, Setting(gpu, activity.backend)):
                assert f"{kernel.kind}.bytes" in constants
                families.add(kernel.kind.partition(".")[0])
    assert families == {name.partition(".")[0] for name in constants if name.endswith(".bytes")}
    assert any("_fft_r2c" in text for text in found.fit.assumptions)
