"""Figures that others measured on real GPUs and published, each quoted with its source.

The rules and constants were chosen with these runs in view, so the tests guard what was reached
and do not estimate the error on new work. A source is a GitHub repository and a file in it.
"""

import functools
import json
from pathlib import Path
from typing import NamedTuple

import pytest
from command import ROOT
from sharing import Sharing

import trainprobe

MIB = 1 << 20


class Run(NamedTuple):
    source: str
    script: Path
    gpu: str
    settings: str


def rebuilt(source, script, gpu, **settings):
    """By the script that benchmarks/memory_accuracy.py runs for this source."""
    settings["model_args"] = json.dumps(settings.get("model_args", {}))
    return Run(source, ROOT / "benchmarks" / "memory_cases" / script, gpu, json.dumps(settings))


def carma(model, batch):
    source = "itu-rad/CARMA workloads/ehsan-summary.csv"
    settings = {"library": "torchvision", "input_shape": "3x224x224", "optimizer": "Adam"}
    return rebuilt(source, "carma.py", "a100-40gb", model=model, batch=batch, **settings)


def xmem(folder, model, optimizer, batch):
    source = f"Stone-ResearchLife/xMem plot/data/001-Anova/CNN/001/{folder}"
    settings = {"input_shape": "3x86x86", "optimizer": optimizer, "zero_grad": "before_backward"}
    return rebuilt(source, "xmem.py", "rtx3060", model=model, batch=batch, **settings)


def fitcheck(model, batch, tokens, attention):
    source = "Anassbzdd/fitcheck data/measurements/t4-sweep-2026-09-15.json"
    lora = {"lora_r": 32, "lora_alpha": 64, "lora_targets": [f"{each}_proj" for each in "qkvo"]}
    settings = {"input_shape": f"seq{tokens}", "attention": attention, "model_args": lora}
    settings |= {"precision": "fp16", "optimizer": "AdamW"}
    return rebuilt(source, "fitcheck.py", "t4", model=model, batch=batch, **settings)


def resident(source, gpu, model, batch, trains=True, amp=True, channels_last=False):
    settings = {"trains": trains, "amp": amp, "channels_last": channels_last}
    script = Path(__file__).parent / "scripts" / "resident_batch.py"
    return Run(source, script, gpu, json.dumps({"model": model, "batch": batch, **settings}))


def lambda_labs(folder, gpu, batch, amp=True):
    return resident(
        f"lambdal/deeplearning-benchmark pytorch/{folder}", gpu, "resnet50", batch, amp=amp
    )


def timm(table, gpu, model, batch):
    source = f"huggingface/pytorch-image-models results/benchmark-{table}.csv"
    return resident(source, gpu, model, batch, "train" in table, channels_last="nhwc" in table)


def neusight(folder, gpu):
    source = f"sitar-lab/NeuSight scripts/asplos/label/{folder}/bert_large-inf-512-8.json"
    return resident(source, gpu, "bert-large", 8, trains=False, amp=False)


CONVNEXT_V2 = rebuilt(
    "sanketpurandare/mem-run-estimator outputs/real_execution_H100.csv",
    "mem_run_estimator.py",
    "h100",
    model="convnextv2_huge.fcmae_ft_in22k_in1k_512",
    batch=32,
    input_shape="3x224x224",
    precision="fp32",
    optimizer="Adam",
    checkpointing="nonreentrant:GlobalResponseNormMlp",
)
TINYLLAMA = fitcheck("TinyLlama/TinyLlama-1.1B-Chat-v1.0", 2, 1024, "eager")
SMOLLM = fitcheck("HuggingFaceTB/SmolLM2-135M", 1, 4096, "sdpa")

