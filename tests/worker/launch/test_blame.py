"""A failure of trainprobe's own code is reported as its bug, and no other failure is."""

import pytest

from trainprobe.commands.verdict.assess import assess
from trainprobe.gpu.catalogue.cards import find_gpu
from trainprobe.records.trial import Target, Trial

MODEL = "import torch; model = torch.nn.Linear(4, 4).cuda(); x = torch.ones(4).cuda()\n"
BREAK_A_LISTENER = """
from trainprobe.worker.observe.models import Models
Models.add_model = None
try:
    model(x)
except Exception:
    pass
"""
BREAK_THE_DEVICE = """
from trainprobe.gpu.device.card import card
card.sequence = None
x + 1
"""


def reason(runner, script, body):
    return assess(runner, Trial(Target("script", script(MODEL, body)), find_gpu("t4"))).fit.reason


@pytest.mark.parametrize("body", [BREAK_A_LISTENER, BREAK_THE_DEVICE], ids=["hook", "device"])
def test_our_failure_is_ours(runner, script, body):
    assert reason(runner, script, body).startswith("This is a bug in trainprobe")


@pytest.mark.parametrize(
    "body",
    ["x.view(3)", "x[7]", "x @ torch.ones(5).cuda()", "model()", "open(None)", "x.to(1.5, 2, 3)"],
)
def test_the_programs_failure_is_the_programs(runner, script, body):
    assert reason(runner, script, body).startswith("The program raised")
