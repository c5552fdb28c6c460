"""What is remembered of a long run stays small, and its guessed losses fall."""

import gc

import pytest
import torch
from torch.nn import functional as F

from trainprobe.gpu.device import recipes, values


def guess(*shape):
    tensor = torch.empty(shape, device="cuda")
    values.forget(tensor)
    return tensor


def nodes():
    gc.collect()
    return sum(type(each) is values.Node for each in gc.get_objects())


def test_a_running_total_of_guesses_keeps_a_bounded_recipe():
    before, total, seen = nodes(), torch.zeros((), device="cuda"), 0
    for _ in range(10 * recipes.DEPTH):
        total += guess(4).mean()
        seen = seen + (guess(4) > 0).sum()
        assert values.freeze(seen).node.depth <= recipes.DEPTH
    assert nodes() - before < 8 * recipes.DEPTH
    assert total.isfinite() and seen.item() > 0


def test_a_long_exact_chain_stays_exact(card):
    heard = []
    card.on_read = heard.append
    before, count = nodes(), torch.zeros((), dtype=torch.int64, device="cuda")
    for _ in range(1000):
        count += 1
    assert nodes() - before < 3 * recipes.DEPTH and not heard
    assert count.item() == count.item() == 1000
    assert len(heard) == 2 and not card.guesses


def test_a_long_costly_chain_becomes_a_guess():
    x = torch.ones(2 * values.CHEAP, device="cuda")
    for _ in range(recipes.DEPTH + 1):
        x += 1
    assert not values.is_exact(x)


def test_a_moving_average_of_guesses_keeps_no_recipe_but_a_read_value_is_followed():
    average = guess(8).mul_(0.9).add_(guess(8), alpha=0.1)
    assert values.freeze(average).node.call is None
    first = average.tolist()
    assert average.mul_(2).tolist() == [2 * each for each in first]


@pytest.mark.parametrize(
    "loss",
    [
        lambda x: F.cross_entropy(x, torch.zeros(8, dtype=torch.long, device="cuda")),
        lambda x: F.mse_loss(x, guess(8, 4)),
        lambda x: F.l1_loss(x, guess(8, 4)),
        lambda x: F.binary_cross_entropy_with_logits(x, guess(8, 4)),
        lambda x: 2 * x.requires_grad_().square().mean() + 1,
    ],
)
def test_guessed_losses_fall(loss):
    found = [loss(guess(8, 4)).item() for _ in range(20)]
    assert found == sorted(set(found), reverse=True)


def test_a_total_that_normalises_is_computed():
    weights = guess(16).requires_grad_().exp()
    assert sum((weights / weights.sum()).tolist()) == pytest.approx(1)


def test_an_upload_keeps_the_values_of_its_moment():
    source = torch.arange(6)
    uploaded = source[2:].cuda()
    source.zero_()
    assert uploaded.tolist() == [2, 3, 4, 5]
