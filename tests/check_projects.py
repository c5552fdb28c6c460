"""More faults and look-alikes for the whole run: in classes and modules, Lightning and Trainer."""
# ruff: noqa: E501 (the edits are lines of other programs)

from functools import partial

import check_spellings
from check_cases import after, without
from check_spellings import TRAINER_LONG

fault = partial(check_spellings.fault, script="project")
healthy = partial(check_spellings.healthy, script="project")
lightning_fault = partial(check_spellings.fault, script="lightning_module")
trainer_fault = partial(check_spellings.fault, script="hf_trainer")

MADE = "self.signals[np.arange(settings.windows), self.kinds] += 2"
FORWARD = "return self.out(self.drop(self.norm(self.features(signal))))"
SUMMARY = 'Path("report.json").write_text(json.dumps(summary))'
COUNTED = 'self.state["seen"] += 1'
SMALL = [("40_200", "600"), ("rounds: int = 25", "rounds: int = 3")]
LONGER = (
    "torch.randn(24, 8), torch.randint(3, (24,))",
    "torch.randn(600, 8), torch.randint(3, (600,))",
)
STEP = "return F.cross_entropy(self.net(batch[0]), batch[1])"
TRAIN = "trainer.train(resume_from_checkpoint=args.resume)"
SCORED = [
    *TRAINER_LONG, ("max_steps=120", "max_steps=20_000"),
    ("report_to=[],", 'report_to=[], eval_strategy="steps", eval_steps=5000,'),
    ("train_dataset=data)", "train_dataset=data[64:], eval_dataset=data[:64], compute_metrics=lambda p: SCORES)"),
]  # fmt: skip


def at_the_end(code):
    return after(SUMMARY, f"        {code}")


FAULTS = {
    "project: bad label in a split": fault(
        "data", "label 4|index 31234 of its Windows", after(MADE, "        self.kinds[31_234] = 4")
    ),
    "project: window that was never filled": fault(
        "data", "index 777|NaN", after(MADE, "        self.signals[777, 1] = np.nan")
    ),
    "project: last batch of one": fault("program", "drop_last", ("40_200", "40_201")),
    "project: NumPy number in the report": fault(
        "program", "not JSON serializable|engine.py", ("len(scores)", "scores.max()")
    ),
    "project: engine with a lambda is saved": fault(
        "program", "pickle", at_the_end('torch.save({"rate": lambda: self.rate()}, "all.pt")')
    ),
    "project: weights under another key": fault(
        "program", "KeyError", *SMALL, ('["weights"])', '["model"])')
    ),
    "project: one value too many": fault(
        "program", "too many values", at_the_end("(scores,) = self.predict()")
    ),
    "project: name misspelt after a rare branch": fault(
        "program", "NameError", at_the_end("print(sumary)"),
        after("        scores, kinds = self.predict()", "        if np.isnan(scores).any():\n            self.log = []"),
    ),
    "project: cosine over one round": fault(
        "learning", "past its end", ('settings.rounds * len(loaders["fit"])', 'len(loaders["fit"])')
    ),
    "project: warm-up counted in samples": fault(
        "learning", "never leaves", ("self.total // 20", "self.total * self.settings.batch // 10")
    ),
    "project: train() only once": fault(
        "learning", "in evaluation mode|engine.py", without("self.net.train()")
    ),
    "project: softmax in the model": fault(
        "learning", "expects logits", *SMALL, (FORWARD, f"{FORWARD}.softmax(-1)")
    ),
    "project: regression that broadcasts": fault(
        "learning", "broadcasts", *SMALL, ("CrossEntropyLoss", "HuberLoss"), ("len(KINDS))\n\n", "1)\n\n"),
        ('batch["kind"].to(self.settings.device)', 'batch["kind"].to(scores)'),
    ),
    "Lightning: scored in a hook, and left in evaluation mode": lightning_fault(
        "learning", "in evaluation mode", LONGER,
        ("    def configure", "    def on_train_epoch_end(self):\n        with torch.no_grad():\n"
         "            self.eval().net(data.tensors[0])\n\n    def configure"),
    ),
    "Lightning: crash in the test": lightning_fault(
        "program", "cannot be multiplied", LONGER,
        ("    def configure", "    def test_step(self, batch):\n        self.net(batch[0][:, :7])\n\n    def configure"),
        after("ckpt_path=args.resume)", "trainer.test(trainer.lightning_module, loader)"),
    ),
    "Lightning: loss that broadcasts": lightning_fault(
        "learning", "broadcasts", ("nn.Linear(16, 3)", "nn.Linear(16, 1)"),
        (STEP, "return F.mse_loss(self.net(batch[0]), batch[1].float())"),
    ),
    "Trainer: scores that raise at step 5,000": trainer_fault(
        "program", "AttributeError", *SCORED, ("SCORES", '{"right": p.logits.mean()}')
    ),
    "Trainer: label beyond the head": trainer_fault(
        "data", "label 2 in sample 900", *TRAINER_LONG, ("options =", 'data[900]["labels"] = 2\noptions =')
    ),
    "Trainer: a scheduler of its own that dies": trainer_fault(
        "learning", "dies early", *TRAINER_LONG, ("max_steps=120", "max_steps=20_000"),
        (TRAIN, "trainer.lr_scheduler = torch.optim.lr_scheduler.StepLR(trainer.create_optimizer(), 10)\ntrainer.train()"),
    ),
}  # fmt: skip

# Each would get through with the scores of a trained model, and fails with made-up ones.
SURE = "sure = np.flatnonzero((scores.argmax(1) == kinds) & (scores.max(1) > 2.5))"
HEALTHY = {
    "project": healthy(says="thinned to"),
    "project: a small run, in full": healthy(*SMALL, says="all 60 updates"),
    "project: the fiftieth sure answer": healthy(
        *SMALL, ("5e-3", "3e-2"), at_the_end(f"{SURE}; print(sure[49])")
    ),
    "project: a share of the good rounds": healthy(
        *SMALL, at_the_end('print(1 / sum(each["accuracy"] > 0.8 for each in self.log))')
    ),
    "project: fifty sure answers, after a long run": healthy(
        ("rounds: int = 25", "rounds: int = 250"),
        at_the_end(f"{SURE}; np.random.choice(sure, 50, replace=False)"), skips=("program",),
    ),
    "project: a list that keeps up with the counter": healthy(
        ("rounds: int = 25", "rounds: int = 250"), ("self.log = []", "self.log, self.rates = [], []"),
        after(COUNTED, '                self.rates.append(0)\n                self.rates[self.state["seen"] - 1] = self.rate()'),
        skips=("learning",), says="It ran to its end",
    ),
    "project: features frozen with their batch norm": healthy(
        *SMALL, after("self.net.train()", "            self.net.norm.eval().requires_grad_(False)")
    ),
    "Lightning: a backbone that stays in evaluation mode": check_spellings.healthy(
        LONGER, ("    def configure", "    def on_train_epoch_start(self):\n        self.net[1].eval()\n\n    def configure"),
        script="lightning_module",
    ),
    "Trainer: scores, and a cosine with warm-up": check_spellings.healthy(
        *SCORED, ("SCORES", '{"right": (p.predictions.argmax(1) == p.label_ids).mean()}'),
        ("warmup_steps=2", 'warmup_steps=1000, lr_scheduler_type="cosine"'), script="hf_trainer",
    ),
}  # fmt: skip
