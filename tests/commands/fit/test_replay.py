"""Skipping calls that have been seen changes nothing that running them all would show."""

# ruff: noqa: E501 (programs are quoted whole)

import random
from dataclasses import replace

import pytest

from trainprobe.commands.options.setup import Where, make_target
from trainprobe.commands.verdict.assess import assess
from trainprobe.records.trial import Pace

MIB = 1 << 20
HEAD = """
import collections, copy, dataclasses, random, torch
import torch.nn.functional as F
from torch import nn

Output = dataclasses.make_dataclass("Output", ["scores", "parts"])

class Net(nn.Module):
    def __init__(self, width=512):
        super().__init__()
        self.first, self.last = nn.Linear(256, width), nn.Linear(width, 256)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width), nn.GELU()) for _ in range(3)
        )
        self.depth = 2

    def forward(self, x, scale=1):
        hidden = self.first(x.repeat(scale, 1))
        for block in self.blocks[: self.depth]:
            hidden = hidden + block(hidden)
        return Output(self.last(hidden), {"hidden": hidden, "mean": hidden.mean()})

def batch(rows):
    return torch.randn(rows, 256, device="cuda")

model, rows, n = Net().cuda(), 8192, 0
"""
# Each is (set-up, what a step does with `out` and `loss`). {n}, {m} and {rows} are drawn.
HABITS = [
    ("kept = []", "kept.append(out.scores.detach())"),
    ("queue = collections.deque(maxlen={n})", "queue.append(out.parts['hidden'].detach())"),
    ("log = []", "log.append(out.scores.detach())\nif len(log) == {n}: log.clear()"),
    ("total = 0", "total = total + loss"),
    ("bank = batch(0)", "bank = torch.cat([out.scores.detach(), bank])[: {n} * 8192]"),
    ("", "if n == {m}: rows = {rows}"),
    ("", "if n == {m}: model.depth = 3"),
    ("", "if n == {m}: model.first.requires_grad_(False)"),
    ("", "if n % {n} == 0:\n    with torch.no_grad(): model(batch({rows}), scale=2)"),
    ("", "if n == {m}: spare = batch({rows} * 8)"),
    ("copies = []", "if n % {n} == 0: copies.append(copy.deepcopy(model.state_dict()))"),
    ("average = copy.deepcopy(model)", "with torch.no_grad(): average(batch(rows))"),
    ("", "if n == {m}: model.blocks[0].register_forward_hook(lambda m, i, o: o.exp().sin())"),
    (
        "critic = Net(256).cuda(); other = torch.optim.SGD(critic.parameters(), 0.1, 0.9)",
        "other.zero_grad(); critic(out.scores.detach().float()).scores.sum().backward(); other.step()",
    ),
    ("grads = []", "if n > {m}: grads += [p.grad for p in model.parameters()]"),
]
LOOP = """
optimizer = torch.optim.AdamW(model.parameters(), fused={fused})
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 7)
scaler = torch.amp.GradScaler(enabled={amp})
{setup}
for epoch in range(3):
    for index in range(20):
        n += 1
        {before}
        with torch.autocast("cuda", enabled={amp}):
            out = model(x=batch(rows))
            loss = out.scores.square().mean() + out.parts["mean"]
        {between}
        scaler.scale(loss).backward()
        if n % {accumulate} == 0:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer); scaler.update(); schedule.step()
            {after}
{habits}
"""


def generated(seed):
    draw = random.Random(seed)
    numbers = lambda: {  # noqa: E731
        "n": draw.randint(5, 30), "m": draw.randint(15, 55), "rows": draw.choice([2048, 16384, 30000]),
    }  # fmt: skip
    habits = [[part.format(**numbers()) for part in h] for h in draw.sample(HABITS, 3)]
    accumulate = draw.choice([1, 1, 2, 3])
    clear = draw.choice(
        ["optimizer.zero_grad()", "model.zero_grad()", "optimizer.zero_grad(False)"]
    )
    places = dict.fromkeys(["before", "between", "after"], "pass")
    places["after" if accumulate > 1 else draw.choice(list(places))] = clear
    lines = (line for _, step in habits for line in step.splitlines())
    return LOOP.format(
        fused=draw.random() < 0.5,
        amp=draw.random() < 0.5,
        accumulate=accumulate,
        setup="\n".join(setup for setup, _ in habits),
        habits="\n".join(f"        {line}" for line in lines),
        **places,
    )


@pytest.fixture
def both(runner, script):
    """The assessments with calls skipped, and with every one run."""

    def run(*parts, **where):
        (trial,) = Where(gpu="t4", **where).trials(make_target(script(*parts)))
        paces = (Pace(seconds=100), Pace(seconds=100, full_from=0))
        found = [assess(runner, replace(trial, pace=pace, explain_oom=False)) for pace in paces]
        assert found[0].activity.replayed and not found[1].activity.replayed, found[0].fit.reason
        return found[0].fit, found[1].fit

    return run


