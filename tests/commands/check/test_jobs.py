"""`check` on Jobs and Hugging Face models, and what it keeps."""

import json
import sys
from pathlib import Path

import pytest
from sharing import Sharing

import trainprobe
from trainprobe import Job, UsageError
from trainprobe.commands.check.keep import Keep

JOBS = """
    import torch
    from torch import nn

    import trainprobe

    def model():
        layers = nn.Conv2d(3, 4, 3), nn.Dropout(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
        return nn.Sequential(*layers, nn.Linear(4, 2))

    def batch(n):
        return torch.randn(n, 3, 8, 8), torch.randint(2, (n,))

    def save(state, path):
        parts = state.model.state_dict(), state.optimizer.state_dict(), torch.get_rng_state()
        torch.save(parts, path)

    def load_weights(state, path):
        state.model.load_state_dict(torch.load(path)[0])

    def load(state, path):
        load_weights(state, path)
        state.optimizer.load_state_dict(torch.load(path)[1])
        torch.set_rng_state(torch.load(path)[2])

    stream = iter([batch(8) for _ in range(200)])
    plain = trainprobe.Job(model, batch)
    streaming = trainprobe.Job(model, lambda n: next(stream))
    complete = trainprobe.Job(model, batch, save=save, load=load)
    forgetful = trainprobe.Job(model, batch, save=save, load=load_weights)
"""


def check(runner, target, **asked):
    asked = {"exporter": "torchscript", "steps": 4} | asked
    return trainprobe.check(target, **asked, _caller=Sharing(runner))


def by_name(result):
    return {each.name: each for each in result.checks}


@pytest.mark.parametrize(
    ("job", "status", "words"),
    [
        ("streaming", "pass", "bit-identical"),
        ("complete", "pass", "bit-identical"),
        ("forgetful", "fail", "the optimizer's step"),
    ],
)
def test_resume(runner, script, job, status, words):
    resume = by_name(check(runner, f"{script(JOBS)}:{job}", only="resume"))["resume"]
    assert (resume.status, words in resume.detail) == (status, True), resume.detail


def test_fp16_job_on_a_named_card(runner, script):
    target = f"{script(JOBS)}:plain --precision fp16"
    result = check(runner, target, gpu="t4", skip="export")
    assert [each.status for each in result.checks] == ["pass"] * 4 + ["skip"] * 3 + ["pass"]
    assert (result.basis, result.device) == ("simulated", "virtual Tesla T4")
    assert result.precision == "float32 weights, float16 autocast"
    assert result.fp16_headroom > 1000


def test_revision_of_a_hub_model(runner, script, tmp_path):
    commit, repository = "ab" * 20, tmp_path / "hub" / "models--someone--tiny"
    snapshot = repository / "snapshots" / commit
    snapshot.mkdir(parents=True)
    sizes = {"dim": 8, "hidden_dim": 8, "n_heads": 2, "n_layers": 1, "vocab_size": 12}
    (snapshot / "config.json").write_text(json.dumps({"model_type": "distilbert", **sizes}))
    source = f"""
        import torch
        from transformers import AutoConfig, AutoModel

        where = dict(revision="{commit}", cache_dir="hub", local_files_only=True)
        model = AutoModel.from_config(AutoConfig.from_pretrained("someone/tiny", **where))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        model(torch.ones(2, 4, dtype=torch.long))[0].square().sum().backward()
        optimizer.step()
    """
    assert check(runner, script(source), only="finite").revision == commit


def test_named_axes_and_opset(runner, script):
    result = check(runner, f"{script(JOBS)}:plain", only="export", dynamic="2,input:3", opset=15)
    (export,) = result.exports
    assert export.dynamic_axes == ["batch (input:0)", "input_2 (input:2)", "input_3 (input:3)"]
    assert {"2x3x17x8", "2x3x8x17", "1x3x8x8"} <= {case.shape for case in export.cases}
    assert (export.opset, result.exit_status) == (15, 0)


def test_an_axis_that_does_not_exist(runner, script):
    with pytest.raises(UsageError, match=r"no axis of the inputs: input \[8, 3, 8, 8\]"):
        check(runner, f"{script(JOBS)}:plain", only="export", dynamic="pixels:2")


