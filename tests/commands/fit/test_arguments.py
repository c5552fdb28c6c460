"""Arguments from Python that are refused before anything runs."""

import math

import pytest

import trainprobe
from trainprobe import UsageError


@pytest.mark.parametrize("ask", [trainprobe.fit, trainprobe.batch])
@pytest.mark.parametrize("epochs", [0, -1, math.inf, math.nan])
def test_epochs_must_be_finite_and_above_zero(ask, epochs):
    with pytest.raises(UsageError, match="--epochs"):
        ask("timm:resnet18", gpu="t4", epochs=epochs)


@pytest.mark.parametrize(("target", "args"), [("train.py 'open", ()), ("train.py", "--name 'open")])
def test_an_unclosed_quote_is_a_usage_error(target, args):
    with pytest.raises(UsageError, match="cannot be split into words"):
        trainprobe.fit(target, args, gpu="t4")