def assert_same(skipping, full):
    assert skipping.verdict == full.verdict, skipping.reason + skipping.traceback
    assert skipping.complete and skipping.updates == full.updates
    assert skipping.peak_allocated_bytes == pytest.approx(full.peak_allocated_bytes, rel=0.01)
    assert skipping.step_seconds == pytest.approx(full.step_seconds, rel=0.01)


@pytest.mark.parametrize("seed", range(16))
def test_generated_programs(both, seed):
    assert_same(*both(HEAD, generated(seed)))


@pytest.mark.parametrize("seed", range(4))
def test_generated_programs_on_a_card_that_they_outgrow(both, seed):
    grows = "        held = globals().setdefault('held', []); held.append(batch(32768))\n"
    skipping, full = both(HEAD, generated(seed) + grows, memory="2GiB")
    assert skipping.verdict == full.verdict == "oom" and skipping.complete
    assert skipping.updates == pytest.approx(full.updates, abs=3)


STEPS = """
optimizer = torch.optim.Adam(model.parameters())
for n in range(60):
    {before}
    optimizer.zero_grad()
    loss = {loss}
    loss.backward()
    optimizer.step()
"""
PLAIN = "model(batch(rows)).scores.sum()"
WRAPPED = """
class Wrapped(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.calls, self.sizes = model, 0, [1]
        self.register_buffer("count", torch.zeros((), dtype=torch.long))
    def forward(self, x, mask=None):
        {}
model = Wrapped().cuda()
"""
HIDDEN_STATE = {
    "a global": ("SCALE = 1", "return self.net(x, SCALE)", "SCALE = 1 + 7 * (n == 50)", PLAIN),
    "a setting": (
        "class Config: scale = 1",
        "return self.net(x, Config.scale)",
        "Config.scale = 1 + 7 * (n == 50)",
        PLAIN,
    ),
    "a list": ("", "return self.net(x, self.sizes[0])", "model.sizes[0] = 1 + 7 * (n == 50)", PLAIN),
    "a counter": (
        "", "self.calls += 1; return self.net(x, 1 + 7 * (self.calls == 50))", "pass", PLAIN,
    ),
    "a buffer": (
        "", "self.count += 1; return self.net(x, 1 + 7 * bool(self.count == 50))", "pass", PLAIN,
    ),
    "chance": (
        "random.seed(1)", "return self.net(x, 1 + 7 * (random.random() > 0.99))", "pass", PLAIN,
    ),
    "a mask": (
        "",
        "return self.net(x, 1 if mask.all() else 8)",
        "pass",
        "model(batch(rows), (torch.arange(9) < 9 - (n == 50)).cuda()).scores.sum()",
    ),
    "what it collects": (
        "seen = []", "out = self.net(x); seen.append(out.scores.detach()); return out", "pass", PLAIN,
    ),
}  # fmt: skip


@pytest.mark.parametrize("kind", HIDDEN_STATE)
def test_state_that_a_model_reads_or_changes(both, kind):
    setup, forward, before, loss = HIDDEN_STATE[kind]
    steps = STEPS.format(before=before, loss=loss)
    assert_same(*both(HEAD, setup, WRAPPED.format(forward), steps))


USES = {
    "a hook's features": (
        "found = {}; model.blocks[0].register_forward_hook(lambda m, i, o: found.update(h=o))",
        "model(batch(rows)).scores.sum() + found['h'].sum()",
    ),
    "twice in a step": ("", "model(batch(rows)).scores.sum() + model(batch(rows)).scores.sum()"),
    "its own output": ("", "model(model(batch(rows)).scores).scores.sum()"),
    "a gradient penalty": (
        "def penalty(x): return torch.autograd.grad(model(x).scores.sum(), x, create_graph=True)[0]",
        "model(batch(rows)).scores.sum() + penalty(batch(rows).requires_grad_()).square().sum()",
    ),
    "checkpointing": (
        "from torch.utils.checkpoint import checkpoint",
        "checkpoint(lambda x: model(x).scores, batch(rows), use_reentrant=False).sum()",
    ),
    "varied lengths": ("random.seed(0)", "model(batch(random.randint(1000, 2000))).scores.sum()"),
    "a late look at the gradients": (
        "def looked(loss):\n  if n == 50: torch.autograd.grad(loss, model.first.weight, retain_graph=True)"
        "\n  return loss",
        "looked(model(batch(rows)).scores.sum())",
    ),
    "a late hook on a gradient": (
        "def hooked(x):\n  if n == 50: x.register_hook(lambda g: g.repeat(40, 1).mean() * g)\n  return x",
        "hooked(model(batch(rows)).scores).sum()",
    ),
    "a loss whose backward pass grows": (
        "",
        "model(batch(rows)).scores[:, None].expand(-1, 1 + 40 * (n == 50), -1)[0].sum()",
    ),
    "a weight outside the model": (
        "scale = torch.ones((), device='cuda', requires_grad=True)\n"
        "def checked(loss):\n  assert not n or scale.grad is not None\n  scale.grad = None\n  return loss",
        "checked(model(batch(rows)).scores.sum() * scale)",
    ),
}


