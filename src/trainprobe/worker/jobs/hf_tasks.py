"""For each Hugging Face task: its model class, the flags it takes and a random batch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from trainprobe.errors import UsageError
from trainprobe.worker.jobs.batches import Noise
from trainprobe.worker.jobs.flags import Flags
from trainprobe.worker.jobs.vision import OBJECTS, input_shape

_SEQ_LEN = 512
_AUDIO_SAMPLES = 160_000  # ten seconds at 16 kHz
_MASKED_SHARE = 0.15
_IGNORED = -100

Batch = dict[str, Any]


@dataclass(frozen=True)
class Sampler:
    """Makes random batches that suit a model's configuration."""

    config: Any
    flags: Flags
    main_input: str  # the model's own name for its input

    @property
    def longest(self) -> int | None:
        """The most tokens that the configuration allows, if it has a limit."""
        for name in ("max_position_embeddings", "max_target_positions"):
            limit = getattr(self.config.get_text_config(), name, None)
            if limit and limit > 0:
                return int(limit)
        return None

    @property
    def length(self) -> int:
        return self.flags.seq_len or min(_SEQ_LEN, self.longest or _SEQ_LEN)

    def tokens(self, n: int, length: int | None = None) -> torch.Tensor:
        """Ordinary tokens only: models search their input for padding and the like."""
        text = self.config.get_text_config()
        ordinary = torch.ones(text.vocab_size, dtype=torch.bool)
        for source in (self.config, text):
            for name, value in vars(source).items():
                if name.endswith(("_token_id", "_token_index")) and isinstance(value, int):
                    ordinary[value : value + 1] = False
        choices = ordinary.nonzero().flatten()
        return choices[torch.randint(len(choices), (n, length or self.length))]

    def classes(self, *shape: int) -> torch.Tensor:
        return torch.randint(self.config.num_labels, shape)

    def verdicts(self, n: int) -> torch.Tensor:
        """One label a sample, in the form that the configuration's problem type needs."""
        if self.config.problem_type == "multi_label_classification":
            return torch.randint(2, (n, self.config.num_labels)).float()
        if self.config.num_labels == 1 or self.config.problem_type == "regression":
            return torch.randn(n, self.config.num_labels)
        return self.classes(n)

    def text(self, n: int) -> Batch:
        ids = self.tokens(n)
        end = getattr(self.config, "eos_token_id", None)
        if self.config.is_encoder_decoder and isinstance(end, int):
            ids[:, -1] = end  # their classifiers read the output at this token
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}

    def decoding(self, n: int) -> Batch:
        labels = self.tokens(n)
        return {"decoder_input_ids": labels.roll(1, dims=1), "labels": labels}

    def pixels(self, n: int, *frames: int, usual_side: int = 224) -> Batch:
        side = getattr(self.config, "image_size", None) or usual_side
        sides = (side, side) if isinstance(side, int) else tuple(side)
        usual = (*frames, getattr(self.config, "num_channels", 3), *sides)
        return {"pixel_values": Noise((n, *input_shape(self.flags, usual)))}

    def audio(self, n: int) -> Batch:
        config = self.config
        if hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
            usual: tuple[int, ...] = (config.num_mel_bins, 2 * config.max_source_positions)
        elif hasattr(config, "conv_stride"):
            usual = (_AUDIO_SAMPLES,)
        elif self.flags.input:
            usual = self.flags.input
        else:
            raise UsageError(f"Give the shape of one sample's {self.main_input} with --input.")
        return {self.main_input: Noise((n, *input_shape(self.flags, usual)))}


def positions_after_padding(model: nn.Module) -> int | None:
    """The limit of models that, like RoBERTa, number their positions from the padding index."""
    for module in model.modules():
        table = getattr(module, "position_embeddings", None)
        if isinstance(table, nn.Embedding) and table.padding_idx is not None:
            return table.num_embeddings - table.padding_idx - 1
    return None


def _causal(s: Sampler, n: int) -> Batch:
    batch = s.text(n)
    return batch | {"labels": batch["input_ids"].clone()}


def _masked(s: Sampler, n: int) -> Batch:
    batch = s.text(n)
    kept = torch.rand(n, s.length) > _MASKED_SHARE
    kept[:, 0] = False  # a batch without any label has no finite loss
    return batch | {"labels": batch["input_ids"].masked_fill(kept, _IGNORED)}


