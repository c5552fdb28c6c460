from dataclasses import replace

import pytest

from trainprobe.commands.options.setup import Where, make_target
from trainprobe.commands.verdict.assess import assess


@pytest.fixture(scope="session")
def ask(runner):
    """The assessment of a command line. It is simulated on an H100 unless told otherwise."""

    def ask(*words, environment=None, **where):
        if "device" not in where:
            where.setdefault("gpu", "h100")
        [trial] = Where(**where).trials(make_target(words))
        return assess(runner, replace(trial, environment=environment or {}))

    return ask
