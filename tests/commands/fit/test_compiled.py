"""torch.compile through the commands. tests/gpu/device/test_compile.py has the mechanism."""

from command import trainprobe

# Pointwise layers, whose results eager code keeps and compiled code does not.
CHAIN = """
import torch
from torch import nn

class Chain(nn.Linear):
    def forward(self, x):
        x = super().forward(x)
        for _ in range(8):
            x = x.sin()
        return x.clone(memory_format=torch.contiguous_format).mean()

model = Chain(256, 256).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
"""
TRAIN = """
for step in range(30):
    model(torch.randn(1 << 21, 256, device="cuda")).backward()
    optimizer.step()
    optimizer.zero_grad()
"""
UNDER_DYNAMO = """
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

runs = []

def backend(graph, inputs):
    return lambda *args: runs.append(1) or graph(*args)

class Block(nn.Linear):
    def forward(self, x):
        return checkpoint(nn.functional.linear, x, self.weight, use_reentrant=False).relu()

model = nn.Sequential(*(Block(8, 8) for _ in range(12)))
whole = torch.compile(lambda x: other(x).sum(), backend=backend, fullgraph=True)
other = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
for block in model:
    block.compile(backend=backend, fullgraph=True)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(3):
    runs.clear()
    whole(model(torch.randn(4, 8))).backward()
    optimizer.step()
    assert len(runs) == 13, runs
"""


def test_compiling_is_a_remedy_and_the_compiled_program_fits(script, tmp_path):
    script(CHAIN, TRAIN)
    (eager,) = trainprobe("fit", "--gpu", "t4", "train.py", cwd=tmp_path).json["results"]
    (remedy,) = (each for each in eager["remedies"] if each["name"] == "compiling")
    assert (eager["verdict"], remedy["verdict"]) == ("oom", "fits")
    assert "model.compile()" in remedy["change"]


def test_an_eager_fallback_makes_the_verdict_incomplete(script, verdict):
    fit = verdict(script(CHAIN, "model.compile(backend='aot_eager')", TRAIN))
    assert (fit.verdict, fit.complete) == ("oom", False)
    assert "compiled Chain was simulated eagerly" in fit.incomplete_reasons[0]


def test_the_real_compiler_is_not_disturbed(script, verdict):
    fit = verdict(script(UNDER_DYNAMO), device="cpu")
    assert fit.verdict == "fits", fit.reason
