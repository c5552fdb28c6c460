"""`fit` and `batch` on public projects, unmodified, on generated data.

    python benchmarks/public_projects.py CHECKOUTS [--data FOLDER] [--only fit] [NAME ...]

CHECKOUTS holds your clones under their repositories' names. A project that is not there, or whose
libraries are not installed, is skipped. Times are beyond importing the project's libraries.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import public_data as data
from measure import process

TARGET_SECONDS = {"fit": 20, "batch": 40}
OFFLINE = {"HF_HUB_OFFLINE": "1", "WANDB_MODE": "disabled", "HF_HUB_DISABLE_TELEMETRY": "1"}


@dataclass(frozen=True)
class Project:
    repository: str
    folder: str  # to start in
    words: str  # after `fit`. {0} and {1} are the folders of `data`
    size: int | None  # the usual value of :batch:, if it has that mark
    data: tuple[Callable[[Path], None], ...] = ()
    imports: str = "torch"


_VISION = "torchvision"
_RL = "gymnasium, tyro, torch.utils.tensorboard"
_HF = "datasets, peft, accelerate"
PROJECTS = {
    "nanogpt": Project(
        "karpathy/nanoGPT",
        "",
        "--gpu a100-40gb --mount data/shakespeare_char={0} "
        "train.py config/train_shakespeare_char.py --batch_size=:batch:",
        64,
        (data.characters,),
    ),
    "nanogpt-8": Project(
        "karpathy/nanoGPT",
        "",
        "--gpu a100-40gb --mount data/openwebtext={0} torchrun --standalone --nproc_per_node=8 "
        "train.py config/train_gpt2.py --wandb_log=False --batch_size=:batch:",
        12,
        (data.tokens,),
    ),
    "mnist": Project(
        "pytorch/examples",
        "mnist",
        "--gpu t4 --mount ../data={0} main.py --batch-size :batch:",
        64,
        (data.digits,),
        _VISION,
    ),
    "vae": Project(
        "pytorch/examples",
        "vae",
        "--gpu t4 --mount ../data={0} main.py --batch-size :batch:",
        128,
        (data.digits,),
        _VISION,
    ),
    "words": Project(
        "pytorch/examples",
        "word_language_model",
        "--gpu t4 main.py --accel --data {0} --batch_size :batch:",
        20,
        (data.words,),
    ),
    "dcgan": Project(
        "pytorch/examples",
        "dcgan",
        "--gpu t4 main.py --accel --dataset folder --dataroot {0}/train --batchSize :batch:",
        64,
        (data.photos,),
        _VISION,
    ),
    "imagenet": Project(
        "pytorch/examples",
        "imagenet",
        "--gpu a100-40gb main.py {0} --arch resnet50 --batch-size :batch:",
        256,
        (data.photos,),
        _VISION,
    ),
    "diffusers": Project(
        "huggingface/diffusers",
        "examples/text_to_image",
        "--gpu t4 train_text_to_image_lora.py --pretrained_model_name_or_path {0} "
        "--train_data_dir {1} --mixed_precision fp16 --validation_prompt w1 "
        "--train_batch_size :batch:",
        1,
        (data.stable_diffusion, data.captions),
        f"{_HF}; from diffusers import StableDiffusionPipeline",
    ),
    "trl": Project(
        "huggingface/trl",
        "",
        "--gpu l4 trl/scripts/sft.py --model_name_or_path {0} --dataset_name {1} --use_peft "
        "--output_dir out --report_to none --per_device_train_batch_size :batch:",
        2,
        (data.language_model, data.documents),
        f"{_HF}; from trl import SFTTrainer",
    ),
    "ppo": Project("vwxyzjn/cleanrl", "", "--gpu t4 cleanrl/ppo.py --num-envs :batch:", 4, (), _RL),
    "dqn": Project(
        "vwxyzjn/cleanrl", "", "--gpu t4 -m cleanrl.dqn --batch-size :batch:", 128, (), _RL
    ),
    "segmentation": Project(
        "milesial/Pytorch-UNet",
        "",
        "--gpu t4 --mount data={0} train.py --amp --batch-size :batch:",
        1,
        (data.masks,),
        f"{_VISION}, wandb",
    ),
    "graphs": Project(
        "pyg-team/pytorch_geometric",
        "examples",
        "--gpu t4 --mount ../data={0} mutag_gin.py --dataset RINGS --batch_size :batch:",
        128,
        (data.molecules,),
        "torch_geometric",
    ),
    "speech": Project(
        "kaituoxu/Conv-TasNet",
        "src",
        "--gpu t4 train.py --train_dir {0}/train --valid_dir {0}/valid --batch_size :batch:",
        3,
        (data.mixtures,),
        "librosa.core.audio",
    ),
    "recommender": Project(
        "facebookresearch/dlrm",
        "",
        "--gpu t4 dlrm_s_pytorch.py --use-gpu --arch-sparse-feature-size 64 "
        "--arch-mlp-bot 13-256-64 --arch-embedding-size 1000000-500000-10000-100 "
        "--data-size 1000000 --mini-batch-size :batch:",
        512,
        (),
        "sklearn.metrics, torch.utils.tensorboard",
    ),
    "forecasting": Project(
        "thuml/Time-Series-Library",
        "",
        "--gpu t4 run.py --task_name long_term_forecast --is_training 1 --root_path {0} "
        "--model_id a --model PatchTST --data ETTh1 --batch_size :batch:",
        32,
        (data.readings,),
        "datasets, sktime.datasets, reformer_pytorch, matplotlib.pyplot",
    ),
}


def generated(make: Callable[[Path], None], root: Path) -> Path:
    folder = root / make.__name__
    if not folder.exists():
        folder.mkdir(parents=True)
        make(folder)
    return folder


def command_line(command: str, project: Project, root: Path) -> list[str]:
    folders = [shlex.quote(str(generated(make, root))) for make in project.data]
    words = project.words.format(*folders)
    if command == "fit":
        words = "--no-advice " + words.replace(":batch:", str(project.size))
    return ["-m", "trainprobe", command, "--json", "-", *shlex.split(words)]


def run(name: str, checkouts: Path, root: Path, commands: list[str]) -> None:
    project = PROJECTS[name]
    folder = checkouts / project.repository.partition("/")[2] / project.folder
    imports = ["-c", f"import torch._dynamo, {project.imports}"]
    if not folder.is_dir():
        return print(f"{name}: skipped, as {project.repository} is not in {checkouts}")
    os.chdir(folder)
    if subprocess.run([sys.executable, *imports], capture_output=True, check=False).returncode:
        return print(f"{name}: skipped, as `{imports[1]}` fails")
    importing = process(*imports)[0]
    for command in commands:
        seconds, _, output = process(*command_line(command, project, root))
        result = json.loads(output)["results"][0]
        answer = result["verdict"] + ("" if result["complete"] else ", incomplete")
        if command == "batch":
            answer += f", {result['batch_size']} ({result['limited_by']})"
        beyond, target = seconds - importing, TARGET_SECONDS[command]
        met = "met" if beyond <= target and result["verdict"] != "unknown" else "MISSED"
        print(f"{name:<13}{command:<6}{answer:<38}{beyond:5.1f} s  target {target} s  {met}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkouts", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(PROJECTS))
    parser.add_argument("--data", type=Path, help="keep the generated data here for another run")
    parser.add_argument("--only", choices=TARGET_SECONDS)
    given = parser.parse_intermixed_args()
    os.environ.update(OFFLINE)
    commands, checkouts = (
        [given.only] if given.only else [*TARGET_SECONDS],
        given.checkouts.resolve(),
    )
    with tempfile.TemporaryDirectory() as temporary:
        root = (given.data or Path(temporary)).resolve()
        for name in given.names or PROJECTS:
            run(name, checkouts, root, commands)


if __name__ == "__main__":
    main()
