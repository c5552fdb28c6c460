"""Programs for the checks that follow the whole run: faults in many spellings, and look-alikes."""
# ruff: noqa: E501 (the edits are lines of other programs)

from check_cases import CUDA, Case, after, without

NEW = "data,program,learning"


def fault(check, says, *edits, script="epochs", **asked):
    return Case(list(edits), script, check, tuple(says.split("|")), asked=asked)


def healthy(*edits, says="", script="epochs", skips=(), **asked):
    asked = {"only": () if skips else NEW, "skip": "reload,resume,export" if skips else ()} | asked
    return Case(list(edits), script, says=tuple(says.split("|")), skips=skips, asked=asked)


DATA = "train, held = Rows(SAMPLES), Rows(96)"
LOADER = "loader = DataLoader(train, batch_size=8, shuffle=False)"
ITEM = "return self.x[index], self.y[index]"
LOSS = "F.cross_entropy(model(x), y)"
MOVE = "x, y = x.to(device), y.to(device)"
SCHEDULER = "torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)"
SAVE = 'torch.save(model.state_dict(), "last.pt")'
SCORE = "print(epoch, score)"
LONG = ("EPOCHS, SAMPLES = 4, 480", "EPOCHS, SAMPLES = 6, 160_000")
WORKERS = ("shuffle=False", "shuffle=False, num_workers=2")
BY_EPOCH = [without("scheduler.step()"), after(SCORE, "    scheduler.step()")]
REGRESSION = [("nn.Linear(16, 3)", "nn.Linear(16, 1)"), ("self.x[:, :3].argmax(1)", "self.x[:, 0]")]
TOKENS = [
    ("self.y = self.x[:, :3].argmax(1)", "self.x = torch.randint(50, (count, 60))\n"
     "        self.y = self.x[:, 0] % 3"),
    ("nn.Linear(8, 16)", "nn.Embedding(50, 2), nn.Flatten(), nn.Linear(120, 16)"),
]  # fmt: skip
STREAM = [
    ("class Rows(Dataset)", "class Rows(torch.utils.data.IterableDataset)"),
    ("def __getitem__(self, index):", "def __iter__(self):"),
    (ITEM, "yield from zip(self.x, self.y)"),
]
HAND_MADE = [
    ("for x, y in loader:", "for at in range(0, SAMPLES, 8):\n        x, y = train[at : at + 8]"),
    ("for x, y in scored]", "for x, y in [held[:]]]"),
]


def data(code):
    return after(DATA, code)


def item(code):
    return ITEM, f"{code}\n        {ITEM}"


def scheduled(code):
    return SCHEDULER, f"torch.optim.lr_scheduler.{code}"


def by_hand(rate):
    line = f'for group in optimizer.param_groups:\n            group["lr"] = {rate}'
    return [(SCHEDULER, "None"), ("scheduler.step()", line)]


def loss(code):
    return LOSS, code


BAD_LABEL = data("train.y[403] = 3")
WARM_COSINE = (
    "1e-2 * min((step + 1) / 20, 0.55 + 0.45 * math.cos(math.pi * (step - 20) / (steps - 20)))"
)
LIGHTNING_LONG = [
    ("torch.randn(24, 8), torch.randint(3, (24,))", "torch.randn(360, 8), torch.randint(3, (360,))")
]
TRAINER_LONG = [
    ("range(32)", "range(960)"),
    ("max_steps=7", "max_steps=120"),
    ("save_steps=3", "save_steps=100"),
]

