import pytest

from trainprobe.commands.options.setup import Where, make_target


@pytest.fixture
def trial():
    """A trial of a command line, on a T4 that is cut down to `memory`."""

    def make(command, memory="1GiB", settings=(), gpu="t4"):
        return Where(gpu, memory=memory).trials(make_target(command, settings=settings))[0]

    return make
