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


@needs("bitsandbytes")
def test_the_steps_of_an_8_bit_optimizer_are_skipped_and_counted(fit, script):
    program = script("""
        import bitsandbytes, torch
        model, steps = torch.nn.Linear(1024, 1024).cuda(), []
        optimizer = bitsandbytes.optim.AdamW8bit(model.parameters())
        update = optimizer.update_step
        optimizer.update_step = lambda *args: steps.append(update(*args))
        for _ in range(14):  # the last runs in full, as a check
            optimizer.zero_grad()
            model(torch.ones(8, 1024).cuda()).sum().backward()
            optimizer.step()
        print("ran", len(steps) // 2, "of", optimizer.state[model.weight]["step"])
    """)
    assert "ran 6 of 14" in fit(program)["output"]


TOO_LARGE = """
    import tempfile, torch, transformers as hf

    folder = tempfile.mkdtemp()
    hf.LlamaConfig(num_hidden_layers=4, intermediate_size=1 << 18).save_pretrained(folder)
    options = {{"device_map": "auto", "dtype": torch.float16, "quantization_config": {}}}
    model = hf.AutoModelForCausalLM.from_pretrained(folder, **options)
    model.generate(torch.ones(1, 8, dtype=torch.long).cuda(), max_new_tokens=2)
"""


@needs("bitsandbytes")
def test_a_quantised_model_that_the_device_map_refuses_is_out_of_memory(fit, script):
    program = script(TOO_LARGE.format("hf.BitsAndBytesConfig(load_in_4bit=True)"))
    result, weights = fit(f"--no-weights --memory 6GiB {program}"), 4 * 3 * 4096 * (1 << 18) // 2
    assert result["verdict"] == "oom" and result["needed_bytes"] > weights, result["reason"]
    assert "refuses to load" in result["warnings"][0]


def test_a_model_that_the_device_map_offloads_is_warned_of(fit, script):
    result = fit(f"--no-weights {script(TOO_LARGE.format(None))}")
    assert result["verdict"] == "fits" and "on the CPU or the disk" in result["warnings"][0]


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


@needs("kernels")
@pytest.mark.parametrize(("backend", "verdict"), [("cpu", "fits"), (None, "unknown")])
def test_going_without_a_kernel_matters_only_if_it_is_for_the_card(fit, script, backend, verdict):
    code = f"""
        import torch
        from kernels import get_kernel
        try:
            get_kernel("someone/quick", version=1, backend={backend!r})
        except Exception:
            pass
        torch.nn.Linear(8, 8).cuda()(torch.ones(2, 8, device="cuda"))
    """
    assert fit(script(code))["verdict"] == verdict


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


def test_a_product_in_fp8(fit, script):
    program = script("""
        import torch
        layer, scale = torch.nn.Linear(2048, 8).cuda(), torch.ones((), device="cuda")
        left, right = (torch.ones(n, 512).cuda().to(torch.float8_e4m3fn) for n in (8192, 2048))
        layer(torch._scaled_mm(left, right.t(), scale, scale, out_dtype=torch.float32))
    """)
    result = fit(str(program), gpu="h100")
    assert result["verdict"] == "fits" and result["peak_allocated_bytes"] > 64 * MIB
    assert fit(str(program), gpu="a10")["verdict"] == "unknown"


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
