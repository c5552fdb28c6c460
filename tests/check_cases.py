"""Programs for `check`: each healthy, or with one planted fault. The benchmark runs them too."""

from dataclasses import dataclass, field
from pathlib import Path

from sharing import Sharing

from trainprobe import check
from trainprobe.records.checks import CHECKS

SCRIPTS = Path(__file__).parent / "commands" / "check" / "scripts"


@dataclass
class Case:
    edits: list[tuple[str, str]] = field(default_factory=list)
    script: str = "classifier"
    fails: str = ""  # the check that must fail
    says: tuple[str, ...] = ()
    skips: tuple[str, ...] = ()
    asked: dict = field(default_factory=dict)

    def write(self, folder):
        """A script that is a folder has a train.py, and the modules that it imports."""
        files = {path.name: path for path in sorted((SCRIPTS / self.script).glob("*.py"))}
        files = files or {"train.py": SCRIPTS / f"{self.script}.py"}
        sources = {name: path.read_text() for name, path in files.items()}
        for old, new in self.edits:
            name = next((name for name, source in sources.items() if old in source), None)
            assert name, old
            sources[name] = sources[name].replace(old, new, 1)
        for name, source in sources.items():
            (folder / name).write_text(source)
        return folder / "train.py"

    def run(self, runner, folder, seed=0, **asked):
        # The dynamo exporter takes several seconds, so only some cases ask for it.
        asked = {"exporter": "torchscript"} | self.asked | asked
        if self.script in ("classifier", "gan"):
            asked.setdefault("resume_args", "--resume last.pt")
        return check(self.write(folder), ["--seed", seed], **asked, _caller=Sharing(runner))

    def complaint(self, result):
        """What is wrong with the result, or nothing."""
        checks = {check.name: check for check in result.checks}
        chosen = [name for name in CHECKS if not checks[name].detail.startswith("Left out")]
        wanted = {name: "skip" if name in self.skips else "pass" for name in chosen}
        if self.fails:
            wanted = {self.fails: "fail"}
        if self.fails != "finite" and checks["finite"].status == "fail":
            wanted["finite"] = "pass"
        text = " ".join(checks[name].detail for name in ([self.fails] if self.fails else chosen))
        statuses = {name: checks[name].status for name in wanted}
        if statuses == wanted and all(words in text for words in self.says):
            return ""
        told = (f"{name}: {checks[name].status}: {checks[name].detail}" for name in chosen)
        return "\n".join([f"wanted {wanted} saying {self.says}", *told, result.traceback])


def fault(check, says, *edits, script="classifier", **asked):
    return Case(list(edits), script, check, tuple(says.split("|")), asked=asked)


def healthy(*edits, says="", **asked):
    asked = {"only": "finite,update"} | asked
    return Case(list(edits), says=tuple(says.split("|")), asked=asked)


def after(line, added):
    """An edit that adds lines below one of classifier.py, at the given indentation."""
    return line, f"{line}\n{added}"


def without(line):
    return line, "pass"


HEAD = "self.head = nn.Linear(16, 3)"
HIDDEN = "h = F.relu(self.norm(self.body(x)))"
MODEL = "model = Net().to(device)"
OPTIMIZER = "optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)"
SCHEDULE = "StepLR(optimizer, 6, 0.5)"
BACKWARD = "scaler.scale(loss).backward()"
CUDA = ('device = "cpu"', 'device = "cuda"')
MPS = ('device = "cpu"', 'device = "mps"')
SCALER = ("enabled=False", "enabled=True")
BF16 = [(MODEL, f"{MODEL}.bfloat16()"), ("model(x)", "model(x.bfloat16())")]
WARM_UP = (SCHEDULE, "LambdaLR(optimizer, lambda step: step / 1e6)")
ADAM_TO_SGD = ("AdamW", "SGD")


def layer(code):
    return after(HEAD, f"        {code}")


def hidden(code):
    return after(HIDDEN, f"        {code}")


def device_random_state(kind):
    return [
        after('"epoch": epoch,', f'        "gpu": torch.{kind}.get_rng_state(),'),
        after('start = saved["epoch"] + 1', f'    torch.{kind}.set_rng_state(saved["gpu"])'),
    ]


ROOT_OF_ZERO = hidden("h = h + (self.body(x).float() * 0).sqrt()")
LISTED_POSITIONS = ("torch.arange(length,", "torch.tensor(list(range(length)),")

