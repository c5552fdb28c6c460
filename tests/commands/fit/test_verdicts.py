"""Each way that a program can end gets the verdict that it deserves."""

import pytest

MIB = 1 << 20
THREE_STEPS = """
    for _ in range(3):
        step(batch(65536))
"""


def test_the_parts_of_the_peak(program, line):
    fit = program(THREE_STEPS)
    parts = fit.breakdown_bytes
    assert (fit.verdict, fit.updates, fit.batch_size, fit.peak_phase) == (
        "fits",
        3,
        65536,
        "backward",
    )
    assert sum(parts.values()) == fit.peak_device_bytes == fit.capacity_bytes - fit.headroom_bytes
    assert parts["weights"] == pytest.approx(16 * MIB, rel=0.01)
    assert parts["optimizer_state"] == pytest.approx(32 * MIB, rel=0.01)
    assert parts["activations"] >= 768 * MIB
    phases = {phase.name: phase.after_bytes for phase in fit.phases}
    assert list(phases) == ["model loaded", "inputs", "forward", "backward", "optimizer step"]
    assert phases["model loaded"] == parts["weights"]
    assert phases["forward"] - phases["inputs"] > 700 * MIB
    assert fit.largest_modules[0].name == "Sequential.1"
    assert {line("loss = model"), line("loss.backward")} <= {s.name for s in fit.largest_lines}


def test_tight_and_oom_follow_the_capacity(program, line):
    roomy = program(THREE_STEPS)
    assert program(THREE_STEPS, memory=roomy.peak_device_bytes + MIB).verdict == "tight"
    assert program(THREE_STEPS, memory=roomy.peak_device_range_bytes[1]).verdict == "fits"
    fit = program(THREE_STEPS, memory="1GiB")
    assert fit.verdict == "oom" and 1024 * MIB < fit.needed_bytes <= roomy.peak_device_bytes
    assert fit.oom_line == line("loss = model")


def test_the_second_step_needs_more_than_the_first(script, verdict):
    source = """
        import torch
        STEPS = 1
        weight = torch.zeros(1 << 28, device="cuda", requires_grad=True)
        optimizer = torch.optim.Adam([weight], fused=True)
        for _ in range(STEPS):
            weight.exp().exp().exp().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    """
    one = verdict(script(source), memory="6.5GiB")
    assert one.verdict == "fits" and "a longer run needs more" in one.covers
    two = verdict("train.py", settings=["STEPS=2"], memory="6.5GiB")
    assert two.verdict == "oom" and "step 2" in two.reason


def test_accumulation_is_watched_through_three_updates(program):
    fit = program("""
        for index in range(10**6):
            model(batch(8)).mean().backward()
            if (index + 1) % 16 == 0:
                optimizer.step()
                optimizer.zero_grad()
    """)
    assert fit.verdict == "fits" and fit.updates >= 3 and not fit.growth


@pytest.mark.parametrize("fused", [False, True])
def test_skipped_fp16_steps_are_not_updates(program, fused):
    fit = program(
        f"""
        optimizer = torch.optim.Adam(model.parameters(), fused={fused})
        scaler = torch.amp.GradScaler(init_scale=2.0**24)
        for index in range(10**6):
            optimizer.zero_grad()
            with torch.autocast("cuda"):
                loss = model(batch(1))[0, 0].float()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        """,
        values="real",
    )
    assert fit.verdict == "fits" and fit.updates >= 3
    assert "skipped by the GradScaler" in fit.covers


def test_a_program_that_recovers_is_judged_on_what_followed(program):
    fit = program("""
        size = 1 << 24
        for _ in range(10):
            try:
                step(batch(size))
            except torch.cuda.OutOfMemoryError:
                size //= 256
    """)
    assert (fit.verdict, fit.updates) == ("fits", 9)
    assert "caught an out-of-memory error" in fit.covers


@pytest.mark.parametrize(
    "handler", ["continue", "break", "raise SystemExit(0)", "raise ValueError('too big')"]
)
def test_an_oom_without_recovery_is_oom_whatever_the_exit(program, handler):
    fit = program(f"""
        step(batch(8))
        for _ in range(10**6):
            try:
                step(batch(1 << 20))
            except RuntimeError:
                {handler}
    """)
    assert fit.verdict == "oom"


