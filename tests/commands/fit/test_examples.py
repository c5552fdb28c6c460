"""The examples, real libraries and real devices."""

import pytest
from command import EXAMPLES

GIB = 1 << 30


def example(name, *args):
    return [str(EXAMPLES / name), *map(str, args)]


def test_efficientnet_pairs(verdict):
    fit = verdict(example("efficientnet_pairs.py"))
    assert fit.verdict == "fits"
    first_step = next(line for line in fit.output.splitlines() if line.startswith("backward"))
    assert float(first_step.split()[-2]) == pytest.approx(9.07, rel=0.03)
    larger = verdict(example("efficientnet_pairs.py", "--batch-size", 16))
    assert larger.verdict == "oom" and larger.needed_bytes > 18 * GIB


def test_mask_rcnn(verdict):
    fits = [verdict(example("mask_rcnn.py", "--batch-size", size)) for size in (2, 4, 8)]
    assert [fit.verdict for fit in fits[:2]] == ["fits", "fits"]
    assert fits[2].verdict in ("tight", "oom")
    assert 3.4 * GIB < fits[0].peak_allocated_bytes < 4.2 * GIB
    assert any("shapes depend on values" in text for text in fits[0].assumptions)


def test_bert_with_each_attention(verdict):
    eager, sdpa = (verdict(example("bert_tokens.py", "--attention", a)) for a in ("eager", "sdpa"))
    assert eager.verdict == sdpa.verdict == "fits"
    # Each of 12 layers keeps probabilities, a dropout mask and its output: 9 bytes a score.
    scores = 12 * 16 * 12 * 512 * 512
    assert eager.peak_allocated_bytes - sdpa.peak_allocated_bytes == pytest.approx(9 * scores, 0.05)


def test_a_job_from_a_file(verdict):
    assert verdict([f"{EXAMPLES / 'job.py'}:job"]).verdict == "fits"


def test_no_weights_asks_for_none(script, verdict, tmp_path):
    transformers = pytest.importorskip("transformers")
    transformers.GPT2Config(n_layer=1, dtype="bfloat16").save_pretrained(tmp_path / "config-only")
    name = script("""
        import timm, torch, torchvision, transformers
        torchvision.models.resnet18(weights="DEFAULT")
        timm.create_model("test_resnet.r160_in1k", pretrained=True)
        model = transformers.AutoModelForCausalLM.from_pretrained("config-only").cuda()
        tokens = torch.zeros(1, 8, dtype=torch.long).cuda()
        model(tokens, labels=tokens).loss.backward()
    """)
    fit = verdict(name, weights=False)
    assert fit.verdict == "fits", fit.traceback
    assert fit.breakdown_bytes["weights"] == pytest.approx(2 * fit.parameters, rel=0.05)


SMALL = """
    import torch
    device = "cuda" if torch.cuda.is_available() else "cpu"
    ROWS = 4096
    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(8))).to(device)
    optimizer = torch.optim.Adam(model.parameters(), foreach=True)
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(ROWS, 256, device=device)).square().mean().backward()
        optimizer.step()
"""


def test_the_cpu_measures_the_tensors_that_the_simulation_predicts(script, verdict):
    measured, simulated = verdict(script(SMALL), device="cpu"), verdict("train.py")
    assert (measured.verdict, measured.basis) == ("fits", "measured")
    assert sum(measured.breakdown_bytes.values()) == measured.peak_device_bytes
    cublas = 2 * 8_519_680
    assert measured.peak_allocated_bytes == pytest.approx(
        simulated.peak_allocated_bytes - cublas, 0.02
    )


def test_outgrowing_the_limit_on_the_cpu_is_a_verdict(script, verdict):
    fit = verdict(script(SMALL), settings=["ROWS=1000000"], device="cpu", memory="1GiB")
    assert fit.verdict == "oom"


def test_a_program_that_insists_on_cuda_is_pointed_to_the_simulation(program):
    fit = program("step(batch(8))", device="cpu")
    assert fit.verdict == "unknown" and "--gpu" in fit.reason