FAULTS = {
    "log of zero": fault("finite", "log gave inf|in Net at", hidden("h = h.log()")),
    "NaN in the data": fault(
        "finite", "input data already held NaN|Net.body",
        ("loader =", 'data.tensors[0][5, 2] = float("nan")\nloader ='),
    ),
    "NaN only in backward": fault(
        "finite", "although the loss is finite|SqrtBackward", ROOT_OF_ZERO
    ),
    "NaN in backward behind a scaler": fault(
        "finite", "skipped all|SqrtBackward", CUDA, SCALER, ROOT_OF_ZERO
    ),
    "fp16 overflow": fault(
        "finite", "linear gave inf in Net.body|65,504", CUDA, SCALER,
        after(MODEL, "model.body.weight.data.fill_(3e4)"),
    ),
    "Adam in pure fp16": fault(
        "finite", "AdamW made|fp16", (MODEL, f"{MODEL}.half()"), ("model(x)", "model(x.half())")
    ),
    "a row that is all padding": fault(
        "finite", "masked_fill gave inf|softmax gave NaN",
        after("mask = torch.ones_like(ids)", "    mask[1] = 0"), script="tagger",
    ),
    "divergence that the script stops at": fault(
        "finite", "The program ended|It began where", ADAM_TO_SGD, ("lr=1e-3", "lr=1e30"),
        (BACKWARD, f"assert loss.isfinite()\n        {BACKWARD}"),
    ),
    "detached body": fault("update", "No gradient reaches body.weight", hidden("h = h.detach()")),
    "unused layer": fault(
        "update", "pooler.weight and pooler.bias|--ignore", layer("self.pooler = nn.Linear(2, 2)")
    ),
    "dead units under weight decay": fault(
        "update", "always zero for body.weight", after(MODEL, "model.norm.bias.data -= 100")
    ),
    "layer replaced after the optimizer": fault(
        "update", "in no optimizer: head.weight", after(OPTIMIZER, "model.head = nn.Linear(16, 3)")
    ),
    "layer in a plain list": fault(
        "update", "in no optimizer: Linear.weight",
        layer("self.extra = [nn.Linear(16, 16)]"), hidden("h = self.extra[0](h)"),
    ),
    "zero_grad before step": fault(
        "update", "cleared between backward() and step()",
        after(BACKWARD, "        optimizer.zero_grad()"),
    ),
    "missing step": fault("update", "never takes a step", without("scaler.step(optimizer)")),
    "missing backward": fault("update", "No gradient reaches", without(BACKWARD)),
    "missing zero_grad": fault("update", "never cleared", without("optimizer.zero_grad()")),
    "bf16 weights with a small rate": fault(
        "update", "norm.weight|rounded away in bfloat16", *BF16
    ),
    "bf16 weights in warm-up": fault(
        "update", "rounded away in bfloat16 at learning rate 0.001", *BF16, WARM_UP
    ),
    "vanishing rate": fault("update", "learning rate 1e-12", ("lr=1e-3", "lr=1e-12")),
    "warm-up that is never stepped": fault(
        "update", "learning rate stays 0", WARM_UP, without("scheduler.step()")
    ),
    "reentrant checkpoint of frozen inputs": fault(
        "update", "No gradient reaches body.weight|reentrant",
        ("self.body(x)", "torch.utils.checkpoint.checkpoint(self.body, x, use_reentrant=True)"),
    ),
    "running mean in an attribute": fault(
        "reload", "outside state_dict differs: mean", layer("self.mean = torch.zeros(16)"),
        hidden("self.mean = self.mean.lerp(h.detach().mean(0), 0.1 * self.training)"),
        ("self.drop(h)", "self.drop(h - self.mean)"),
    ),
    "random buffer that is not persistent": fault(
        "reload", "outside state_dict differs: mix",
        layer('self.register_buffer("mix", torch.randn(16), persistent=False)'),
        hidden("h = h * self.mix"),
    ),
    "dropout in evaluation": fault(
        "reload", "dropout in eval mode|train.py", ("self.drop(h)", "F.dropout(h, 0.1)")
    ),
    "weights not restored": fault(
        "resume", "at once: the weight model.body.weight",
        without('model.load_state_dict(saved["model"])'),
    ),
    "optimizer not restored": fault(
        "resume", "optimizer's step of model.body.weight is missing",
        without('optimizer.load_state_dict(saved["optimizer"])'),
    ),
    "scheduler not restored": fault(
        "resume", "StepLR.last_epoch is 0 instead of 4",
        without('scheduler.load_state_dict(saved["scheduler"])'),
    ),
    "scaler not restored": fault(
        "resume", "GradScaler's", CUDA, SCALER, without('scaler.load_state_dict(saved["scaler"])')
    ),
    "random state not restored": fault(
        "resume", "the batch differs|random state of torch",
        without('torch.set_rng_state(saved["random"])'),
    ),
    "GPU's random state not restored": fault("resume", "the loss|random state of cuda", CUDA),
    "epoch repeated": fault(
        "resume", "step or epoch that it starts from", ('saved["epoch"] + 1', 'saved["epoch"]')
    ),
    "optimizer state cast on loading": fault(
        "resume", "has dtype bfloat16 instead of float32", *BF16,
        after(BACKWARD, "        for w in model.parameters():\n"
              '            optimizer.state[w].setdefault("master", w.detach().float())'),
        ADAM_TO_SGD,
    ),
    "moving average not restored": fault(
        "resume", "running copy average", (", average]", "]"), script="gan"
    ),
    "resume code that crashes": fault("resume", "KeyError", ('saved["epoch"]', 'saved["step"]')),
    "length as a Python number": fault(
        "export", "at length 1|Python number", LISTED_POSITIONS, script="tagger"
    ),
    "axis that comes out fixed": fault(
        "export", "axis came out fixed at 12",
        LISTED_POSITIONS, script="tagger", exporter="dynamo",
    ),
    "branch on the length": fault(
        "export", "at length 25|differs from the eager model",
        ("/ 4", "/ (4 if length < 20 else 8)"), script="tagger",
    ),
    "branch on the padding": fault(
        "export", "at padded batch",
        ("scores = scores.masked", "scores = scores if mask.all() else scores.masked"),
        script="tagger",
    ),
    "branch on the values": fault(
        "export", "differs from the eager model", hidden("h = h * 2 if x.sum() > 0 else h")
    ),
    "operator without an ONNX form": fault("export", "raises", hidden("h = h.cummax(1).values")),
    "batch size in the code": fault("export", "fixed at 6", hidden("h = h.view(6, 16)")),
}  # fmt: skip