@pytest.mark.parametrize("kind", USES)
def test_ways_to_use_a_model(both, kind):
    setup, loss = USES[kind]
    skipping, full = both(HEAD, setup, STEPS.format(before="pass", loss=loss))
    assert (skipping.verdict, skipping.complete) == ("fits", True), skipping.reason
    assert skipping.peak_allocated_bytes == pytest.approx(full.peak_allocated_bytes, rel=0.01)


@pytest.mark.parametrize(
    "wrap",
    [
        "model = nn.parallel.DistributedDataParallel(model)",
        "from torch.distributed.fsdp import fully_shard\n"
        "for part in (*model.blocks, model): fully_shard(part)",
    ],
    ids=["ddp", "fsdp2"],
)
def test_several_ranks(both, wrap):
    join = (
        "torch.distributed.init_process_group('nccl'); torch.cuda.set_device(0); model.depth = 3\n"
    )
    assert_same(*both(HEAD, join, wrap, STEPS.format(before="pass", loss=PLAIN), nproc=2))


def test_a_mask_a_new_leaf_and_a_property_do_not_keep_a_model_from_being_skipped(runner, script):
    def skipped(forward, before):
        mode = "Wrapped.mode = property(lambda m: m.calls, lambda m, v: setattr(m, 'calls', v))"
        steps = STEPS.format(before=before, loss=PLAIN)
        (trial,) = Where("t4").trials(
            make_target(script(HEAD, WRAPPED.format(forward), mode, steps))
        )
        return assess(runner, trial).activity.replayed

    plain = skipped("return self.net(x.sin())", "pass")
    picked = "x[torch.arange(len(x), device='cuda') >= 0]"
    assert skipped(f"return self.net({picked}.requires_grad_())", "model.mode = 0") == plain


def test_probabilities_stay_valid_and_a_saved_model_has_no_trace(both):
    skipping, _ = both("""
        import pickletools, pickle, torch
        from torch import nn
        policy = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3), nn.Softmax(-1)).cuda()
        optimizer = torch.optim.Adam(policy.parameters())
        for _ in range(40):
            choice = torch.distributions.Categorical(policy(torch.randn(4).cuda()))
            optimizer.zero_grad()
            choice.log_prob(choice.sample()).backward()
            optimizer.step()
        torch.save(policy, "whole.pt")
        with torch.serialization.safe_globals([type(part) for part in policy.modules()]):
            torch.load("whole.pt")(torch.randn(4).cuda())
        assert b"trainprobe." not in pickle.dumps(policy.cpu())
    """)
    assert (skipping.verdict, skipping.complete) == ("fits", True), skipping.reason


def test_a_deleted_model_is_freed_at_once(both):
    assert_same(*both(HEAD, """
        import gc; gc.disable()
        for width in (2048, 2048, 2048):
            model = optimizer = loss = None
            model = Net(width).cuda()
            optimizer = torch.optim.Adam(model.parameters())
            for _ in range(15):
                optimizer.zero_grad()
                loss = model(batch(8)).scores.sum()
                loss.backward()
                optimizer.step()
    """))  # fmt: skip


def test_a_costly_model_is_skipped_after_three_calls(runner, script):
    program = """
        layers = (nn.Sequential(nn.Linear(256, 256), *[nn.Tanh()] * 4) for _ in range(8))
        model = nn.Sequential(*layers).cuda()
        model[0].register_forward_hook(lambda m, x, y: y + sum(batch(1) for _ in range(700)))
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(5):
            optimizer.zero_grad()
            model(batch(4096)).sum().backward()
            optimizer.step()
    """
    (trial,) = Where(gpu="t4").trials(make_target(script(HEAD, program)))
    skipping, full = (assess(runner, replace(trial, pace=Pace(full_from=n))) for n in (None, 0))
    assert skipping.activity.replayed == 2
    assert_same(skipping.fit, full.fit)


def test_a_costly_body_is_skipped_under_a_head_that_goes_by_each_batchs_mask(both):
    program = """
        class Scored(nn.Module):
            def __init__(self):
                super().__init__()
                self.body, self.head = Net(), nn.Linear(256, 4096)
                self.body.first.register_forward_hook(self.at_length)

            @staticmethod
            def at_length(module, given, out):
                print("in full")
                return out + sum(out[:1].detach() * 2 for _ in range(700))

            def forward(self, x, labels):
                return self.head(self.body(x).scores[labels >= 0]).logsumexp(-1).mean()

        import gc; gc.disable()
        model = Scored().cuda()
        optimizer = torch.optim.Adam(model.parameters())
        for n in range(24):
            optimizer.zero_grad()
            labels = torch.arange(4096) - (0 if n == 20 else 2048 + n)
            model(batch(4096), labels.cuda()).backward()
            optimizer.step()
    """
    skipping, full = both(HEAD, program)
    assert (skipping.verdict, skipping.complete) == ("fits", True)
    assert skipping.peak_allocated_bytes == full.peak_allocated_bytes
    assert skipping.output.count("in full") <= 10 < full.output.count("in full")