FAULTS = {
    "bad label": fault("data", "label 3 in sample 403|0 to 2|train.py", BAD_LABEL),
    "bad label on a GPU, in a long run": fault(
        "data", "label 3 in sample 151234", CUDA, LONG, data("train.y[151_234] = 3")
    ),
    "bad label among ignored ones": fault(
        "data", "label -1 in sample 403", CUDA, data("train.y[::9] = -100\ntrain.y[403] = -1"),
        loss("nn.CrossEntropyLoss()(model(x), y)"),
    ),
    "bad label after a shift": fault(
        "data", "label -1 in sample 403", data("train.y += 1\ntrain.y[403] = 0"),
        loss("F.nll_loss(model(x).log_softmax(1), y - 1)"),
    ),
    "bad label in a split": fault(
        "data", "sample 303 (index 403 of its Rows)", BAD_LABEL,
        ("DataLoader(train,", "DataLoader(torch.utils.data.Subset(train, range(100, 480)),"),
    ),
    "bad label in the validation": fault(
        "data", "label 9 in sample 90 of the validation data", CUDA, data("held.y[90] = 9"),
        ("(model(x.to(device)).argmax(1).cpu() == y).float().mean()",
         "F.cross_entropy(model(x.to(device)), y.to(device))"),
    ),
    "bad label in a validation that only counts": fault(
        "data", "label 9|validation data", data("held.y[90] = 9")
    ),
    "bad label in a stream": fault("data", "sample 403 of the stream", CUDA, *STREAM, BAD_LABEL),
    "bad label in hand-made batches": fault("data", "label 3", CUDA, *HAND_MADE, BAD_LABEL),
    "bad label late in hand-made batches": fault(
        "data", "label 3|step 155", CUDA, ("4, 480", "1, 1600"), *HAND_MADE,
        data("train.y[1234] = 3"), thorough=True,
    ),
    "labels counted from 1": fault("data", "label 3", data("train.y += 1")),
    "id beyond the vocabulary": fault(
        "data", "id 50 in sample 403|embedding", CUDA, *TOKENS, data("train.x[403, 7] = 50")
    ),
    "id beyond the vocabulary in hand-made batches": fault(
        "data", "id 50", CUDA, *TOKENS, *HAND_MADE, data("train.x[403, 7] = 50")
    ),
    "mask of 255 for a binary loss": fault(
        "data", "target 255 in sample 403", CUDA, *REGRESSION,
        data("train.y = (train.y > 0).float()\ntrain.y[403] = 255"),
        loss("F.binary_cross_entropy_with_logits(model(x)[:, 0], y)"),
    ),
    "sample that raises": fault(
        "data", "Sample 403 raises ZeroDivisionError|train.py:2", item("1 / (index - 403)")
    ),
    "sample that raises in a worker": fault(
        "data", "Sample 403 raises KeyError|train.py:2", WORKERS,
        item('index == 403 and {}["lost"]'),
    ),
    "NaN in a late sample": fault(
        "data", "Sample 150000 holds NaN", LONG, data("train.x[150_000, 2] = math.nan")
    ),
    "infinity in the validation": fault(
        "data", "validation data|Sample 90 holds inf", data("held.x[90, 2] = math.inf")
    ),
    "sample of another shape": fault(
        "data", "Sample 403 is (float32 [7], int64 [])|does not collate",
        (ITEM, "return self.x[index, : 8 - (index == 403)], self.y[index]"),
    ),
    "sample of another dtype": fault(
        "data", "403", CUDA, LONG,
        (ITEM, "return self.x[index].to(torch.float64 if index == 140_403 else None), self.y[index]"),
    ),
    "last batch of one": fault(
        "program", "more than 1 value|drop_last", ("4, 480", "4, 481")
    ),
    "last batch of one in a long run": fault(
        "program", "last batch|drop_last", CUDA, LONG, ("160_000", "160_001")
    ),
    "last batch of one in a long stream": fault(
        "program", "drop_last", CUDA, LONG, ("160_000", "160_001"), *STREAM
    ),
    "last batch of one in long hand-made batches": fault(
        "program", "drop_last", CUDA, LONG, ("160_000", "160_001"), *HAND_MADE
    ),
    "batch size in the loop": fault(
        "program", "is invalid", LONG, ("160_000", "160_003"), ("model(x), y", "model(x), y.view(8)")
    ),
    "save that cannot pickle": fault(
        "program", "pickle|state_dict()", CUDA, LONG,
        (SAVE, 'model.act = lambda t: t\ntorch.save(model, "last.pt")'),
    ),
    "save into no folder": fault("program", "makedirs", LONG, ('"last.pt"', '"out/last.pt"')),
    "validation that calls numpy on the GPU": fault(
        "program", ".cpu()", CUDA, LONG, (".cpu() == y).float()", ".numpy() == y.numpy())")
    ),
    "name misspelt in the last line": fault("program", "NameError", CUDA, LONG, (SAVE, "print(scor)")),
    "checkpoint read under another name": fault(
        "program", "FileNotFoundError", LONG, after(SAVE, 'torch.load("last.pth")')
    ),
    "the program's own assert": fault("program", "AssertionError", CUDA, (SAVE, "assert score > 1")),
    "a history that is one short": fault(
        "program", "IndexError", CUDA, ("4, 480", "20, 800"), (SAVE, "[0][EPOCHS]")
    ),
    "save at a late step": fault(
        "program", "makedirs", LONG,
        after("step += 1", '        if step == 77_777:\n            torch.save({}, "out/a.pt")'),
    ),
    "crash in the third epoch": fault(
        "program", "TypeError", CUDA, LONG, after(SCORE, '    epoch == 2 and "a" + epoch')
    ),
    "step decay for each batch": fault(
        "learning", "StepLR dies early|after every update", scheduled("StepLR(optimizer, 2)")
    ),
    "milestones for each batch": fault(
        "learning", "dies early", CUDA, LONG, scheduled("MultiStepLR(optimizer, [30, 60])")
    ),
    "linear decay over one epoch": fault(
        "learning", "dies early|of 120,000", CUDA, LONG,
        scheduled("LambdaLR(optimizer, lambda n: max(1 - n / len(loader), 0))"),
    ),
    "decay by hand for each batch": fault("learning", "dies early", LONG, *by_hand('group["lr"] * 0.9')),
    "plateau for each batch": fault(
        "learning", "dies early", CUDA, LONG, scheduled("ReduceLROnPlateau(optimizer, patience=2)"),
        ("scheduler.step()", "scheduler.step(loss.item())"),
    ),
    "cosine over the epochs, for each batch": fault(
        "learning", "past its end|climbs again", (", steps)", ", EPOCHS)")
    ),
    "cosine over half of a long run": fault(
        "learning", "past its end at step 60,0", CUDA, LONG, (", steps)", ", steps // 2)")
    ),
    "cosine by hand past its end": fault(
        "learning", "past its end", *by_hand("5e-3 * (1 + math.cos(math.pi * step / 60))")
    ),
    "warm-up by hand, in a long run": fault(
        "learning", "never leaves", LONG, *by_hand("1e-2 * min(step / 500_000, 1)")
    ),
    "negative rate in a long run": fault("learning", "negative", LONG, *by_hand("1e-2 * (1 - step / 50_000)")),
    "negative rate": fault("learning", "negative", *by_hand("1e-2 * (1 - step / 200)")),
    "one cycle that is too short": fault(
        "learning", "OneCycleLR runs past its end", CUDA, LONG,
        scheduled("OneCycleLR(optimizer, 1e-2, len(loader))"),
    ),
    "warm-up longer than the run": fault(
        "learning", "never leaves its warm-up", CUDA, LONG,
        scheduled("LambdaLR(optimizer, lambda n: min(n / 1e6, 1))"),
    ),
    "warm-up stepped for each epoch": fault(
        "learning", "never leaves its warm-up|every 20,000 updates", LONG, *BY_EPOCH,
        scheduled("LinearLR(optimizer, 0.01, total_iters=500)"),
    ),
    "warm-up by hand": fault("learning", "never leaves", *by_hand("1e-2 * min(step / 5000, 1)")),
    "warm-up that nothing steps": fault(
        "learning", "never stepped", without("scheduler.step()"), scheduled("LinearLR(optimizer, 0.01)")
    ),
    "left in evaluation mode": fault(
        "learning", "batch norm and dropout in evaluation mode|eval() at train.py:31",
        without("model.train()"),
    ),
    "left in evaluation mode in a long run": fault(
        "learning", "in evaluation mode", CUDA, LONG, without("model.train()")
    ),
    "left in evaluation mode by a first score": fault(
        "learning", "in evaluation mode", without("model.train()"), after("step = 0", "evaluate()")
    ),
    "left in evaluation mode, without no_grad": fault(
        "learning", "in evaluation mode", without("model.train()"), ("no_grad", "enable_grad")
    ),
    "module loss that broadcasts": fault(
        "learning", "l1_loss at train.py|[8, 1]|[8, 8]", *REGRESSION, loss("nn.L1Loss()(model(x), y)")
    ),
    "loss by hand that broadcasts": fault(
        "learning", "broadcasts", CUDA, *REGRESSION, loss("((y - model(x)) ** 2).mean().sqrt()")
    ),
    "softmax before cross entropy": fault(
        "learning", "expects logits|softmax", ("nn.Linear(16, 3)", "nn.Linear(16, 3), nn.Softmax(1)")
    ),
    "softmax by hand": fault(
        "learning", "expects logits",
        loss("F.cross_entropy((e := model(x).exp()) / e.sum(1, keepdim=True), y)"),
    ),
    "softmax before log_softmax": fault(
        "learning", "expects logits", CUDA, loss("F.nll_loss(model(x).softmax(1).log_softmax(1), y)")
    ),
    "softmax before nll_loss": fault(
        "learning", "log-probabilities", loss("nn.NLLLoss()(model(x).softmax(1), y)")
    ),
    "sigmoid twice": fault(
        "learning", "sigmoid", *REGRESSION,
        loss("nn.BCEWithLogitsLoss()(model(x).sigmoid().squeeze(1), (y > 0).float())"),
    ),
    "steps up the gradient": fault(
        "learning", "rises on one fixed batch", ("lr=1e-2", "lr=1e-2, maximize=True")
    ),
    "Lightning: bad label": fault(
        "data", "label 3 in sample 301", *LIGHTNING_LONG,
        ("loader =", "data.tensors[1][301] = 3\nloader ="), script="lightning_module",
    ),
    "Lightning: last batch of one": fault(
        "program", "drop_last", ("torch.randn(24, 8), torch.randint(3, (24,))",
        "torch.randn(60_001, 8), torch.randint(3, (60_001,))"), script="lightning_module",
    ),
    "Lightning: cosine for each step": fault(
        "learning", "past its end", *LIGHTNING_LONG,
        ("[torch.optim.lr_scheduler", '[{"interval": "step", "scheduler": torch.optim.lr_scheduler'),
        ("(optimizer, 3)]", "(optimizer, 3)}]"), script="lightning_module",
    ),
    "Trainer: id beyond the vocabulary": fault(
        "data", "id 64 in sample 777", *TRAINER_LONG, ("range(960)", "range(9600)"),
        ("options =", 'data[777]["input_ids"][3] = 64\noptions ='), script="hf_trainer", gpu="t4",
    ),
    "Trainer: warm-up longer than the run": fault(
        "learning", "never leaves its warm-up", *TRAINER_LONG, ("max_steps=120", "max_steps=50_000"),
        ("warmup_steps=2", "warmup_steps=200_000"), script="hf_trainer",
    ),
}  # fmt: skip

