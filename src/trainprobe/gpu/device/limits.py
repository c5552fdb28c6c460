"""What the virtual GPU cannot do, and what the real card would do badly."""

import re
import traceback

import torch

from trainprobe.gpu.device import native
from trainprobe.gpu.device.card import card
from trainprobe.gpu.device.install import BUILD_ARCHITECTURES
from trainprobe.gpu.libraries.stand_ins import triton
from trainprobe.gpu.operators.products import PRODUCTS

_NATIVE_EXTENSIONS = (
    "xformers", "apex", "transformer_engine", "cupy", "mamba_ssm", "causal_conv1d", "unsloth",
    "vllm", "pynvml", "flash_attn_2_cuda", "flash_attn_3",
)  # fmt: skip
_DRIVER = ("no NVIDIA driver", "CUDA driver version", "not compiled with CUDA", "No CUDA GPUs")
_UNSERVED = re.compile(r"triton$|flash_attn\.\S+")  # neither can be had on every system
_NO_KERNEL = re.compile(r"Could not run '(\S+)' with arguments from the '(\w*)PrivateUse1'")


def obstacle(error: BaseException | None) -> str:
    """What stood in the simulation's way, if anything did. `error` is what ended the program."""
    if card.refusals:
        return card.refusals[0]
    if error is None:
        return ""
    text = str(error)
    if extension := _extension(error):
        return native.reason(extension)
    if isinstance(error, ImportError) and (missing := _UNSERVED.match(error.name or "")):
        return f"it needs {missing[0]}, which is not installed here"
    if match := _NO_KERNEL.search(text):
        return f"{match[1]} on {match[2].lower() or 'dense'} tensors is not modelled"
    if "privateuse" in text.lower() or any(sign in text for sign in _DRIVER):
        return f"a call needs the real CUDA driver ({text.splitlines()[0]})"
    return ""


def _extension(error: BaseException) -> str:
    """The native package that the error or its cause passed through, or says is missing."""
    packages: set[str] = set()
    for link in filter(None, (error, error.__cause__)):
        frames = [frame for frame, _ in traceback.walk_tb(link.__traceback__)]
        packages |= {native.package_of(frame) for frame in frames}
        if isinstance(link, ImportError):
            packages |= set(re.findall(r"\w+", str(link).lower().replace("-", "_")))
    return next((name for name in _NATIVE_EXTENSIONS if name in packages), "")


def card_warnings() -> list[str]:
    gpu, found = card.gpu, triton.absence()
    if card.kind != "cuda":
        return []
    if gpu.capability < (8, 0) and _multiplies_in("bfloat16"):
        found.append(
            f"The {gpu.title} only emulates bf16, although is_bf16_supported() says yes. "
            "fp16 with a GradScaler is much faster there."
        )
    if BUILD_ARCHITECTURES and not any(map(_serves_card, BUILD_ARCHITECTURES)):
        major, minor = gpu.capability
        found.append(
            f"This build of torch ({torch.__version__}) has no kernels for the {gpu.title} "
            f"(capability {major}.{minor}), so its first operator would fail there. "
            "Install a build that supports the card."
        )
    return found


def _multiplies_in(dtype: str) -> bool:
    calls = (card.operators[index] for index in card.ran.union(card.sequence))
    return any(
        call.name in (*PRODUCTS.split(), "aten::convolution")
        and any(output.dtype == dtype for output in call.outputs)
        for call in calls
    )


def _serves_card(architecture: str) -> bool:
    """Binaries serve later cards of their own generation; PTX serves every later card."""
    match = re.match(r"(sm|compute)_(\d+)(\d)", architecture)
    if match is None:
        return False
    built = int(match[2]), int(match[3])
    same_generation = built[0] == card.gpu.capability[0]
    return built <= card.gpu.capability and (match[1] == "compute" or same_generation)
