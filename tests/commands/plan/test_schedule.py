"""Whatever a program's shape, each part of its time is counted as often as it really happens."""

import pytest
from pytest import approx

from trainprobe import UsageError

EPOCHS = """
spend(5000)
training, held_out = DataLoader(Data(1000, 5), 10), DataLoader(Data(500, 1), 10)
for epoch in range(30):
    for x in training:
        step(x)
    validate(held_out)
    save()
    spend(200)
spend(4000)
"""
EPOCH = 100 * (100 + 50) + 50 * (20 + 10) + 300 + 200


def near(seconds):
    return approx(seconds, rel=0.02)


def test_every_part_is_counted_and_the_slow_end_decides(program, planned):
    # Ten epochs would fit if nothing ran late.
    budget = 9000 + 10.1 * EPOCH
    result = planned(program(EPOCHS), budget)
    (plan,) = result.results
    assert (result.exit_status, plan.basis, plan.epochs, plan.samples) == (0, "measured", 9, 1000)
    assert plan.parts_seconds == {
        "startup": near(5000),
        "stages": 0,
        "training": near(9 * 100 * 100),
        "input": near(9 * 100 * 50),
        "validation": near(9 * (50 * 30)),
        "saving": near(9 * 300),
        "other": near(9 * 200),
        "finish": near(4000),
    }
    assert sum(plan.parts_seconds.values()) == approx(plan.total_seconds)
    assert plan.total_seconds < plan.total_range_seconds[1] <= budget
    assert plan.as_written_seconds == near(9000 + 30 * EPOCH)
    assert plan.settings == {"samples": 1000, "batch_size": 10, "epochs": 9}


def test_a_simulated_run_counts_the_host_and_not_the_simulator(program, planned):
    (plan,) = planned(program(EPOCHS), "100h", gpu="t4", epochs=4, samples=2000).results
    assert plan.parts_seconds["training"] < 400  # 80,000 s passed inside the model's calls
    assert plan.parts_seconds["input"] == near(4 * 2000 * 5)
    assert plan.parts_seconds["validation"] == near(4 * 500)
    assert plan.input.sets_pace and plan.input.batch_seconds == near(50)


SHAPES = {
    "validation in some epochs": (
        """
        for epoch in range(200):
            for x in DataLoader(data, 10):
                step(x)
            if (epoch + 1) % 10 == 0:
                validate(held_out)
        """,
        200 * 100 * 100 + 20 * 20_000,
    ),
    "validation after some batches": (
        """
        for epoch in range(3):
            for index, x in enumerate(DataLoader(data, 10)):
                step(x)
                if index % 25 == 24:
                    validate(held_out)
        """,
        3 * (100 * 100 + 4 * 20_000),
    ),
    "accumulation": (
        """
        for epoch in range(3):
            for index, x in enumerate(DataLoader(data, 10)):
                model(x).sum().backward()
                if index % 4 == 3:
                    optimizer.step()
                    spend(400)
        """,
        3 * (100 * 100 + 25 * 400),
    ),
    "steps without a loader": (
        """
        for count in range(5000):
            spend(10)
            step(torch.ones(10, 4))
            if count % 1000 == 999:
                validate(held_out)
        """,
        5000 * 110 + 5 * 20_000,
    ),
    "steps that draw from a loader": (
        """
        batches = iter(DataLoader(Data(100_000, 2), 10))
        for count in range(5000):
            step(next(batches))
        """,
        5000 * 120,
    ),
    "slices of a tensor": (
        """
        everything = torch.ones(2000, 4)
        for epoch in range(7):
            for start in range(0, 2000, 10):
                step(everything[start : start + 10])
            save()
        """,
        7 * (200 * 100 + 300),
    ),
    "one batch in an epoch": (
        """
        loader = DataLoader(Data(10), 10)
        for epoch in range(500):
            for x in loader:
                step(x)
            save()
        """,
        500 * 400,
    ),
    "a test after the last epoch": (
        """
        for epoch in range(4):
            for x in DataLoader(data, 10):
                step(x)
        validate(held_out)
        """,
        4 * 100 * 100 + 20_000,
    ),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_the_time_of_the_program_as_it_is_written(program, planned, shape):
    loop, seconds = SHAPES[shape]
    data = "data, held_out = Data(1000), DataLoader(Data(10_000), 10)\n"
    (plan,) = planned(program(data, loop), "30d").results
    assert plan.as_written_seconds == near(seconds)


@pytest.mark.parametrize("loop", ["for _ in range(10**6):", "while True:"])
def test_a_program_that_counts_steps_is_told_how_many_fit(program, planned, loop):
    (plan,) = planned(program(loop, " step(torch.ones(8, 4))"), 105_000).results
    assert plan.settings["steps"] == near(1000)
    assert plan.samples == 8 * plan.settings["steps"]


def test_a_stream_needs_its_length(program, planned):
    name = program("""
        class Stream(IterableDataset):
            def __iter__(self):
                while True:
                    yield torch.ones(4)
        for x in DataLoader(Stream(), 10):
            step(x)
        """)
    with pytest.raises(UsageError, match=r"iterable.*Pass --samples N"):
        planned(name, "1d")
    assert planned(name, 53_000, samples=1000).results[0].epochs == 5
    assert planned(name, 53_000, epochs=5).results[0].samples == 1000


def test_a_validation_stream_is_not_counted_in_silence(program, planned):
    name = program("""
        class Stream(IterableDataset):
            def __iter__(self):
                return (torch.ones(4) for _ in range(10_000))
        for x in DataLoader(Data(100), 10):
            step(x)
        validate(DataLoader(Stream(), 10))
        """)
    assert any("--reserve" in text for text in planned(name, "1d").results[0].warnings)


def test_a_job_has_the_samples_that_it_states(clocked, planned):
    name = clocked("""
        import torch, trainprobe
        def loss(model, x):
            spend(100)
            return model(x).sum()
        parts = lambda: torch.nn.Linear(4, 4), lambda n: torch.ones(n, 4), loss
        job, unsized = trainprobe.Job(*parts, samples=800), trainprobe.Job(*parts)
        """)
    (plan,) = planned(f"{name}:job --batch-size 4 --accumulate 2", 65_000).results
    assert (plan.epochs, plan.epoch_seconds) == (3, near(200 * 100))
    with pytest.raises(UsageError, match="Pass --samples N"):
        planned(f"{name}:unsized", "1h")


def test_a_trainer_evaluates_and_saves_as_often_as_it_says(program, planned):
    pytest.importorskip("transformers")
    name = program("""
        from transformers import Trainer, TrainingArguments
        class Wrapped(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.net = model
            def forward(self, x, labels):
                return {"loss": self.net(x).sum()}
        rows = [{"x": torch.ones(4), "labels": 0}]
        arguments = TrainingArguments(
            "out", per_device_train_batch_size=10, per_device_eval_batch_size=10,
            num_train_epochs=4, eval_strategy="steps", eval_steps=100, report_to=[],
        )
        Trainer(Wrapped(), arguments, train_dataset=rows * 5000, eval_dataset=rows * 2000).train()
        """)
    (plan,) = planned(name, "30d").results
    assert plan.as_written_seconds == near(4 * 500 * 100 + 20 * 200 * 20)