def _answers(s: Sampler, n: int) -> Batch:
    span = torch.randint(s.length, (2, n)).sort(dim=0).values
    return s.text(n) | {"start_positions": span[0], "end_positions": span[1]}


def _segments(s: Sampler, n: int) -> Batch:
    batch = s.pixels(n, usual_side=512)
    return batch | {"labels": Noise((n, *batch["pixel_values"].shape[2:]), s.config.num_labels)}


def _detections(s: Sampler, n: int) -> Batch:
    count = s.flags.objects or OBJECTS
    labels = [
        {"class_labels": s.classes(count), "boxes": 0.25 + 0.25 * torch.rand(count, 4)}
        for _ in range(n)
    ]
    return s.pixels(n, usual_side=800) | {"labels": labels}


def _videos(s: Sampler, n: int) -> Batch:
    return s.pixels(n, getattr(s.config, "num_frames", 16)) | {"labels": s.verdicts(n)}


def _transcripts(s: Sampler, n: int) -> Batch:
    batch = s.audio(n)
    # Speech has about ten characters a second, and CTC needs more frames than characters.
    length = s.flags.seq_len or max(1, batch[s.main_input].shape[-1] // 1600)
    return batch | {"labels": s.tokens(n, length)}


def _features(s: Sampler, n: int) -> Batch:
    if s.main_input == "pixel_values":
        return s.pixels(n)
    batch = s.text(n) if s.main_input == "input_ids" else s.audio(n)
    return batch | ({"decoder_input_ids": s.tokens(n)} if s.config.is_encoder_decoder else {})


@dataclass(frozen=True)
class Task:
    auto_class: str  # in transformers
    table: str  # its table of model classes, in transformers.models.auto.modeling_auto
    flags: tuple[str, ...]  # which of seq_len, input, labels and objects apply
    batch: Callable[[Sampler, int], Batch]


def _task(head: str, table: str, flags: str, batch: Callable[[Sampler, int], Batch]) -> Task:
    return Task(f"AutoModelFor{head}", f"MODEL_FOR_{table}_MAPPING_NAMES", (*flags.split(),), batch)


# A class that serves two tasks, and a configuration that names no class, get the first that suits.
TASKS = {
    "speech-seq2seq": _task(
        "SpeechSeq2Seq", "SPEECH_SEQ_2_SEQ", "input seq_len",
        lambda s, n: s.audio(n) | s.decoding(n),
    ),
    "seq2seq": _task(
        "Seq2SeqLM", "SEQ_TO_SEQ_CAUSAL_LM", "seq_len", lambda s, n: s.text(n) | s.decoding(n)
    ),
    "masked-lm": _task("MaskedLM", "MASKED_LM", "seq_len", _masked),
    "causal-lm": _task("CausalLM", "CAUSAL_LM", "seq_len", _causal),
    "sequence-classification": _task(
        "SequenceClassification", "SEQUENCE_CLASSIFICATION", "seq_len labels",
        lambda s, n: s.text(n) | {"labels": s.verdicts(n)},
    ),
    "token-classification": _task(
        "TokenClassification", "TOKEN_CLASSIFICATION", "seq_len labels",
        lambda s, n: s.text(n) | {"labels": s.classes(n, s.length)},
    ),
    "question-answering": _task("QuestionAnswering", "QUESTION_ANSWERING", "seq_len", _answers),
    "image-classification": _task(
        "ImageClassification", "IMAGE_CLASSIFICATION", "input labels",
        lambda s, n: s.pixels(n) | {"labels": s.verdicts(n)},
    ),
    "semantic-segmentation": _task(
        "SemanticSegmentation", "SEMANTIC_SEGMENTATION", "input labels", _segments
    ),
    "object-detection": _task(
        "ObjectDetection", "OBJECT_DETECTION", "input labels objects", _detections
    ),
    "video-classification": _task(
        "VideoClassification", "VIDEO_CLASSIFICATION", "input labels", _videos
    ),
    "ctc": _task("CTC", "CTC", "input seq_len", _transcripts),
    "audio-classification": _task(
        "AudioClassification", "AUDIO_CLASSIFICATION", "input labels",
        lambda s, n: s.audio(n) | {"labels": s.classes(n)},
    ),
    "features": Task("AutoModel", "MODEL_MAPPING_NAMES", ("input", "seq_len"), _features),
}  # fmt: skip
