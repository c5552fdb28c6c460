"""What a replayed iteration costs, and whether the record of a run stays small."""

import sys
import time

from measure import fit, report

STEPS = 10_000


def train(name: str, steps: int) -> None:
    import torch

    if name == "resnet50":
        import torchvision

        model, shape, dtype = torchvision.models.resnet50(), (32, 3, 224, 224), torch.float32
    elif name == "bert":
        import transformers

        model = transformers.BertForSequenceClassification(transformers.BertConfig())
        shape, dtype = (16, 128), torch.int64
    else:
        layers = torch.nn.Linear(8, 8), torch.nn.ReLU(), torch.nn.Linear(8, 8)
        model, shape, dtype = torch.nn.Sequential(*layers), (8, 8), torch.float32
    model.cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    inputs, labels = torch.zeros(shape, dtype=dtype), torch.zeros(shape[0], dtype=torch.int64)
    moments = []
    for step in range(steps):
        if step in (steps // 5, steps - 1):
            moments.append((step, time.process_time()))  # which is not simulated
        optimizer.zero_grad()
        output = model(inputs.cuda())
        scores = getattr(output, "logits", output)
        torch.nn.functional.cross_entropy(scores, labels.cuda()).backward()
        optimizer.step()
    (first, began), (last, ended) = moments
    print((ended - began) / (last - first))


def main() -> None:
    for name in ("resnet50", "bert"):
        output = fit("--gpu", "a100-40gb", "--thorough", __file__, name, 3000)[2]["output"]
        seconds = float(output.split()[-1])
        report(
            f"A replayed iteration of {name}",
            f"{seconds * 1e3:.2f} ms",
            "under 1 ms",
            seconds < 1e-3,
        )
        seconds, _, result = fit("--gpu", "a100-40gb", __file__, name, STEPS)
        outcome = f"{'complete' if result['complete'] else 'incomplete'}, {seconds:.0f} s"
        report(f"{STEPS:,} steps of {name} by default", outcome, "complete", result["complete"])
    most = int(sys.argv[1]) if sys.argv[1:] else 10**6
    whole = ("--gpu", "t4", "--thorough", "--timeout", "1h", __file__, "small")
    short, long = (fit(*whole, steps)[1] for steps in (STEPS, most))
    what = f"Host memory at {most:,} iterations against {STEPS:,}"
    report(what, f"{long / short:.2f}x", "under 1.2x", long < 1.2 * short)


if __name__ == "__main__":
    train(sys.argv[1], int(sys.argv[2])) if len(sys.argv) > 2 else main()