_ALL = {"only": ()}
HEALTHY = {
    "classifier": healthy(says="bit-identical for 8 steps", exporter="auto", **_ALL),
    "EfficientNet": Case(script="efficientnet", skips=("resume",)),
    "Mask R-CNN": Case(script="mask_rcnn", skips=("resume", "export"), says=("list of samples",)),
    "LoRA": Case(script="lora", skips=("resume",)),
    "GAN": Case(script="gan", says=("generator: outputs", "critic: outputs")),
    "Trainer": Case(
        script="hf_trainer", says=("save_pretrained",),
        asked={"resume_args": "--resume out/checkpoint-3"},
    ),
    "Lightning": Case(
        script="lightning_module", asked={"resume_args": "--resume out/last.ckpt"}
    ),
    "tied weights and a key bias": Case(script="tagger", skips=("resume",)),
    "fp16 on cuda": healthy(
        CUDA, SCALER, *device_random_state("cuda"), ("enabled=True", "init_scale=2.0**21"),
        says="to find its scale|below overflow", **_ALL,
    ),
    "mps": healthy(MPS, *device_random_state("mps"), **_ALL),
    "long warm-up from 0": healthy(WARM_UP, says="still in warm-up"),
    "bf16 weights in warm-up to a high rate": healthy(*BF16, WARM_UP, ("lr=1e-3", "lr=1e-2")),
    "accumulation": healthy(
        ("for x, y in loader:", "for index, (x, y) in enumerate(loader):"),
        without("optimizer.zero_grad()"),
        after(BACKWARD, "        if index % 2 == 0:\n            continue"),
        after("scaler.update()", "        optimizer.zero_grad()"), skip="export", **_ALL,
    ),
    "frozen backbone": healthy(after(MODEL, "model.body.requires_grad_(False)"), says="2 frozen"),
    "bias before batch norm": healthy(("LayerNorm", "BatchNorm1d"), ADAM_TO_SGD, **_ALL),
    "bias that a ranking loss cancels, under spectral norm": healthy(
        (HEAD, "self.head = nn.utils.spectral_norm(nn.Linear(16, 3))"),
        ("F.cross_entropy(model(x), y)", "model(x).diff(dim=0)[::2].sum()"),
        says="1 with no effect",
    ),
    "ignored pooler": healthy(
        layer("self.pooler = nn.Linear(2, 2)"), ignore="pooler", says="2 ignored"
    ),
    "perceptual loss": healthy(
        after(MODEL, "judge = nn.Linear(3, 3).eval()"), ("model(x)", "judge(model(x))")
    ),
    "updates by hand": healthy(
        without(OPTIMIZER), ("torch.optim.lr_scheduler." + SCHEDULE, "None"),
        ("optimizer.zero_grad()", "model.zero_grad()"), without("scheduler.step()"),
        ("scaler.step(optimizer)", "[w.data.sub_(0.1 * w.grad) for w in model.parameters()]"),
        ("    state = {", "    continue\n    state = {"),
    ),
    "forward() called directly": healthy(
        ("model(x)", "model.forward(x)"), only="reload,export", says="model: outputs"
    ),
    "device named in forward": healthy(
        CUDA, hidden("h = h + torch.ones(16).to(device)"), only="export"
    ),
    "moved and cast after training": healthy(
        CUDA, after('torch.save(state, "last.pt")', "model.cpu().half()"), only="reload"
    ),
    "no seed, and no random state to save": healthy(
        without("torch.manual_seed(args.seed)"), ("shuffle=True", "shuffle=False"),
        ("Dropout(0.1)", "Identity()"), without('torch.set_rng_state(saved["random"])'),
        ("torch.randn(24, 8), torch.randint(3, (24,))", "torch.eye(24, 8), torch.arange(24) % 3"),
        only="reload,resume",
    ),
    "kernels that add in another order": healthy(
        ("import argparse", "import argparse, os"),
        after(BACKWARD, "        model.body.weight.grad *= 1 + os.urandom(1)[0] * 1e-7"),
        only="resume", says="within the noise",
    ),
}  # fmt: skip