def test_missing_extra_names_its_install_command(runner):
    def model():
        import torch

        sys.modules["onnxruntime"] = None  # as if it were not installed
        return torch.nn.Linear(2, 2)

    result = check(runner, Job(model, lambda n: sys.modules["torch"].ones(n, 2)), only="export")
    assert "pip install 'trainprobe[onnx]'" in by_name(result)["export"].detail
    assert result.exit_status == 3


@pytest.fixture(scope="module")
def tagged(runner, tmp_path_factory):
    """A tiny DistilBERT token classifier with a tokenizer, checked once."""
    folder = tmp_path_factory.mktemp("distilbert")
    sizes = {"dim": 16, "hidden_dim": 32, "n_heads": 2, "n_layers": 1, "vocab_size": 12}
    config = {"model_type": "distilbert", "max_position_embeddings": 96, **sizes}
    (folder / "config.json").write_text(json.dumps(config))
    words = "[PAD] [UNK] [CLS] [SEP] [MASK] hi the cafe seven words . zoe"
    (folder / "vocab.txt").write_text(words.replace(" ", "\n"))
    target = f"hf:{folder} --task token-classification --labels 5 --seq-len 16 --batch-size 2"
    return check(runner, target, keep=folder / "kept", text="hi zoe"), folder / "kept"


def test_token_classifier_passes_everything(tagged):
    result, _ = tagged
    assert [each.status for each in result.checks] == ["pass"] * 5 + ["skip"] * 2 + ["pass"]
    assert (result.reloads[0].method, result.reloads[0].max_difference) == ("save_pretrained", 0)
    assert (result.resumes[0].noise, result.resumes[0].max_difference) == (0, 0)
    assert (result.model, result.parameters) == ("DistilBertForTokenClassification", 4069)


def test_short_and_maximum_lengths_are_probed(tagged):
    probes = tagged[0].probes
    assert [probe.shape for probe in probes] == ["2x16", "2x32", "2x96"]
    assert all(p.warmup_seconds and p.step_seconds and p.peak_bytes for p in probes)
    assert all(1 < probe.loss < 2 for probe in probes)  # about log(5)


def test_edge_texts_and_shapes_are_exported(tagged):
    cases = {case.case: case for case in tagged[0].exports[0].cases}
    shapes = {
        "empty text": "1x2", "over-long text": "1x96", "--text 'hi zoe'": "1x4", "batch 1": "1x16",
        "length 1": "2x1", "maximum length 96": "2x96", "padded batch": "2x16",
    }  # fmt: skip
    assert {name: cases[name].shape for name in shapes} == shapes
    assert all(case.status == "pass" and case.argmax_agrees for case in cases.values())
    assert "emoji and accents" in cases


def test_what_is_kept(tagged):
    result, folder = tagged
    names = ["labels.json", "model", "model.onnx", "resume.pt", "tokenizer"]
    assert result.kept == [str(folder / name) for name in names]
    assert sorted(path.name for path in folder.iterdir()) == names
    assert len(json.loads((folder / "labels.json").read_text())["id2label"]) == 5
    assert (folder / "model.onnx").stat().st_size == result.exports[0].file_bytes
    with pytest.raises(UsageError, match="--force"):
        Keep(folder)


def test_the_kept_resume_state_has_the_form_of_its_frozen_sample(tagged):
    import torch

    sample = torch.load(Path(__file__).with_name("sample_resume_v1.pt"), weights_only=True)
    fresh = torch.load(tagged[1] / "resume.pt", weights_only=True)
    assert set(sample) == {"version", "updates", "optimizers", "schedulers", "scalers", "random"}
    assert {key: type(fresh[key]) for key in fresh} == {key: type(sample[key]) for key in sample}
    assert fresh["version"] == sample["version"] == 1
    assert fresh["random"].keys() == sample["random"].keys()

    optimizer = torch.optim.AdamW(torch.nn.Linear(2, 1).parameters())
    optimizer.load_state_dict(sample["optimizers"][0])
    assert [int(state["step"]) for state in optimizer.state.values()] == [sample["updates"]] * 2
    assert sample["schedulers"][0]["step_size"] == 10
    assert sample["scalers"][0]["scale"] > 1
