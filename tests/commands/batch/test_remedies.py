"""Each remedy is applied by hand to the script, and must give the peak that was promised."""

import textwrap
from dataclasses import replace

import pytest

from trainprobe.commands.fit.advice import advise
from trainprobe.commands.fit.case import Case
from trainprobe.commands.fit.knobs import batch_knobs
from trainprobe.commands.fit.remedies.optimizer import leaner_optimizer
from trainprobe.commands.fit.remedies.smaller_batch import smaller_batch
from trainprobe.commands.options.setup import Where, make_target
from trainprobe.commands.verdict.assess import assess
from trainprobe.records.activity import Activity, Reading
from trainprobe.records.loops import Loop

SOURCE = textwrap.dedent("""
    import torch
    from torch import nn
    from torch.nn import functional as F
    from torch.utils.checkpoint import checkpoint

    BATCH = 32
    WIDTH = 512
    LENGTH = 256

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.up = nn.Linear(WIDTH, 4 * WIDTH, device="cuda")
            self.down = nn.Linear(4 * WIDTH, WIDTH, device="cuda")

        def forward(self, x):
            return x + self.down(F.gelu(self.up(x)))

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList(Block() for _ in range(6))
            self.head = nn.Linear(WIDTH, 2000, device="cuda")

        def forward(self, x):
            for block in self.blocks:
                x = block(x)
            return self.head(x).flatten(0, 1)

    model = Model()
    optimizer = torch.optim.AdamW(model.parameters())
    scaler = torch.amp.GradScaler(enabled=False)
    for step in range(4):
        optimizer.zero_grad()
        for part in range(1):
            x = torch.randn(BATCH, LENGTH, WIDTH, device="cuda")
            y = torch.zeros(BATCH * LENGTH, dtype=torch.long, device="cuda")
            with torch.autocast("cuda", torch.float16, enabled=False):
                loss = F.cross_entropy(model(x), y)
            scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
""")
HEAVY = {"WIDTH": 2048, "LENGTH": 1}  # the peak is in the optimizer's step
CHECKPOINT = ("block(x)", "checkpoint(block, x, use_reentrant=False)")
MIXED = ("enabled=False", "enabled=True")
EXPANDABLE = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
FUSED = ("parameters())", "parameters(), fused=True)")


@pytest.fixture(scope="module")
def run(runner, tmp_path_factory):
    folder = tmp_path_factory.mktemp("remedies")

    def run(*edits, memory, gpu="t4", settings=(), environment=None, advice=False):
        source = SOURCE
        for old, new in edits:
            assert old in source
            source = source.replace(old, new)
        (folder / "train.py").write_text(source)
        target = make_target(folder / "train.py", settings=settings)
        trial = Where(gpu, memory=memory).trials(target)[0]
        assessment = assess(runner, replace(trial, environment=environment or {}))
        if advice:
            assessment = replace(assessment, fit=advise(runner, assessment))
        return assessment

    return run


@pytest.fixture(scope="module")
def activations(run):
    return run(memory="1300MiB", advice=True).fit


@pytest.fixture(scope="module")
def state(run):
    return run(memory="3900MiB", settings=HEAVY, advice=True).fit


def keeps_promise(fit, name, by_hand):
    remedy = next(remedy for remedy in fit.remedies if remedy.name == name)
    assert remedy.verdict == by_hand.fit.verdict
    assert remedy.peak_device_bytes == pytest.approx(by_hand.fit.peak_device_bytes, rel=0.03)
    assert remedy.peak_allocated_bytes == pytest.approx(by_hand.fit.peak_allocated_bytes, rel=0.03)
    return remedy


def test_smaller_batch(run, activations):
    by_hand = run(("BATCH = 32", "BATCH = 16"), ("range(1)", "range(2)"), memory="1300MiB")
    remedy = keeps_promise(activations, "smaller-batch", by_hand)
    assert remedy.change == "Set BATCH = 16, and accumulate gradients over 2 batches."


def test_mixed_precision(run, activations):
    remedy = keeps_promise(activations, "mixed-precision", run(MIXED, memory="1300MiB"))
    assert "torch.float16" in remedy.change and "GradScaler" in remedy.change


def test_checkpointing(run, activations):
    remedy = keeps_promise(activations, "checkpointing", run(CHECKPOINT, memory="1300MiB"))
    assert "each Block" in remedy.change


def test_larger_card(run, activations):
    card = next(remedy.gpu for remedy in activations.remedies if remedy.name == "larger-card")
    assert keeps_promise(activations, "larger-card", run(memory=None, gpu=card)).verdict == "fits"


