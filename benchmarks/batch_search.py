"""How many trials `batch` takes, whether `fit` agrees with it, and its time against one `fit`.

Name models to run only those: python benchmarks/batch_search.py resnet50 bert
"""

import importlib.util
import json
import sys
import tempfile
from pathlib import Path
from statistics import mean

from measure import EXAMPLES, HERE, fit, process, report

GPU = ("--gpu", "t4")
MOST_TRIALS = 6
MOST_FITS = 3


def targets(folder: Path) -> dict[str, list[str]]:
    (folder / "config.json").write_text('{"model_type": "gpt2"}')  # GPT-2's own sizes
    size = ["--batch-size", "{batch}"]
    return {
        "resnet50": ["torchvision:resnet50", *size],
        "bert": [str(EXAMPLES / "bert_tokens.py"), *size],
        "gpt2": [f"hf:{folder}", "--task", "causal-lm", "--seq-len", "512", *size],
        "mask-rcnn": [str(EXAMPLES / "mask_rcnn.py"), *size],
        "yolo": [str(HERE / "yolo_steps.py"), "{batch}"],
    }


def search(name: str, words: list[str]) -> int:
    seconds, _, output = process("-m", "trainprobe", "batch", "--json", "-", *GPU, *words)
    answer = json.loads(output)["results"][0]
    size, trials = answer["batch_size"], [trial["size"] for trial in answer["trials"]]
    if size is None:
        sys.exit(f"{name}: {answer['limit']}")
    (fit_seconds, _, same), (_, _, larger) = (
        fit(*GPU, *(word.replace("{batch}", str(n)) for word in words)) for n in (size, size + 1)
    )
    verdicts = same["verdict"], larger["verdict"]
    agrees = verdicts[0] == "fits" and verdicts[1] in ("tight", "oom")
    print(f"{name}: tried {trials}")
    report(f"{name}: fit at {size} and {size + 1}", ", ".join(verdicts), "fits, not", agrees)
    ratio = seconds / fit_seconds
    figure = f"{seconds:.1f} s, {ratio:.1f}x"
    report(f"{name}: the search against one fit", figure, f"< {MOST_FITS}x", ratio < MOST_FITS)
    return len(trials)


def main() -> None:
    counts = []
    with tempfile.TemporaryDirectory() as folder:
        for name, words in targets(Path(folder)).items():
            if name not in (sys.argv[1:] or [name]):
                continue
            if name == "yolo" and importlib.util.find_spec("ultralytics") is None:
                print("yolo: skipped, as ultralytics is not installed")
                continue
            counts.append(search(name, words))
    average = mean(counts)
    report("trials, on average", f"{average:.1f}", f"<= {MOST_TRIALS}", average <= MOST_TRIALS)


if __name__ == "__main__":
    main()
