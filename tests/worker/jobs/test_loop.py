import copy
import sys
from collections import namedtuple
from pathlib import Path

import cloudpickle
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from trainprobe.errors import UsageError
from trainprobe.job import Job
from trainprobe.records.trial import Target
from trainprobe.worker.jobs import loop
from trainprobe.worker.jobs.batches import Noise, move
from trainprobe.worker.jobs.flags import OPTIMIZERS, PRECISIONS, Flags
from trainprobe.worker.jobs.live import job_from_module
from trainprobe.worker.jobs.loading import load_job
from trainprobe.worker.jobs.losses import default_loss, total
from trainprobe.worker.jobs.training import build_state, compute_loss, make_batch, train_step
from trainprobe.worker.nesting import tensors_in

EXAMPLE = Path(__file__).parents[3] / "examples" / "job.py"


def mlp():
    blocks = [nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.2), nn.Tanh()) for _ in range(2)]
    return nn.Sequential(*blocks, nn.Linear(4, 3))


def labelled(n):
    return torch.randn(n, 4), torch.randint(3, (n,))


def trained(job=None, **flags):
    state = build_state(job or Job(mlp, labelled), Flags(**flags), "cpu")
    loop.run(state)
    return state


def same_weights(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_loop_equals_an_ordinary_script(accumulate, checkpointing):
    torch.manual_seed(0)
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    for _ in range(4):
        optimizer.zero_grad()
        for _ in range(accumulate):
            x, y = labelled(8)
            (F.cross_entropy(model(x), y) / accumulate).backward()
        optimizer.step()
    same_weights(trained(accumulate=accumulate, checkpointing=checkpointing).model, model)


def test_checkpointing_saves_fewer_tensors():
    def saved(checkpointing):
        state = build_state(Job(mlp, labelled), Flags(checkpointing=checkpointing), "cpu")
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: None):
            compute_loss(state, make_batch(state))
        return len(kept)

    assert saved(True) < saved(False)


@pytest.mark.parametrize("precision", [name for name in PRECISIONS if name != "tf32"])
def test_precision_sets_the_dtype_of_weights_and_outputs(precision):
    seen = set()

    def loss(model, batch):
        output = model(batch[0])
        seen.add(output.dtype)
        return F.cross_entropy(output, batch[1])

    state = trained(Job(mlp, labelled, loss), precision=precision, optimizer="sgd")
    dtype = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}[precision[:4]]
    assert seen == {dtype}
    assert state.model[-1].weight.dtype == (dtype if "true" in precision else torch.float32)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_is_built_as_asked(name):
    optimizer = trained(optimizer=name, optimizer_impl="foreach", lr=0.5, steps=1).optimizer
    assert type(optimizer).__name__.lower() == name.partition("-")[0]
    assert (optimizer.defaults["foreach"], optimizer.defaults["lr"]) == (True, 0.5)


def test_skipped_fp16_steps_are_not_updates():
    job = Job(mlp, labelled, lambda model, batch: 100 * model(batch[0]).float().sum())
    state = trained(job, precision="fp16")
    assert state.scaler.get_scale() < 2**16
    assert state.optimizer.state[state.model[-1].weight]["step"] == 4


def test_a_run_that_never_updates_is_an_error():
    job = Job(mlp, labelled, lambda model, batch: model(batch[0]).sum() * torch.nan)
    with pytest.raises(FloatingPointError, match="not finite"):
        trained(job, precision="fp16")


def test_inference_keeps_no_gradients():
    state = trained(inference=True)
    assert state.optimizer is None and not state.model.training
    assert all(param.grad is None for param in state.model.parameters())


def test_default_losses():
    x, model = torch.randn(2, 5, 5), nn.Identity()
    tokens, values = torch.randint(5, (2, 5)), torch.randn(2, 5, 5)
    images, pixels = torch.randn(2, 3, 3, 3), torch.randint(3, (2, 3, 3))
    for batch, expected in [
        (x, x.mean()),
        ((x, values), F.mse_loss(x, values)),
        ((x, tokens), F.cross_entropy(x.transpose(1, 2), tokens)),
        ((images, pixels), F.cross_entropy(images, pixels)),
    ]:
        torch.testing.assert_close(total(default_loss(model, batch)), expected)
    assert total({"box": torch.tensor(1.0), "class": torch.tensor(2.0)}) == 3