def test_inference_gets_a_verdict_that_says_so(script, verdict):
    fit = verdict(
        script("""
            import torch
            model = torch.nn.Linear(4096, 4096).cuda().eval()
            with torch.inference_mode():
                while True:
                    model(torch.randn(4096, 4096, device="cuda"))
        """)
    )
    assert (fit.verdict, fit.peak_phase) == ("fits", "evaluation")
    assert "Inference only" in fit.covers and not fit.complete


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("step(batch(8)); raise KeyError('lr')", "KeyError"),
        ("step(batch(8)); raise SystemExit(4)", "status 4"),
        ("step(batch(8)); import os; os.kill(os.getpid(), 9)", "SIGKILL"),
        ("step(batch(8).cpu())", "same device"),
        ("print('no data, so nothing to do')", "before it ran its model"),
        ("torch.ones(2).to('cuda:1')", "cuda:1"),
    ],
)
def test_no_verdict_without_evidence(program, body, cause):
    fit = program(body)
    assert fit.verdict == "unknown" and cause in fit.reason
    assert fit.peak_device_bytes is None
    assert "src/trainprobe" not in fit.traceback


def test_a_hang_is_unknown_and_keeps_what_was_seen(program):
    fit = program("import threading; step(batch(8192)); threading.Event().wait()", timeout="4s")
    assert (fit.verdict, fit.complete) == ("unknown", False)
    assert "--timeout" in fit.reason and "s after training" in fit.reason
    assert fit.updates == 1 and fit.peak_allocated_bytes > 100 * MIB


def test_a_program_that_trains_on_the_cpu_is_unknown(script, verdict):
    source = """
        import torch
        model = torch.nn.Linear(4, 4)
        optimizer = torch.optim.SGD(model.parameters())
        model(torch.ones(4)).sum().backward()
        optimizer.step()
    """
    assert "never put a tensor on the device" in verdict(script(source)).reason


def test_warnings_that_the_card_implies(program):
    body = """
        x = batch(64).bfloat16().view(1, 4, 256, 64)
        nn.functional.scaled_dot_product_attention(x @ x.mT @ x, x, x)
        step(batch(8))
    """
    warnings = " ".join(program(body).warnings)
    assert "only emulates bf16" in warnings and "falls back to the math kernel" in warnings
    assert not program(body, gpu="a100-40gb").warnings


def test_a_build_without_kernels_for_the_card(program):
    torch = pytest.importorskip("torch")
    if not (torch.version.cuda or "").startswith("13"):
        pytest.skip("needs a CUDA 13 build of torch, which leaves the P100 out")
    assert "has no kernels for the Tesla P100" in " ".join(
        program(THREE_STEPS, gpu="p100").warnings
    )


@pytest.mark.parametrize(("kept", "expected"), [(0, "fits"), (1050, "tight")])
def test_a_cache_that_would_give_way_is_not_tight(program, kept, expected):
    body = f"""
        kept = batch({kept} * 256)
        for mebibytes in range(100, 600, 50):
            batch(mebibytes * 256)
            step(batch(8))
    """
    fit = program(body, memory="2GiB")
    assert fit.peak_reserved_bytes - fit.peak_allocated_bytes > 50 * MIB
    assert fit.verdict == expected
    assert any("also runs with only" in text for text in fit.assumptions) == (expected == "fits")


def test_what_it_would_take_is_the_least_that_works(program):
    body = """
        for mebibytes in range(600, 1300, 100):
            batch(mebibytes * 256)
            step(batch(8))
    """
    fit = program(body, memory="1GiB")
    assert sum(fit.breakdown_bytes.values()) == fit.needed_bytes < 2500 * MIB
    assert program(body).peak_device_bytes > 6000 * MIB
    assert program(body, memory=fit.needed_bytes).verdict == "tight"
    assert program(body, memory=int(fit.needed_bytes * 0.98)).verdict == "oom"


def test_the_batch_size_of_an_agent_is_that_of_its_learning(program):
    fit = program("""
        for n in range(40):
            action = model(batch(1)).argmax()
            if n > 8:
                step(batch(128))
    """)
    assert fit.batch_size == 128


def test_a_second_call_in_the_same_step_does_not_change_the_batch_size(program):
    fit = program("""
        for _ in range(3):
            (model(batch(8)).sum() + model(batch(80)).sum()).backward()
            optimizer.step()
    """)
    assert fit.batch_size == 8
