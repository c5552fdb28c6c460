"""Scripts, jobs and the built-in cases, measured on the CPU and simulated."""

import pytest
from benchmarking import ask, by_mode
from command import EXAMPLES

from trainprobe import UsageError
from trainprobe.commands.bench.command import answer, make_order, make_trials
from trainprobe.commands.options.setup import Where

SETUP = """
    import torch
    from torch import nn

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = nn.Sequential(nn.Linear(16, 8), nn.ReLU(), nn.Linear(8, 4)).to(device)
    x = torch.randn(6, 16, device=device)
"""
TRAIN = """
    torch.set_float32_matmul_precision("medium")
    teacher = nn.Linear(16, 400).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    with torch.no_grad():
        model(x[:1])
    while True:
        with torch.no_grad():
            wanted = teacher(x)[:, :4]
        try:
            with torch.autocast(device, dtype=torch.bfloat16):
                nn.MSELoss()(model(x), wanted).backward()
        except Exception:
            continue
        optimizer.step()
"""
FORWARD_FLOPS = 2 * (16 * 8 + 8 * 4)  # per sample


def flops(row):
    return row.tflops * row.ms_per_sample * 1e9


def test_a_script_gives_its_model_batch_and_optimizer(runner, script):
    result = ask(runner, script(SETUP, "model = torch.compile(model)", TRAIN), modes="fp32,bf16")
    fp32, bf16 = result.rows
    assert (fp32.case, fp32.step, fp32.batch_size) == ("train.py", "training", 6)
    assert flops(fp32) == pytest.approx(3 * FORWARD_FLOPS - 2 * 16 * 8)
    assert fp32.max_error == 0 < bf16.max_error
    assert "SGD" in " ".join(result.assumptions)


def test_a_script_is_resized_and_can_be_timed_for_inference(runner, script):
    result = ask(runner, script(SETUP, TRAIN), modes="fp32", batch_sizes="1,20")
    assert [row.batch_size for row in result.rows] == [1, 20]
    assert flops(result.rows[0]) == pytest.approx(flops(result.rows[1]))
    [row] = ask(runner, "train.py", modes="fp32", train=False).rows
    assert (row.step, flops(row)) == ("inference", pytest.approx(FORWARD_FLOPS))


@pytest.mark.parametrize("gradients", [False, True])
def test_an_endless_inference_script_is_stopped(runner, script, gradients):
    name = script(SETUP, f"torch.set_grad_enabled({gradients})\nwhile True: model(x)")
    [row] = ask(runner, name, modes="fp32").rows
    assert (row.step, row.batch_size, row.status) == ("inference", 6, "ok")


@pytest.mark.parametrize(
    ("ending", "words"), [("", "never called a module"), ("model(x)\n1 / 0", "ZeroDivisionError")]
)
def test_a_script_that_gives_no_model_is_no_answer(runner, script, ending, words):
    result = ask(runner, script(SETUP, ending))
    assert (result.rows, result.exit_status) == ([], 3)
    assert words in result.reason


def test_a_job_is_timed_per_batch_under_accumulation(runner):
    job = [f"{EXAMPLES / 'job.py'}:job", "--batch-size", "2", "--accumulate", "2"]
    [row] = ask(runner, job, modes="bf16+channels-last").rows
    assert (row.step, row.batch_size, row.standing) == ("training", 2, "baseline")
    assert 1e-4 < row.max_error < 0.05


def test_the_cases_have_their_published_shapes(runner):
    result = ask(runner, None, gpu="a100-80gb", modes="fp32")
    pixels = 128 * 128
    unet = 3 * 32 + 32 * 64 / 4 + 64 * 64 / 16 + 128 * 32 / 4 + 64 * 3
    expected = {
        ("conv64", 32): 2 * 9 * 64 * 64 * 56 * 56,
        ("unet128", 16): 2 * 9 * unet * pixels,
        ("matmul", 16): 2 * 1024**3,
        ("attention", 16): 2 * 6 * 512**3,
    }
    found = {(row.case, row.batch_size): flops(row) for row in result.rows if row.batch_size > 1}
    assert found == pytest.approx(expected, rel=0.05)
    assert [row.batch_size for row in result.rows[::2]] == [1] * 4