def test_move_reaches_every_tensor_and_keeps_the_nesting():
    Pair = namedtuple("Pair", "image targets")
    batch = Pair(Noise((2, 3, 4, 4)), [{"x": torch.ones(2), "y": torch.arange(2), "id": "a"}])
    moved = move(batch, "meta", torch.bfloat16, channels_last=True)
    found = [(tensor.device.type, tensor.dtype) for tensor in tensors_in(moved)]
    assert found == [("meta", torch.bfloat16), ("meta", torch.bfloat16), ("meta", torch.int64)]
    assert moved.image.is_contiguous(memory_format=torch.channels_last)
    assert moved.targets[0]["id"] == "a"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model": nn.Linear(4, 3)}, "Linear object, not a function"),
        ({"model": lambda: 3}, "must return an nn.Module"),
        ({"batch": lambda: 0}, r"batch\(n\), but it takes \(\)"),
        ({"batch": lambda n: {"x": torch.ones(n, 4)}}, "does not match the model's forward"),
        ({"loss": nn.CrossEntropyLoss()}, r"loss\(model, batch\)"),
        ({"loss": F.cross_entropy}, r"loss\(model, batch\)"),
        ({"loss": lambda output, target: output.sum()}, r"loss\(model, batch\)"),
        ({"loss": lambda model, batch: model(batch[0])}, "one element"),
        ({"loss": lambda model, batch: model(batch[0]).sum().detach()}, "does not depend"),
        ({"optimizer": lambda model: torch.optim.SGD(model.parameters())}, "not the model"),
        ({"save": lambda state, path: None}, "go together"),
        ({"samples": 0}, "size of the data set"),
    ],
)
def test_a_wrong_guess_gets_a_clear_message(fields, message):
    with pytest.raises(UsageError, match=message):
        trained(Job(**{"model": mlp, "batch": labelled, **fields}))


@pytest.fixture
def clean_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in ("job", "my_jobs", "my_widths"):
        sys.modules.pop(name, None)


def test_the_example_job_takes_settings(clean_imports):
    job = load_job(Target("job", f"{EXAMPLE}:job", settings={"WIDTH": "5"}), Flags())
    assert trained(job, steps=1, channels_last=True).model[0][0].out_channels == 5


def test_a_job_file_imports_its_neighbours_and_skips_its_main_block(tmp_path, clean_imports):
    (tmp_path / "my_widths.py").write_text("SAMPLES = 7")
    file = tmp_path / "my_jobs.py"
    file.write_text(
        "from my_widths import SAMPLES\nfrom trainprobe.job import Job\n"
        "def make(): return Job(lambda: 0, lambda n: 0, samples=SAMPLES)\n"
        "if __name__ == '__main__': raise SystemExit"
    )
    assert load_job(Target("job", f"{file}:make"), Flags()).samples == 7
    for name, message in [("mak", "Did you mean make"), ("SAMPLES", "not a Job")]:
        with pytest.raises(UsageError, match=message):
            load_job(Target("job", f"{file}:{name}"), Flags())


def test_live_inputs_have_the_module_s_dtype():
    state = trained(job_from_module(nn.Linear(4, 4).double(), [4]))
    assert make_batch(state).dtype == torch.float64


def test_a_live_module_is_left_as_it_was():
    module = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)).eval()
    module[2].weight = module[0].weight
    before, random_state = copy.deepcopy(module), torch.get_rng_state()
    module.last_output = module(torch.ones(2, 4))  # not a leaf, so deepcopy would refuse it
    payload = cloudpickle.dumps(job_from_module(module, (4,)))
    assert torch.equal(torch.get_rng_state(), random_state)

    state = build_state(load_job(Target("job", "live", payload=payload), Flags()), Flags(), "cpu")
    same_weights(state.model, before)
    train_step(state)
    assert state.model[2].weight is state.model[0].weight
    assert state.model[1].num_batches_tracked == 1
    same_weights(module, before)
    assert not module.training and module[0].weight.grad is None
