"""Fine-tuning as it is done today, on the real packages."""

import importlib.util

import pytest
import transformers
from command import trainprobe

pytestmark = pytest.mark.usefixtures("project")

MIB = 1 << 20
LINEAR, EMBEDDINGS = 2 * (3 * 512 * 2048 + 2 * 512 * 640), 2 * 16384 * 512  # in fine_tune.py


def needs(*names):
    missing = [name for name in names if not importlib.util.find_spec(name)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {' and '.join(missing)}")


@pytest.fixture
def tune(probe):
    def run(flags):
        found = probe(f"fine_tune.py {flags}", weights=False)
        assert found.fit.verdict == "fits" and found.fit.updates == 3, found.fit.reason
        return found.fit, {call.name for call in found.activity.operators}

    return run


@needs("bitsandbytes")
@pytest.mark.parametrize(("kind", "each"), [("nf4", 0.516), ("int8", 1)])
def test_quantised_lora_without_weights(tune, kind, each):
    fit, _ = tune(f"--quantize {kind} --optim paged_adamw_8bit")
    expected = each * LINEAR + 2 * EMBEDDINGS + 0.7 * MIB  # with the adapters
    assert fit.phases[0].after_bytes == pytest.approx(expected, rel=0.03)


@needs("liger_kernel")
def test_liger_with_flash_attention_on_padded_batches(tune):
    fit, names = tune("--liger --attention flash_attention_2")
    assert {"trainprobe::flash_attention_backward", "triton::liger_cross_entropy_kernel"} <= names
    assert fit.peak_allocated_bytes < 4 * 2 * (LINEAR + EMBEDDINGS) + 8 * 256 * 16384 * 4


@needs("kernels")
def test_a_kernel_from_the_hub(tune):
    fit, names = tune("--attention kernels-community/flash-attn3")
    assert "trainprobe::flash_attention" in names
    assert any("not downloaded" in text for text in fit.assumptions)


@needs("trl", "triton")
@pytest.mark.parametrize("trainer", ["sft", "dpo", "grpo"])
def test_trl(tune, trainer):
    fit, names = tune(f"--trl {trainer}")
    assert any(name.startswith("triton::") for name in names)
    assert (fit.generation is not None) == (trainer == "grpo")


@needs("sentence_transformers")
def test_sentence_transformers(probe):
    fit = probe("embeddings.py").fit
    assert fit.verdict == "fits" and fit.updates == 4, fit.reason


@needs("deepspeed")
@pytest.mark.parametrize(
    ("flags", "each"), [("1", 2 + 16 / 4), ("2 offload", 2 + 2 / 8), ("3", (2 + 2 + 16) / 4)]
)
def test_zero_holds_its_share(probe, flags, each):
    """Bytes for each parameter, as Adam ends: 16-bit weights, and a share of 16 in fp32.

    Stage 3 also keeps its share of the 16-bit gradients. Offloading keeps one layer's.
    """
    fit = probe(f"zero.py {flags} 8192", nproc=4).fit
    held = next(phase.after_bytes for phase in fit.phases if phase.name == "optimizer step")
    assert held == pytest.approx(each * 8 * 8192**2, rel=0.03)


@needs("bitsandbytes", "liger_kernel")
def test_the_one_line_question(tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8}
    transformers.LlamaConfig(num_hidden_layers=2, **sizes).save_pretrained(tmp_path / "model")
    flags = ["--lora", "8", "--quantize", "nf4", "--precision", "fp16"]
    options = ["--gpu", "t4", "--memory", "1.6GiB"]
    done = trainprobe("fit", *options, f"hf:{tmp_path / 'model'}", *flags)
    (fit,) = done.json["results"]
    remedies = {remedy["change"]: remedy["verdict"] for remedy in fit["remedies"]}
    assert fit["verdict"] == "oom" and remedies["Pass --fused-loss."] == "fits"