def test_simulated_rows_leave_empty_what_they_cannot_know(runner):
    result = ask(runner, "conv64", gpu="a100-80gb", batch_sizes=256, train=True)
    rows = by_mode(result)
    assert {(row.basis, row.max_error) for row in result.rows} == {("simulated", None)}
    assert (rows["fp32+autotune"].status, rows["fp32+autotune"].ms_per_batch) == (
        "not-predicted",
        None,
    )
    assert rows["fp32"].ms_per_batch > rows["tf32"].ms_per_batch
    assert rows["default"].ms_per_batch == pytest.approx(rows["tf32"].ms_per_batch, rel=0.01)
    assert rows["fp16"].speedup > 1.5
    [advice] = result.recommendations
    assert not advice.accuracy_measured
    assert "NOT measured" in advice.reason


def test_a_t4_lacks_tf32_and_emulates_bf16(runner, script):
    rows = by_mode(ask(runner, script(SETUP, TRAIN), gpu="t4"))
    assert rows["tf32"].status == "unsupported"
    assert (rows["bf16"].emulated, rows["fp16"].emulated) == (True, False)
    assert rows["fp16"].status == "ok"


def test_an_emulated_mode_is_not_recommended_on_a_prediction(runner):
    result = ask(runner, "torchvision:resnet18 --batch-size 2", gpu="t4", modes="fp32,bf16")
    assert by_mode(result)["bf16"].standing == "faster"
    assert result.recommendations[0].mode == "fp32"


def test_a_mode_that_does_not_fit_does_not_stop_one_that_does(runner):
    result = ask(runner, "matmul", gpu="t4", modes="fp32,fp16-true", batch_sizes="2500,99999")
    assert [row.status for row in result.rows] == ["oom", "ok", "oom", "oom"]
    assert result.rows[1].peak_bytes == pytest.approx(2 * 2500 * 2 * 1024**2, rel=0.01)


def test_the_measuring_path_for_cuda_runs_on_the_virtual_gpu(runner, script):
    source = """
        import torch
        from torch import nn
        from trainprobe.worker.tasks.bench import task
        from trainprobe.worker.tasks.bench import workload

        task.simulate = task.measure  # with lanes, the allocator's peaks and the loss scale
        task.Workload = lambda subject, has_values: workload.Workload(subject, True)

        model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 2, 3)).cuda()
        optimizer = torch.optim.Adam(model.parameters())
        model(torch.randn(2, 3, 8, 8).cuda()).sum().backward()
    """
    order = make_order("fp32,autotune,fp16+channels-last,bf16-true", duration=0.001)
    [trial] = make_trials(script(source), (), order, Where("a100-80gb", values="real"))
    result = answer(runner, [trial])
    assert [row.status for row in result.rows] == ["ok"] * 4, result.traceback
    assert all(row.rounds >= 8 and row.peak_bytes for row in result.rows)
    errors = [row.max_error for row in result.rows]
    assert errors[0] == errors[1] == 0 < errors[2] < errors[3] < 0.05


@pytest.mark.parametrize(
    ("words", "options", "message"),
    [
        ("conv46", {}, "Did you mean conv64"),
        ("conv64 --device cpu", {}, "Options go before"),
        ("timm:resnet18 --precision bf16", {}, "Put --modes before"),
        ("timm:resnet18 --batch-size {batch}", {}, "use --batch-sizes"),
        ("timm:resnet18 --inference", {"train": True}, "contradict"),
        (None, {"modes": "bf61"}, "Did you mean bf16"),
        (None, {"modes": "fp16+bf16"}, "sets precision twice"),
        (None, {"modes": "threads=0"}, "Unknown mode"),
        (None, {"modes": ","}, "is empty"),
        (None, {"batch_sizes": "1,0"}, "whole numbers above 0"),
        (None, {"tolerance": "-1"}, "negative"),
        (None, {"tolerance": "nan"}, "not a fraction"),
    ],
)
def test_mistakes_are_refused_before_any_work(words, options, message):
    with pytest.raises(UsageError, match=message):
        ask(None, words, **options)
