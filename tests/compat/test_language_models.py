"""Fine-tuning as it is done today, on the real packages."""

import importlib.util
from pathlib import Path

import pytest
import transformers
from command import trainprobe

pytestmark = pytest.mark.usefixtures("project")

MIB = 1 << 20
LINEAR, EMBEDDINGS = 2 * (3 * 512 * 2048 + 2 * 512 * 640), 2 * 16384 * 512  # in fine_tune.py


def needs(*names):
    missing = [name for name in names if not importlib.util.find_spec(name)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {' and '.join(missing)}")


def assumes(result, words):
    return any(words in text for text in result["assumptions"])


@pytest.fixture
def tune(fit):
    def run(flags):
        result = fit(f"--no-weights fine_tune.py {flags}")
        assert (result["verdict"], result["updates"]) == ("fits", 3), result["reason"]
        assert result["complete"], result["incomplete_reasons"]
        return result

    return run


@needs("bitsandbytes")
@pytest.mark.parametrize(("kind", "each"), [("nf4", 0.516), ("int8", 1)])
def test_quantised_lora_without_weights(tune, kind, each):
    result = tune(f"--quantize {kind} --optim paged_adamw_8bit")
    expected = each * LINEAR + 2 * EMBEDDINGS + 0.7 * MIB  # with the adapters
    assert result["phases"][0]["after_bytes"] == pytest.approx(expected, rel=0.03)


@needs("liger_kernel")
def test_liger_with_flash_attention_on_padded_batches(tune):
    result = tune("--liger --attention flash_attention_2")
    assert assumes(result, "flash-attn") and assumes(result, "Triton kernels")
    assert result["peak_allocated_bytes"] < 4 * 2 * (LINEAR + EMBEDDINGS) + 8 * 256 * 16384 * 4


def test_a_card_that_flash_attention_refuses(fit):
    result = fit("--no-weights fine_tune.py --attention flash_attention_2", gpu="t4")
    assert result["verdict"] == "unknown" and "Ampere GPUs or newer" in result["reason"]


@needs("kernels")
def test_a_kernel_from_the_hub(tune):
    assert assumes(tune("--attention kernels-community/flash-attn3"), "not downloaded")


def test_the_trainer_compiles(tune):
    assert assumes(tune("--compile"), "Inductor plans")


@needs("trl", "triton")
@pytest.mark.parametrize("trainer", ["sft", "dpo", "grpo"])
def test_trl(tune, trainer):
    result = tune(f"--trl {trainer}")
    assert assumes(result, "Triton kernels")
    assert (result["generation"] is not None) == (trainer == "grpo")


@needs("trl")
def test_a_machine_without_triton_is_warned_of(fit, script):
    program = """
        import importlib, torch
        vars(importlib.import_module("sys"))["modules"]["triton"] = None
        import trl
        torch.nn.Linear(8, 8).cuda()(torch.ones(8).cuda())
    """
    (warning,) = fit(str(Path(script(program)).resolve()))["warnings"]
    assert warning.startswith("Triton is not installed here, so trl") and "Linux" in warning


@needs("sentence_transformers")
def test_sentence_transformers(fit):
    result = fit("embeddings.py")
    assert (result["verdict"], result["updates"]) == ("fits", 4), result["reason"]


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