def test_fused_optimizer(run, state):
    remedy = keeps_promise(state, "optimizer", run(FUSED, memory="3900MiB", settings=HEAVY))
    assert (remedy.verdict, remedy.change) == ("fits", "Build AdamW with fused=True.")


def test_per_tensor_optimizer_where_none_is_fused(run, runner):
    where = {"memory": "3GiB", "settings": HEAVY}
    rmsprop = ("AdamW", "RMSprop")
    tested = leaner_optimizer(Case(runner, run(rmsprop, **where)))
    by_hand = run(rmsprop, ("parameters())", "parameters(), foreach=False)"), **where)
    assert tested.change == "Build RMSprop with foreach=False."
    promised = tested.assessment.fit.peak_device_bytes
    assert promised == pytest.approx(by_hand.fit.peak_device_bytes, rel=0.03)


def test_expandable_segments(runner, script, trial):
    script("""
        import torch
        large = torch.empty(1000 << 20, dtype=torch.uint8, device="cuda")
        del large
        small = torch.empty(2 << 20, dtype=torch.uint8, device="cuda")  # pins that segment
        larger = torch.empty(1100 << 20, dtype=torch.uint8, device="cuda")
    """)
    assessment = assess(runner, trial("train.py", "2GiB"))
    assessment = replace(assessment, fit=advise(runner, assessment))
    by_hand = assess(runner, replace(assessment.trial, environment=EXPANDABLE))
    assert keeps_promise(assessment.fit, "expandable-segments", by_hand).verdict == "fits"


def test_remedies_are_ranked(activations):
    assert activations.verdict == "oom"
    order = [("fits", "tight", "oom").index(remedy.verdict) for remedy in activations.remedies]
    assert order == sorted(order) and order[0] == 0
    assert "optimizer" not in [remedy.name for remedy in activations.remedies]


def test_it_says_when_a_smaller_batch_cannot_help(state):
    assert "smaller-batch" not in [remedy.name for remedy in state.remedies]
    assert "smaller batch cannot" in state.advice[0] and "optimizer phase" in state.advice[0]


def test_remedies_are_combined_when_none_is_enough(run):
    where = {"memory": "900MiB", "settings": {"BATCH": 1, "LENGTH": 16384}, "gpu": "l4"}
    fit = run(advice=True, **where).fit
    bf16 = ("torch.float16, enabled=False", "torch.bfloat16")
    best = next(remedy for remedy in fit.remedies if remedy.gpu == "l4")
    assert "mixed-precision+checkpointing" in best.name
    edits = [bf16, CHECKPOINT]
    if "eight-bit" in best.name:
        edits.append(("torch.optim.AdamW", "__import__('bitsandbytes').optim.AdamW8bit"))
    environment = EXPANDABLE if "expandable" in best.name else {}
    keeps_promise(fit, best.name, run(*edits, environment=environment, **where))


def test_a_loader_is_the_last_resort(runner, script, trial):
    source = """
        import torch
        model = torch.nn.Sequential(torch.nn.Linear(64, 1024), torch.nn.ReLU()).cuda()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        BATCH = 64  # unused
        for step, x in enumerate(torch.utils.data.DataLoader(range(512), batch_size={})):
            model(torch.empty(len(x), 2048, 64, device="cuda")).sum().backward()
            if (step + 1) % {} == 0:
                optimizer.step()
                optimizer.zero_grad()
    """
    tested = smaller_batch(Case(runner, assess(runner, trial(script(source.format(64, 1))))))
    assert tested.change.startswith("Give batch_size=32 to each DataLoader that has 64")
    by_hand = assess(runner, trial(script(source.format(32, 2)))).fit
    promised = tested.assessment.fit.peak_device_bytes
    assert promised == pytest.approx(by_hand.peak_device_bytes, rel=0.03)


@pytest.mark.parametrize(
    ("words", "wording", "turned"),
    [
        ("--epochs 3 -b 32", "Pass -b {batch}", "--epochs 3 -b 4"),
        ("--per_device_train_batch_size=32", "Pass --per_device_train_batch_size={batch}", None),
        ("data.batch_size=32", "Pass data.batch_size={batch}", None),
        (
            "--eval-batch-size 9 --num-batches 9",
            "Pass --bs {batch}",
            "--eval-batch-size 9 --num-batches 9 --bs 4",
        ),
    ],
)
def test_batch_arguments_are_recognised(script, trial, words, wording, turned):
    name = script("parser.add_argument('--bs', type=int, default=32)")
    activity = Activity(loops=[Loop("loader", None, 3, Reading(), batch_size=32)])
    knob = next(batch_knobs(trial(f"{name} {words}"), activity))
    assert (knob.size, knob.wording) == (32, wording)
    assert " ".join(knob.turn(4).target.args) == (turned or words.replace("32", "4"))
