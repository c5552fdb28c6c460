"""Sizes that come from guesses, or from masks too large to compute."""

import pytest
import torch

from trainprobe.gpu.device import ends, values

SIDE = 1 << 13


@pytest.fixture(autouse=True)
def typical_afterwards():
    yield
    ends.set_end("typical")


def guess(*shape):
    tensor = torch.empty(shape, device="cuda")
    values.forget(tensor)
    return tensor


def rand(*shape):
    return torch.rand(shape, device="cuda")


def steps():
    return torch.arange(SIDE, device="cuda")


def shape_guesses(card):
    return [each.operator for each in card.guesses if each.kind == "shape"]


@pytest.mark.parametrize(
    ("make", "share"),
    [
        (lambda: rand(SIDE, SIDE) < 0.01, 0.01),
        (lambda: ((r := rand(SIDE, SIDE)) > 0.2).logical_and_(r < 0.3).T, 0.1),
        (lambda: (r := rand(SIDE, SIDE) < 0.1) & r.T, 0.01),
        (lambda: torch.empty(SIDE, SIDE, device="cuda").bernoulli_(0.05), 0.05),
        (lambda: torch.randint(50, (SIDE, SIDE), device="cuda") == 3, 0.02),
        (lambda: (steps()[:, None] - steps()).abs().float() < 41, 0.00986),
    ],
)
def test_a_huge_mask_is_counted_from_a_sample(make, share, card):
    mask = make()
    found = len(mask.nonzero())
    assert share <= found / SIDE**2 <= 1.1 * share
    assert not card.guesses
    assert len(mask.nonzero()) == found


def test_the_sum_of_a_huge_mask_agrees_with_it():
    mask = rand(SIDE, SIDE) < 0.01
    assert mask.sum().item() == len(mask.nonzero())


def test_a_huge_guessed_mask_is_still_a_guess(card):
    mask = guess(SIDE, SIDE) > 2
    assert len(mask.nonzero()) / SIDE**2 == pytest.approx(0.023, rel=0.1)
    assert shape_guesses(card)
    ends.set_end("most")
    assert len(mask.nonzero()) == mask.sum().item() == SIDE**2


def test_a_huge_mask_that_cannot_be_sampled_is_all_true(card):
    assert len((rand(SIDE, SIDE).cumsum(0) < 1).nonzero()) == SIDE**2
    assert shape_guesses(card)


def nms(x):
    torchvision = pytest.importorskip("torchvision")
    return len(torchvision.ops.nms(guess(len(x), 4), x, 0.5))


SIZES = {
    "mask": (lambda x: len(x[x > 1]), 1000),
    "masked_select": (lambda x: len(x.masked_select(~(x > 1))), 1000),
    "where": (lambda x: len(torch.where(guess(1000, 8).argmax(1) == 3)[0]), 1000),
    "unique": (lambda x: len((x * 4).round().unique()), 1000),
    "unique rows": (lambda x: len(guess(1000, 2).round().unique(dim=0)), 1000),
    "nms": (nms, 1000),
    "item": (lambda x: ((x > 1) & (x < 2)).sum().item(), 1000),
    "tolist": (lambda x: (x.view(2, 500) > 1).long().sum(1).tolist()[0], 500),
    "slice": (lambda x: len(x[: (x > 1).sum()]), 1000),
    "size": (lambda x: len(torch.zeros((x > 1).count_nonzero())), 1000),
}


@pytest.mark.parametrize("name", SIZES)
def test_each_end_of_a_guessed_size(name, use):
    size, most = SIZES[name]
    found = []
    for end in ("fewest", "typical", "most"):
        card = use()
        ends.set_end(end)
        found.append(size(guess(1000)))
        assert shape_guesses(card)
    assert 2 == found[0] < found[1] < found[2] == most


@pytest.mark.parametrize(("end", "largest"), [("fewest", 125), ("most", 1000)])
def test_bins_keep_their_total(end, largest):
    ends.set_end(end)
    counts = guess(1000, 8).argmax(1).bincount()
    assert max(counts.tolist()) == largest
    assert len(torch.repeat_interleave(counts)) == sum(counts.tolist()) == 1000


def test_guessed_repeats():
    repeats, found = guess(100).exp().long(), []
    for end in ("fewest", "typical", "most"):
        ends.set_end(end)
        found.append(len(guess(100).repeat_interleave(repeats)))
    assert found[0] <= found[1] < found[2]


@pytest.mark.parametrize("end", ["fewest", "most"])
def test_what_the_data_cannot_change_stays(end):
    ends.set_end(end)
    x = guess(1000)
    top = torch.zeros_like(x, dtype=torch.bool).scatter_(0, x.topk(10).indices, True)
    assert len(x[top]) == top.sum().item() == 10
    assert len(x[torch.arange(1000, device="cuda") < 7]) == 7
    assert not (x.isnan().any() or x.isinf().any() or (~x.isfinite()).sum())


def test_a_rare_selection_is_reached_at_the_far_end(card):
    assert not (guess(100) > 9).any() and shape_guesses(card)
    ends.set_end("most")
    assert (guess(100) > 9).any()


def test_an_integer_that_is_only_read_decides_no_shape(card):
    chosen = guess(64, 10).argmax(1)
    (chosen == torch.zeros_like(chosen)).sum().item(), chosen[0].item(), chosen.tolist()
    assert not shape_guesses(card)
    guess(64)[: chosen.max()]
    assert shape_guesses(card) == ["Tensor.__index__"]
