"""A program's own stopwatches show the card's time, and none of the simulator's."""

import json

import pytest
from pytest import approx

from trainprobe.commands.options.setup import Where, make_target
from trainprobe.commands.verdict.assess import assess

STOPWATCHES = """
import io, json, time, torch, tqdm
from torch.utils.benchmark import Timer
x = torch.ones(4096, 4096, device="cuda")
large, small = torch.nn.Linear(4096, 4096).cuda(), torch.nn.Linear(4, 4).cuda()
torch.set_grad_enabled(False)

def timed(call, count, wait=torch.cuda.synchronize):
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(count):
        call()
    wait()
    return (time.perf_counter() - began) / count

def events():
    start, end = torch.cuda.Event(True), torch.cuda.Event(True)
    start.record(), large(x), end.record(), end.synchronize()
    return start.elapsed_time(end) / 1e3

def bar():
    shown = tqdm.trange(10, file=io.StringIO())
    for _ in shown:
        large(x).sum().item()
    return shown.format_dict["elapsed"] / 10

row = x[0, :4]
print(json.dumps({
    "clock": timed(lambda: large(x), 20),
    "unsynchronised": timed(lambda: large(x), 20, wait=lambda: None),
    "events": events(),
    "tqdm": bar(),
    "Timer": Timer("large(x)", globals=globals()).blocked_autorange().median,
    "operator": min(timed(lambda: torch.nn.functional.linear(row, small.weight, small.bias), 50) for _ in range(5)),
    "module": min(timed(lambda: small(row), 50) for _ in range(5)),
}))
"""  # noqa: E501


def test_stopwatches_agree(script, runner):
    pytest.importorskip("tqdm")
    (trial,) = Where("t4").trials(make_target(script(STOPWATCHES)))
    seen = json.loads(assess(runner, trial).fit.output.splitlines()[-1])
    assert 1 < seen["clock"] / (2 * 4096**3 / 8.1e12) < 3  # at the T4's peak
    assert [seen[name] for name in ("events", "tqdm", "Timer")] == approx([seen["clock"]] * 3, 0.1)
    assert seen["unsynchronised"] < seen["clock"] / 20
    assert seen["module"] < 1.5 * seen["operator"]
