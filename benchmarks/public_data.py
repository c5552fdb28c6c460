"""Generated data in the formats that public projects read. Each function fills one folder."""

import json
import pickle
import struct
import wave
from pathlib import Path

import numpy as np
from PIL import Image

_random = np.random.default_rng(0)


def _sentence(words: int, vocabulary: int) -> str:
    return " ".join(f"w{n}" for n in _random.integers(vocabulary, size=words))


def _photo(width: int, height: int) -> Image.Image:
    """Smooth, so that it takes about as long to decode as a photograph."""
    coarse = _random.integers(256, size=(height // 8, width // 8, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def _copies(first: Path, paths: list[Path]) -> None:
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.hardlink_to(first)


def characters(folder: Path) -> None:
    for name, count in (("train", 1_000_000), ("val", 110_000)):
        _random.integers(65, size=count, dtype=np.uint16).tofile(folder / f"{name}.bin")
    (folder / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": 65}))


def tokens(folder: Path) -> None:
    for name, count in (("train", 10_000_000), ("val", 1_000_000)):
        _random.integers(50_257, size=count, dtype=np.uint16).tofile(folder / f"{name}.bin")


def digits(folder: Path) -> None:
    raw = folder / "MNIST" / "raw"
    raw.mkdir(parents=True)
    for name, count in (("train", 60_000), ("t10k", 10_000)):
        images = _random.integers(256, size=(count, 28, 28), dtype=np.uint8).tobytes()
        labels = _random.integers(10, size=count, dtype=np.uint8).tobytes()
        header = struct.pack(">4i", 2051, count, 28, 28)
        (raw / f"{name}-images-idx3-ubyte").write_bytes(header + images)
        (raw / f"{name}-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 2049, count) + labels)


def words(folder: Path) -> None:
    for name, lines in (("train", 36_000), ("valid", 3_700), ("test", 4_300)):
        text = "\n".join(_sentence(56, 33_000) for _ in range(lines))
        (folder / f"{name}.txt").write_text(text)


def photos(folder: Path) -> None:
    _photo(496, 376).save(first := folder / "photo.jpg", quality=90)
    for split, count in (("train", 20_000), ("val", 2_000)):
        _copies(first, [folder / split / f"class{n % 100}" / f"{n}.jpg" for n in range(count)])


def captions(folder: Path) -> None:
    _photo(640, 640).save(folder / "0.jpg")
    _copies(folder / "0.jpg", [folder / f"{n}.jpg" for n in range(1, 800)])
    rows = ({"file_name": f"{n}.jpg", "text": _sentence(12, 500)} for n in range(800))
    (folder / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))


def documents(folder: Path) -> None:
    rows = ({"text": _sentence(length, 5_000)} for length in _random.integers(20, 250, 2_000))
    (folder / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))


def masks(folder: Path) -> None:
    _photo(1918, 1280).save(photo := folder / "photo.jpg")
    mask = np.asarray(_photo(1918, 1280))[..., 0] > 127
    Image.fromarray(mask.astype(np.uint8)).save(outline := folder / "mask.png")
    _copies(photo, [folder / "imgs" / f"{n}.jpg" for n in range(100)])
    _copies(outline, [folder / "masks" / f"{n}_mask.png" for n in range(100)])


def molecules(folder: Path) -> None:
    """Rings of 10 to 60 atoms, in the text format of the TU collection."""
    raw, sizes = folder / "TU" / "RINGS" / "raw", _random.integers(10, 60, 4_000)
    raw.mkdir(parents=True)
    starts = np.cumsum(sizes) - sizes + 1
    rings = [np.arange(size) + start for size, start in zip(sizes, starts, strict=True)]
    bonds = np.concatenate([np.stack([ring, np.roll(ring, 1)], 1) for ring in rings])
    tables = {
        "A": np.stack([bonds, bonds[:, ::-1]], 1).reshape(-1, 2),
        "graph_indicator": np.repeat(np.arange(len(sizes)) + 1, sizes),
        "graph_labels": _random.integers(2, size=len(sizes)),
        "node_labels": _random.integers(7, size=sizes.sum()),
    }
    for name, table in tables.items():
        np.savetxt(raw / f"RINGS_{name}.txt", table, "%d", ",")


def mixtures(folder: Path) -> None:
    clips = []
    for seconds in (4, 5, 6, 7):
        with wave.open(str(path := folder / f"{seconds}.wav"), "wb") as file:
            file.setparams((1, 2, 8_000, 0, "NONE", ""))
            file.writeframes(_random.integers(-9_000, 9_000, seconds * 8_000, np.int16).tobytes())
        clips.append((str(path), seconds * 8_000))
    for split, repeats in (("train", 500), ("valid", 50)):
        (folder / split).mkdir()
        for name in ("mix", "s1", "s2"):
            (folder / split / f"{name}.json").write_text(json.dumps(clips * repeats))


def readings(folder: Path) -> None:
    hours = np.datetime64("2016-07-01T00:00:00") + np.arange(17_420) * np.timedelta64(1, "h")
    rows = (",".join([str(hour), *map(str, _random.normal(size=7).round(3))]) for hour in hours)
    (folder / "ETTh1.csv").write_text("\n".join(["date,a,b,c,d,e,f,OT", *rows]))


def _zero_weights(build, folder: Path, name: str, dtype: str = "F32") -> None:
    """A checkpoint of the real size, as a sparse file that takes no room on the disk."""
    import torch

    with torch.device("meta"):
        model = build()
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for key, weight in model.state_dict().items():
        start, end = end, end + weight.numel() * (4 if dtype == "F32" else 2)
        header[key] = {"dtype": dtype, "shape": list(weight.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    (model.save_config if hasattr(model, "save_config") else model.config.save_pretrained)(folder)
    with (folder / name).open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(8 + len(text) + end)


def stable_diffusion(folder: Path) -> None:
    """The sizes of Stable Diffusion 1.5."""
    import diffusers
    import transformers

    blocks = {"block_out_channels": (128, 256, 512, 512), "layers_per_block": 2}
    blocks |= {"down_block_types": ["DownEncoderBlock2D"] * 4}
    blocks |= {"up_block_types": ["UpDecoderBlock2D"] * 4}
    text = transformers.CLIPTextConfig(
        hidden_size=768, intermediate_size=3072, num_attention_heads=12
    )
    name = "diffusion_pytorch_model.safetensors"
    unet = diffusers.UNet2DConditionModel
    _zero_weights(lambda: unet(sample_size=64, cross_attention_dim=768), folder / "unet", name)
    _zero_weights(lambda: diffusers.AutoencoderKL(sample_size=512, **blocks), folder / "vae", name)
    encoder = folder / "text_encoder"
    _zero_weights(lambda: transformers.CLIPTextModel(text), encoder, "model.safetensors")
    scheduler = diffusers.PNDMScheduler(skip_prk_steps=True, steps_offset=1)
    scheduler.save_pretrained(folder / "scheduler")
    letters = [*"w0123456789"]
    pieces = ["<|startoftext|>", "<|endoftext|>", *letters, *(f"{each}</w>" for each in letters)]
    vocabulary = {piece: n for n, piece in enumerate(pieces)}
    tokenizer = transformers.CLIPTokenizer(vocabulary, [], model_max_length=77)
    tokenizer.save_pretrained(folder / "tokenizer")
    parts = {
        "_class_name": "StableDiffusionPipeline",
        "unet": ["diffusers", "UNet2DConditionModel"],
        "vae": ["diffusers", "AutoencoderKL"],
        "scheduler": ["diffusers", "PNDMScheduler"],
        "text_encoder": ["transformers", "CLIPTextModel"],
        "tokenizer": ["transformers", "CLIPTokenizer"],
        "safety_checker": [None, None],
        "feature_extractor": [None, None],
        "requires_safety_checker": False,
    }
    (folder / "model_index.json").write_text(json.dumps(parts))


def language_model(folder: Path) -> None:
    """The sizes of Qwen2 0.5B, which TRL's own example trains."""
    import tokenizers
    import transformers

    config = transformers.Qwen2Config(
        hidden_size=896,
        intermediate_size=4864,
        num_hidden_layers=24,
        num_attention_heads=14,
        num_key_value_heads=2,
        architectures=["Qwen2ForCausalLM"],
        dtype="bfloat16",
    )
    build = transformers.Qwen2ForCausalLM
    _zero_weights(lambda: build(config), folder, "model.safetensors", "BF16")
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {piece: n for n, piece in enumerate(["<|endoftext|>", *alphabet])}
    transformers.Qwen2Tokenizer(vocabulary, []).save_pretrained(folder)
