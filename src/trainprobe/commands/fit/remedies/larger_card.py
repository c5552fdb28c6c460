"""The smallest listed card that the run fits on."""

from dataclasses import replace

from trainprobe.commands.fit.case import Case, Recipe, Tested
from trainprobe.commands.verdict.assess import assess
from trainprobe.commands.verdict.room import wanted_room
from trainprobe.gpu.catalogue.cards import all_gpus

_CARDS = 4
_HOPE = 0.97  # another card has other kernels and another context


def larger_card(case: Case) -> Tested | None:
    fit = case.base.fit
    wanted = _HOPE * wanted_room(fit, case.activity) if fit.peak_device_bytes else 0
    least = max(round(wanted), fit.peak_device_bytes or 0, fit.capacity_bytes or 0)
    cards = sorted(all_gpus(), key=lambda gpu: gpu.memory_bytes)
    for _ in range(_CARDS):
        if (gpu := next((card for card in cards if card.memory_bytes > least), None)) is None:
            break
        trial = replace(case.trial, gpu=gpu, memory_bytes=None, explain_oom=False)
        after = assess(case.runner, trial, case.epochs)
        if after.fit.verdict == "fits":
            return Tested(f"Use {gpu.name}, the smallest listed card that it fits on.", after)
        least = round(gpu.memory_bytes * 1.01)  # cards of one size differ by a few megabytes
    return None


RECIPE = Recipe(larger_card, order=70, combines=False)
