"""Arguments from Python that are refused before anything runs."""

import inspect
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


@pytest.mark.parametrize("name", ["fit", "batch", "plan", "check", "bench"])
def test_shared_options_reach_every_function_that_runs_a_target(name):
    parameters = inspect.signature(getattr(trainprobe, name)).parameters
    assert {"gpu", "set", "timeout", "verbose"} <= parameters.keys()
    assert ("memory" in parameters) == (name in ("fit", "batch", "plan"))


def test_an_option_of_another_command_is_refused():
    with pytest.raises(TypeError, match="memory"):
        trainprobe.check("timm:resnet18", memory="1GiB")
