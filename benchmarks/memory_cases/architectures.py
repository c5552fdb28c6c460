"""The hub models of the measured cases, from their published figures, so that nothing downloads."""

import transformers
from transformers import CLIPConfig, GPT2Config, LlamaConfig, T5Config


def _decoder(kind, vocabulary, width, inner, layers, heads, shared_heads, tied=True, **rest):
    return kind(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=shared_heads,
        tie_word_embeddings=tied,
        max_position_embeddings=rest.pop("positions", 32768),
        **rest,
    )


def _tower(width, layers, heads, **rest):
    sizes = {"hidden_size": width, "intermediate_size": 4 * width}
    return {**sizes, "num_hidden_layers": layers, "num_attention_heads": heads, **rest}


# Each with its parameter count in millions, as a check on the figures.
_MODELS = {
    "google/gemma-2b": (
        2506,
        lambda: _decoder(transformers.GemmaConfig, 256000, 2048, 16384, 18, 8, 1, head_dim=256),
    ),
    "meta-llama/Llama-3.2-1B-Instruct": (
        1236,
        lambda: _decoder(LlamaConfig, 128256, 2048, 8192, 16, 32, 8),
    ),
    "Qwen/Qwen2.5-1.5B-Instruct": (
        1544,
        lambda: _decoder(transformers.Qwen2Config, 151936, 1536, 8960, 28, 12, 2),
    ),
    "HuggingFaceTB/SmolLM2-135M": (135, lambda: _decoder(LlamaConfig, 49152, 576, 1536, 30, 9, 3)),
    "HuggingFaceTB/SmolLM2-360M": (362, lambda: _decoder(LlamaConfig, 49152, 960, 2560, 32, 15, 5)),
    "HuggingFaceTB/SmolLM2-1.7B": (
        1711,
        lambda: _decoder(LlamaConfig, 49152, 2048, 8192, 24, 32, 32),
    ),
    "TinyLlama/TinyLlama-1.1B-Chat-v1.0": (
        1100,
        lambda: _decoder(LlamaConfig, 32000, 2048, 5632, 22, 32, 4, tied=False),
    ),
    "Llama-2-7b": (
        6738,
        lambda: _decoder(LlamaConfig, 32000, 4096, 11008, 32, 32, 32, False, positions=4096),
    ),
    "NousResearch/Llama-2-70b-hf": (
        68977,
        lambda: _decoder(LlamaConfig, 32000, 8192, 28672, 80, 64, 8, False, positions=4096),
    ),
    "meta-llama/Meta-Llama-3-8B": (
        8030,
        lambda: _decoder(LlamaConfig, 128256, 4096, 14336, 32, 32, 8, False),
    ),
    "mistralai/Mistral-7B-v0.1": (7242, lambda: transformers.MistralConfig()),
    "mistralai/Mixtral-8x7B-Instruct-v0.1": (46703, lambda: transformers.MixtralConfig()),
    "bigcode/gpt_bigcode-santacoder": (
        1125,
        lambda: transformers.GPTBigCodeConfig(
            vocab_size=49280, n_positions=2048, n_embd=2048, n_layer=24, n_head=16
        ),
    ),
    "gpt2-large": (774, lambda: GPT2Config(n_embd=1280, n_layer=36, n_head=20)),
    "t5-large": (
        738,
        lambda: T5Config(
            d_model=1024, d_ff=4096, num_layers=24, num_heads=16, decoder_start_token_id=0
        ),
    ),
    "openai/clip-vit-large-patch14-336": (
        428,
        lambda: CLIPConfig(
            text_config=_tower(768, 12, 12),
            vision_config=_tower(1024, 24, 16, image_size=336, patch_size=14),
            projection_dim=768,
        ),
    ),
}


def build(name, make):
    """The model that `make` builds from the named configuration."""
    millions, configuration = _MODELS[name]
    model = make(configuration())
    found = round(sum(p.numel() for p in model.parameters()) / 1e6)
    if found != millions:
        raise SystemExit(f"{name} should have {millions}M parameters, not {found}M")
    return model