BEST = after(SCORE, '    if score > 0.9:\n        torch.save(model.state_dict(), "best.pt")')
HEALTHY = {
    "epochs": healthy(says="all 480 training samples and all 96 validation|loss fell|its end"),
    "a long run on a GPU": healthy(CUDA, LONG, says="thinned to|at step 120,000"),
    "workers and a short last batch": healthy(CUDA, LONG, ("160_000", "160_003"), WORKERS),
    "a stream": healthy(*STREAM),
    "hand-made batches": healthy(CUDA, *HAND_MADE, says="no DataLoader"),
    "labels that the loop mends": healthy(
        CUDA, data("train.y[403] = 255"), after(MOVE, "        y[y == 255] = -100")
    ),
    "ignored labels": healthy(
        data("train.y[403] = 255"), loss("F.cross_entropy(model(x), y, ignore_index=255)")
    ),
    "missing values that the loop fills": healthy(
        data("train.x[403, 2] = math.nan"), after(MOVE, "        x = x.nan_to_num()")
    ),
    "samples that the collate function drops": healthy(
        item("if index == 403:\n            return None"),
        ("shuffle=False", "collate_fn=lambda b: torch.utils.data.default_collate([*filter(None, b)])"),
    ),
    "a file that workers could not share": healthy(
        item("assert torch.utils.data.get_worker_info() is None"),
    ),
    "warm-up and cosine by hand": healthy(*by_hand(WARM_COSINE), says="peaks at 0.01", thorough=True),
    "warm-up and cosine by hand, thinned": healthy(CUDA, LONG, *by_hand(WARM_COSINE)),
    "a long warm-up by hand": healthy(
        CUDA, LONG, *by_hand("1e-2 * min((step + 1) / 50_000, 1)")
    ),
    "one cycle": healthy(CUDA, LONG, scheduled("OneCycleLR(optimizer, 1e-2, steps)")),
    "warm-up, then cosine": healthy(
        CUDA, LONG,
        scheduled("SequentialLR(optimizer, [torch.optim.lr_scheduler.LinearLR(optimizer, 0.01, "
                  f"total_iters=9000), {SCHEDULER}], [9000])"),
    ),
    "a scheduler that the loop stops stepping": healthy(
        CUDA, LONG, (", steps)", ", 50_000, 1e-3)"),
        ("scheduler.step()", "if step < 50_000:\n            scheduler.step()"),
    ),
    "a run that its own counter ends": healthy(
        CUDA, LONG, (", steps)", ", 30_000)"),
        after("step += 1", "        if step >= 30_000:\n            break"),
    ),
    "restarts": healthy(scheduled("CosineAnnealingWarmRestarts(optimizer, 30)")),
    "triangles": healthy(scheduled("CyclicLR(optimizer, 1e-3, 1e-2, 20, cycle_momentum=False)")),
    "step decay for each epoch": healthy(LONG, *BY_EPOCH, scheduled("StepLR(optimizer, 2)")),
    "a plateau, on made-up scores": healthy(
        CUDA, ("4, 480", "30, 80"), without("scheduler.step()"), after(SCORE, "    scheduler.step(score)"),
        scheduled('ReduceLROnPlateau(optimizer, "max", patience=0)'),
    ),
    "frozen batch norm": healthy(after("    model.train()", "    model[1].eval()")),
    "evaluation mode throughout": healthy(("model.train()", "model.eval()")),
    "evaluation mode for the last epochs": healthy(("model.train()", "model.train(epoch < 2)")),
    "a pairwise loss": healthy(
        *REGRESSION, loss("((s := model(x)) - s[:, 0] - (y[:, None] - y)).square().mean()")
    ),
    "a score of probabilities that is only logged": healthy(
        after(MOVE, "        logged = F.cross_entropy(model(x).softmax(1), y)")
    ),
    "a best model that made-up scores never save": healthy(
        CUDA, BEST, (SAVE, 'torch.load("best.pt")'), ("score > 0.9", "score > 0.7")
    ),
    "a test of the score": healthy(CUDA, (SAVE, "assert score > 0.6"), ("4, 480", "1, 480"), says="all 60 updates"),
    "a history with an entry for each step": healthy(
        CUDA, LONG, ("step = 0", "step, history = 0, []"), after("step += 1", "        history += [0]"),
        (SAVE, "torch.tensor(history).view(EPOCHS, len(loader))"), skips=("program",),
    ),
    "TorchScript": healthy(after(SAVE, "torch.jit.script(model)"), *TOKENS),
    "Lightning": healthy(*LIGHTNING_LONG, script="lightning_module"),
    "Lightning, with one cycle": healthy(
        *LIGHTNING_LONG, ("max_epochs=3", "max_epochs=12"),
        ("[torch.optim.lr_scheduler", '[{"interval": "step", "scheduler": torch.optim.lr_scheduler'),
        ("CosineAnnealingLR(optimizer, 3)]", "OneCycleLR(optimizer, 1e-2, 720)}]"),
        script="lightning_module",
    ),
    "Trainer": healthy(*TRAINER_LONG, ("max_steps=120", "max_steps=50_000"), script="hf_trainer"),
}  # fmt: skip
