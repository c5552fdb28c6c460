"""Runs whose loops do not say how long they are, and that end long after they are thinned."""

import pytest
from pytest import approx

STEPS = 2_000_000
LOOPS = {
    "while": """
        while done < most:
            work(torch.ones(8, 4))
            done += 1
        """,
    "tokens, with periodic work": """
        while True:
            work(torch.ones(8, 4))
            done += 512
            if done % (512 * 4) == 0:
                spend(8)
            else:
                continue
            if most > 0 and done >= most * 512:
                break
        """,
    "a break out of the epochs": """
        for epoch in range(1000):
            for x in DataLoader(Data(80_000), 8):
                work(x)
                done += 1
                if done >= most:
                    break
            if done >= most:
                break
        """,
    "a time limit": """
        began = time.time()
        while time.time() - began < most * 10:
            work(torch.ones(8, 4))
        """,
    "folds and batches from generators": """
        for fold, _ in enumerate(each for each in range(8)):
            optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
            for epoch in range(most // 8 // 20):
                for x in (torch.ones(8, 4) for _ in range(20)):
                    work(x)
        """,
}
WORK = """
done, most = 0, int(sys.argv[1])
def work(x):
    step(x)
    spend(10)
"""


@pytest.mark.parametrize("loop", LOOPS)
def test_the_end_is_foreseen(program, planned, loop):
    (plan,) = planned(f"{program(WORK, LOOPS[loop])} {STEPS}", "30d", gpu="t4").results
    assert not plan.complete
    assert plan.as_written_seconds == approx(STEPS * (12 if "periodic" in loop else 10), rel=0.02)
    assert "cut off at about" in plan.as_written_reason


def test_a_test_that_does_not_close_in_says_nothing(program, planned):
    loop = "while done % 7 < most:\n    work(torch.ones(8, 4))\n    done += 1"
    (plan,) = planned(f"{program(WORK, loop)} 10", "30d", gpu="t4").results
    assert plan.as_written_seconds is None and "nothing says" in plan.as_written_reason


def test_a_mark_whose_end_is_hidden_is_extended_from_a_shorter_run(program, planned):
    loop = "for _ in (each for each in range(most)): work(torch.ones(8, 4))"
    (plan,) = planned(f"{program(WORK, loop)} {{steps}}", "30d", gpu="t4").results
    assert 0.85 < plan.marked_value * 10 / (30 * 86400) < 1
    assert any("was cut short" in text for text in plan.warnings)
