"""Larger questions against one small verdict, and how the cost grows with the program.

Run it on a quiet machine: python benchmarks/question_speed.py [questions] [growth]
"""

import json
import statistics
import sys
import tempfile
from pathlib import Path

import public_data
from measure import HERE, fit, process, report

LLAMA_7B = {"model_type": "llama", "dtype": "bfloat16"}  # its default sizes


def questions(folder: Path) -> None:
    small = statistics.median(fit("--gpu", "t4", HERE / "resnet_steps.py")[0] for _ in range(3))
    print(f"One small verdict, as a whole process: {small:.1f} s")
    public_data.photos(folder)
    (folder / "config.json").write_text(json.dumps(LLAMA_7B))
    photos = HERE / "resnet_photos.py", folder, "--batch-size"
    lora = "--no-weights", f"hf:{folder}", "--task", "causal-lm", "--lora", 16, "--batch-size", 1
    for what, most, words in (
        ("Three cards with remedies", 5, ("fit", "--gpu", "t4,l4,a100-40gb", *photos, 256)),
        ("A batch search", 5, ("batch", "--gpu", "t4", *photos, "{batch}")),
        ("LoRA of a 7B model", 3, ("fit", "--gpu", "a100-80gb", *lora)),
    ):
        seconds, _, output = process("-m", "trainprobe", words[0], "--json", "-", *words[1:])
        assert json.loads(output)["results"][-1]["verdict"] == "fits"
        figure = f"{seconds:.1f} s: {seconds / small:.1f}x"
        report(what, figure, f"{most}x", seconds <= most * small)


def growth() -> None:
    """With --thorough, since the time limit would otherwise hide what grows."""
    sizes = {"layers": 6, "samples": 4000, "epochs": 2}

    def cost(larger: str = "") -> tuple[float, int]:
        words = [size * (10 if name == larger else 1) for name, size in sizes.items()]
        seconds, peak, result = fit("--gpu", "h200", "--thorough", HERE / "growing_job.py", *words)
        assert result["verdict"] == "fits"
        return seconds - imports, peak

    imports = process("-c", "import torch._dynamo")[0]
    seconds, peak = cost()
    for name in sizes:
        longer, higher = cost(name)
        figure = f"{longer / seconds:.1f}x, {higher / peak:.2f}x"
        met = longer <= 10 * seconds and higher <= 2 * peak
        report(f"Ten times the {name}: time and host memory", figure, "10x, 2x", met)


if __name__ == "__main__":
    wanted = sys.argv[1:] or ["questions", "growth"]
    if "questions" in wanted:
        with tempfile.TemporaryDirectory() as temporary:
            questions(Path(temporary))
    if "growth" in wanted:
        growth()