# The run, which peak was published, its MiB, and the error allowed. xMem leaves out the context.
MEMORY = [
    (CONVNEXT_V2, "allocated", 15_022, 0.002),  # 0.9% of it is a bias gradient's reduction buffer
    (CONVNEXT_V2, "reserved", 19_790, 0.04),
    (TINYLLAMA, "allocated", 3_518, 0.002),
    (TINYLLAMA, "reserved", 4_226, 0.01),  # with rising segment addresses, it is 9% too low
    (SMOLLM, "allocated", 3_148, 0.002),
    (SMOLLM, "device", 3_425, 0.01),
    (carma("vgg16", 64), "device", 11_760, 0.03),  # without cuDNN's workspace, it is 23% too low
    (carma("resnet50", 128), "device", 13_236, 0.03),
    (carma("mobilenet_v2", 32), "device", 3_352, 0.03),
    (carma("efficientnet_b0", 64), "device", 6_692, 0.03),
    (xmem("ConvNeXtTiny_AdamW_200_1_22a2", "convnext_tiny", "AdamW", 200), "reserved", 3_308, 0.06),
    (xmem("ConvNeXtBase_Adam_300_1_eadb", "convnext_base", "Adam", 300), "reserved", 10_034, 0.06),
]
RAN_OUT = xmem("ConvNeXtBase_SGD_400_1_5a47", "convnext_base", "SGD", 400)

# The run, and the milliseconds of one step.
TIMES = [
    (CONVNEXT_V2, 832.6),
    (TINYLLAMA, 1423.2),
    (SMOLLM, 834.9),
    (lambda_labs("results/LambdaCloud_V100_16GB_v1", "v100-16gb", 256), 305.5),
    (lambda_labs("results/LambdaCloud_A10_v1", "a10", 224, amp=False), 638.2),
    (lambda_labs("results/A100_80GB_SXM4_v1", "a100-80gb", 1280), 803.7),
    (lambda_labs("results/1cc_H100_80GB_SXM5_v1", "h100", 1280), 456.3),
    (lambda_labs("results_v2/LambdaOD_test_1xB200_192GB_*_v2", "b200", 3328), 1076.5),
    (timm("train-amp-nchw-pt112-cu113-rtx3090", "rtx3090", "resnet18", 512), 184.9),
    (timm("train-amp-nchw-pt112-cu113-rtx3090", "rtx3090", "mobilenetv2_100", 512), 278.6),
    (timm("train-amp-nhwc-pt112-cu113-rtx3090", "rtx3090", "vgg16", 384), 703.0),
    (timm("infer-amp-nchw-pt291-cu128-4090", "rtx4090", "vit_small_patch16_224", 1024), 124.6),
    (timm("infer-amp-nchw-pt291-cu130-5090", "rtx5090", "resnet18", 1024), 51.5),
    (neusight("Tesla_T4", "t4"), 694.5),
    (neusight("NVIDIA_L4", "l4"), 409.9),
]


def name_of(value):
    return f"{json.loads(value.settings)['model']}-{value.gpu}" if isinstance(value, Run) else None


@pytest.fixture(scope="module")
def simulated(runner):
    @functools.cache
    def simulate(run):
        asked = {"gpu": run.gpu, "advice": False, "_caller": Sharing(runner)}
        return trainprobe.fit(run.script, [run.settings], **asked).results[0]

    return simulate


@pytest.mark.parametrize(("run", "kind", "mib", "tolerance"), MEMORY, ids=name_of)
def test_a_peak_matches_the_published_one(simulated, run, kind, mib, tolerance):
    fit = simulated(run)
    assert fit.verdict == "fits", fit.reason
    predicted = getattr(fit, f"peak_{kind}_bytes")
    assert predicted == pytest.approx(mib * MIB, rel=tolerance), run.source
    low, high = fit.peak_device_range_bytes
    on_device = mib * MIB + fit.peak_device_bytes - predicted
    assert low < on_device < high < 1.2 * fit.peak_device_bytes


def test_a_run_that_really_ran_out_of_memory_is_oom(simulated):
    assert simulated(RAN_OUT).verdict == "oom", RAN_OUT.source


@pytest.mark.parametrize(("run", "ms"), TIMES, ids=name_of)
def test_a_published_step_time_is_inside_the_range(simulated, run, ms):
    fit = simulated(run)
    assert fit.verdict in ("fits", "tight"), fit.reason
    low, high = fit.step_range_seconds
    assert low < ms / 1000 < high, run.source
    assert high < 2 * low  # a range that wide would hold anything
