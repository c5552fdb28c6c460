"""The simulation beside the real card. `make test-gpu` runs these on a machine that has one."""

import os

import pytest
from command import EXAMPLES

from trainprobe.commands.options.setup import Where, make_target
from trainprobe.commands.verdict.assess import assess
from trainprobe.gpu.catalogue.local import local_accelerator

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(local_accelerator() != "cuda", reason="needs a real CUDA device"),
]


def verdict(runner, target, **where):
    (trial,) = Where(**where).trials(make_target(target))
    return assess(runner, trial)


@pytest.mark.parametrize("name", ["resnet50", "efficientnet_pairs", "mask_rcnn", "bert_tokens"])
def test_simulated_and_measured_agree(runner, name):
    pytest.importorskip("transformers" if "bert" in name else "torchvision")
    target = EXAMPLES / f"{name}.py"
    measured = verdict(runner, target, device="cuda")
    real = measured.fit
    card = os.environ.get("TRAINPROBE_CARD") or measured.record.findings.device
    simulated = verdict(runner, target, gpu=card).fit
    print(name, "measured", real.breakdown_bytes, "simulated", simulated.breakdown_bytes)
    assert real.verdict == simulated.verdict == "fits"
    assert simulated.peak_allocated_bytes == pytest.approx(real.peak_allocated_bytes, rel=0.05)
    assert real.peak_device_bytes <= simulated.peak_device_range_bytes[1]


def test_a_real_oom_is_a_verdict(runner, script):
    name = script("""
        import torch
        model = torch.nn.Linear(4096, 1 << 16).cuda()
        model(torch.randn(1 << 16, 4096, device="cuda")).sum().backward()
    """)
    fit = verdict(runner, name, device="cuda", memory="8GiB").fit
    assert (fit.verdict, fit.oom_line) == ("oom", "train.py:4")
