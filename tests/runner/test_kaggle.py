"""A notebook as it comes from Kaggle, unedited, through the real command."""

import json
from pathlib import Path

import pytest
from command import trainprobe

CELLS = [
    """!pip install -q timm
import csv, os, torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset
from kaggle_secrets import UserSecretsClient
key = UserSecretsClient().get_secret("wandb")""",
    """class CFG:
    root = "/kaggle/input/leaves"
    batch_size = 4
    folds = 5
    epochs = 2""",
    """class Leaves(Dataset):
    def __init__(self, rows):
        self.rows = rows
    def __len__(self):
        return len(self.rows)
    def __getitem__(self, index):
        name, label = self.rows[index]
        image = Image.open(f"{CFG.root}/images/{name}")
        return torch.tensor(list(image.tobytes())).view(1, 8, 8) / 255, int(label)""",
    """rows = list(csv.reader(open("../input/leaves/train.csv")))
for fold in range(CFG.folds):
    train = Leaves([row for i, row in enumerate(rows) if i % CFG.folds != fold])
    model = nn.Sequential(
        nn.Upsample(2048), nn.Conv2d(1, 32, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    ).cuda()
    if torch.cuda.device_count() > 1:
        model = nn.DataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters())
    for epoch in range(CFG.epochs):
        for x, y in DataLoader(train, CFG.batch_size, shuffle=True):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x.cuda()), y.cuda()).backward()
            optimizer.step()
    torch.save(model.state_dict(), f"/kaggle/working/fold{fold}.pt")""",
]


@pytest.fixture
def ask(tmp_path):
    image = pytest.importorskip("PIL.Image")
    images = tmp_path / "data/leaves/images"
    images.mkdir(parents=True)
    for number in range(40):
        image.new("L", (8, 8), number).save(images / f"{number}.png")
    images.with_name("train.csv").write_text("".join(f"{n}.png,{n % 3}\n" for n in range(40)))
    (tmp_path / "work").mkdir()
    cells = [{"cell_type": "code", "source": source} for source in CELLS]
    (tmp_path / "work/train.ipynb").write_text(json.dumps({"cells": cells}))
    mount = ["--mount", "/kaggle/input=data"]
    return lambda command, *words: trainprobe(
        command, *mount, *words, "work/train.ipynb", cwd=tmp_path
    )


def test_fit_on_one_card_and_on_two(ask):
    run = ask("fit", "--gpu", "t4,T4 x2", "--set", "CFG.batch_size=2")
    assert (run.status, run.json["results"][0]["batch_size"]) == (0, 2), run.text
    one, two = (fit["peak_allocated_bytes"] for fit in run.json["results"])
    assert two == pytest.approx(one / 2, rel=0.05)
    assert [Path(path).name for path in run.json["redirected"]] == [f"fold{n}.pt" for n in range(5)]


@pytest.mark.parametrize(
    ("words", "cause"),
    [(["--mount", "/data=gone"], "gone is not a folder"), (["--set", "CFG.fold=1"], "mean folds")],
)
def test_mistakes_are_usage_errors(ask, words, cause):
    run = ask("fit", "--gpu", "t4", *words)
    assert run.status == 2 and cause in run.text
