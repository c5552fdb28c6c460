import importlib.util

import pytest
import torch
import transformers

from trainprobe.errors import UsageError
from trainprobe.records.trial import Target
from trainprobe.worker.jobs.flags import HF_TASKS, parse_flags
from trainprobe.worker.jobs.hf_tasks import TASKS
from trainprobe.worker.jobs.loading import load_job
from trainprobe.worker.jobs.training import build_state, infer, make_batch, train_step

ENCODER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = ENCODER | {"intermediate_size": 16, "vocab_size": 50, "max_position_embeddings": 18}
IMAGE = ENCODER | {"intermediate_size": 16, "image_size": 16, "patch_size": 8}
TWO_STACKS = {"d_model": 12, "vocab_size": 50, "encoder_layers": 1, "decoder_layers": 1} | {
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "pad_token_id": 1,
}
CONFIGS = {
    "bert": TEXT | {"architectures": ["BertForTokenClassification"]},
    "roberta": TEXT,
    "llama": TEXT | {"architectures": ["LlamaForCausalLM"], "dtype": "bfloat16"},
    "bart": TWO_STACKS | {"architectures": ["BartForConditionalGeneration"]},
    "whisper": TWO_STACKS | {"max_source_positions": 8},
    "wav2vec2": TEXT | {"conv_dim": (4,) * 7, "architectures": ["Wav2Vec2ForCTC"]},
    "vit": IMAGE,
    "videomae": IMAGE | {"num_frames": 2},
    "segformer": {"depths": [1] * 4},
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("configs")
    for family, options in CONFIGS.items():
        transformers.AutoConfig.for_model(family, **options).save_pretrained(root / family)
    return root


def load(name, args=""):
    flags = parse_flags(["--batch-size", "2", *args.split()], name)
    return load_job(Target("job", name), flags), flags


def build(name, args=""):
    return build_state(*load(name, args), "cpu")


def assert_learns(state):
    assert train_step(state).isfinite()
    assert any(p.grad is not None and p.grad.any() for p in state.model.parameters())


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("torchvision:shufflenet_v2_x0_5", "--input 3x32x32 --checkpointing --channels-last"),
        ("torchvision:lraspp_mobilenet_v3_large", "--input 3x32x32"),
        ("torchvision:ssdlite320_mobilenet_v3_large", "--input 3x32x32 --objects 2"),
        ("timm:test_vit", "--input 1x32x32 --checkpointing"),
    ],
)
def test_vision_jobs_train_without_a_download(name, args, monkeypatch):
    monkeypatch.setattr(torch.hub, "download_url_to_file", None)
    assert_learns(build(name, args))


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("torchvision:inception_v3", (2, 3, 299, 299)),
        ("torchvision:r3d_18", (2, 3, 16, 112, 112)),
        ("timm:test_vit", (2, 3, 160, 160)),
    ],
)
def test_the_input_size_comes_from_the_library(name, shape):
    assert load(name)[0].batch(2)[0].shape == shape


@pytest.mark.parametrize(
    ("model", "key", "shape"),
    [("maskrcnn", "masks", (3, 20, 30)), ("keypointrcnn", "keypoints", (3, 17, 3))],
)
def test_detectors_get_their_targets(model, key, shape):
    job, _ = load(f"torchvision:{model}_resnet50_fpn", "--input 3x20x30 --objects 3")
    target = job.batch(1)[1][0]
    assert target[key].shape == shape and target[key].flatten(1).any(dim=1).all()


@pytest.mark.parametrize(
    ("family", "args", "model"),
    [
        ("bert", "--labels 5 --attention eager", "BertForTokenClassification"),
        ("bert", "--task question-answering", "BertForQuestionAnswering"),
        ("bert", "--task features", "BertModel"),
        ("roberta", "--seq-len 16", "RobertaForMaskedLM"),
        ("llama", "--checkpointing", "LlamaForCausalLM"),
        ("llama", "--task sequence-classification --labels 1", "LlamaForSequenceClassification"),
        ("bart", "--seq-len 8", "BartForConditionalGeneration"),
        ("bart", "--seq-len 8 --task sequence-classification", "BartForSequenceClassification"),
        ("whisper", "--seq-len 8", "WhisperForConditionalGeneration"),
        ("wav2vec2", "--input 8000", "Wav2Vec2ForCTC"),
        ("wav2vec2", "--input 8000 --task audio-classification", "ForSequenceClassification"),
        ("vit", "", "ViTForImageClassification"),
        ("videomae", "", "VideoMAEForVideoClassification"),
        ("segformer", "--task semantic-segmentation --input 3x32x32", "ForSemanticSegmentation"),
    ],
)
def test_hf_tasks_train_and_infer(folders, family, args, model):
    state = build(f"hf:{folders / family}", args)
    assert type(state.model).__name__.endswith(model)
    assert state.model.dtype == torch.float32
    assert state.model.config.use_cache is False
    switched = [getattr(m, "gradient_checkpointing", False) for m in state.model.modules()]
    assert any(switched) == ("--checkpointing" in args)
    assert_learns(state)
    assert "loss" not in infer(state, make_batch(state))


def test_every_task_flag_has_a_task():
    assert set(HF_TASKS) == set(TASKS)


def test_pretrained_loads_the_weights(folders, tmp_path):
    saved = build(f"hf:{folders / 'bert'}", "--seed 1").model
    saved.save_pretrained(tmp_path)
    state = build(f"hf:{tmp_path}", "--pretrained")
    torch.testing.assert_close(state.model.state_dict(), saved.state_dict())
    assert state.model.training
    assert state.job.tokenizer() is None


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("torchvision:resnet5", "", "Did you mean resnet50"),
        ("timm:resnet_50", "", "Did you mean resnet50"),
        ("timm:resnet50.a1_in1", "", "Did you mean resnet50.a1_in1k"),
        ("torchvision:resnet18", "--objects 3", "not a detector"),
        ("torchvision:resnet18", "--input 224x224", "3x224x224"),
        ("hf:{}/missing", "", "no folder"),
        ("hf:not/a/hub/id", "", "Cannot read the configuration"),
        ("hf:{}/bert", "--seq-len 19", "at most 18 tokens"),
        ("hf:{}/roberta", "--seq-len 17", "at most 16 tokens"),
        ("hf:{}/llama", "--labels 3", "--labels does not apply"),
        ("hf:{}/vit", "--seq-len 3", "--seq-len does not apply"),
        ("hf:{}/vit", "--task causal-lm", "one of: image-classification"),
        ("hf:{}/vit", "--pretrained", "Cannot build"),
    ],
)
def test_bad_targets_name_the_cause(folders, name, args, message):
    with pytest.raises(UsageError, match=message):
        build(name.format(folders), args)


def test_a_missing_library_names_its_install_command(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UsageError, match="pip install transformers"):
        load("hf:some/model")
