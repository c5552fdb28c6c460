"""Libraries that write from native code, imported before or after the protection starts."""

import pytest
from worker.protect.protected import Project

# Each writes over best.pt, or a new file in a new folder, and reads it back.
WRITERS = """
import sqlite3
import numpy as np, torch
from PIL import Image
ones, pixels = torch.ones(3), np.full((4, 4, 3), 7, np.uint8)
os.mkdir("out")

torch.save(ones, "best.pt")
assert torch.load("best.pt").sum() == torch.load(Path("best.pt"), mmap=True).sum() == 3
torch.jit.trace(torch.nn.ReLU(), ones).save("out/traced.pt")
assert torch.jit.load("out/traced.pt")(ones).sum() == 3
torch.jit.save(torch.jit.load("out/traced.pt"), "best.pt")
torch.jit.trace(torch.relu, ones).save("best.pt")

from safetensors.torch import load_file, save_file
save_file({"a": ones}, "best.pt")
assert load_file("best.pt")["a"].sum() == 3

import tokenizers
tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0}, [])).save("best.pt")
assert tokenizers.Tokenizer.from_file("best.pt").get_vocab() == {"a": 0}

np.savetxt("best.pt", [4]); assert np.loadtxt("best.pt") == 4
pixels.tofile("best.pt"); assert np.fromfile("best.pt", np.uint8).size == 48
np.memmap("log.txt", mode="r+")[:] = 65; assert open("log.txt").read() == "AAAA"
np.savez("out/z", a=pixels); assert np.load("out/z.npz")["a"].max() == 7
Image.fromarray(pixels).save("out/p.png"); assert Image.open("out/p.png").size == (4, 4)

with sqlite3.connect("out/runs.db") as database:
    database.execute("create table loss as select 5")
read_only = sqlite3.connect("file:out/runs.db?mode=ro", uri=True)
assert read_only.execute("select * from loss").fetchone() == (5,)

import cv2
assert cv2.imwrite("out/c.png", pixels) and cv2.imread("out/c.png").max() == 7
assert isinstance(cv2.VideoCapture(), cv2.VideoCapture)

import h5py
with h5py.File("best.pt", "w") as file:
    file["a"] = pixels
with h5py.File("best.pt", mode="a") as file:
    assert file["a"][()].max() == 7

import pyarrow as pa, pyarrow.feather, pyarrow.parquet as pq
table = pa.table({"a": [1]})
pq.write_table(table, "best.pt"); assert pq.read_table("best.pt") == table
pa.feather.write_feather(table, "best.pt")
assert pa.ipc.open_file(pa.memory_map("best.pt")).read_all() == table

loader = torch.utils.data.DataLoader(range(4), batch_size=2, num_workers=1)
assert [batch.tolist() for batch in loader] == [[0, 1], [2, 3]]
"""


@pytest.mark.parametrize(
    ("layers", "before"),
    [
        ("overlay", "import torch"),
        ("redirect", "import numpy, sqlite3, torch, safetensors.torch"),
        ("redirect,landlock", ""),
    ],
)
def test_native_writers_and_loader_workers(layers, before):
    with Project.make(layers) as project:
        project.run(WRITERS, before=before)
        project.assert_untouched()
        written = ["c.png", "p.png", "runs.db", "traced.pt", "z.npz"]
        assert project.redirected() == ["best.pt", "log.txt", *(f"out/{n}" for n in written)]
