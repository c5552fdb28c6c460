"""These run inside the virtual GPU, which cannot be uninstalled: `pytest tests/gpu/device`."""

import gc

import pytest

from trainprobe.gpu.catalogue.cards import find_gpu
from trainprobe.records.trial import Target, Trial
from trainprobe.worker.devices.select import prepare


def _use(name="t4", values="fast", memory=None):
    from trainprobe.gpu.device.card import card

    gc.collect()
    prepare(Trial(Target("script", ""), find_gpu(name), memory_bytes=memory, values=values))
    return card


prepare(Trial(Target("script", ""), find_gpu("t4")))
gc.freeze()  # or each test's collection would walk all of torch


@pytest.fixture
def use():
    """Starts afresh on the named card."""
    return _use


@pytest.fixture(autouse=True)
def card():
    return _use()


@pytest.fixture
def called(card):
    """The names of the operators that have run."""
    return lambda: [card.operators[i].name.partition("::")[2] for i in card.sequence]
