"""Two LoRA steps on an fp16 or nf4 language model, as Anassbzdd/fitcheck measured them."""

import torch
from architectures import build
from case import read
from checkpoint import saved
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from torch.nn import functional
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

case = read()
attention = "eager" if case.attention == "eager" else "sdpa"
fused_attention = functional.scaled_dot_product_attention


def ungrouped_attention(query, key, value, *args, enable_gqa=False, **kwargs):
    """The source repeats shared key and value heads itself."""
    if (repeats := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
    return fused_attention(query, key, value, *args, **kwargs)


def load(config):
    """Stands in for from_pretrained: weights on the CPU, which are never read."""
    config.use_cache = False
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(
            config, dtype=torch.float16, attn_implementation=attention
        )
    model.to_empty(device="cpu").tie_weights()
    return model


def load_quantised():
    nf4 = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float16
    )
    model = AutoModelForCausalLM.from_pretrained(
        saved(case.model, torch.float16),
        quantization_config=nf4,
        device_map={"": 0},
        attn_implementation=attention,
        use_cache=False,
    )
    return prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)


functional.scaled_dot_product_attention = ungrouped_attention
options = case.model_args
adapters = LoraConfig(
    task_type="CAUSAL_LM",
    r=options["lora_r"],
    lora_alpha=options["lora_alpha"],
    target_modules=options["lora_targets"],
)
base = load_quantised() if "nf4" in case.precision else build(case.model, load).cuda()
model = get_peft_model(base, adapters)
model.gradient_checkpointing_enable({"use_reentrant": False})
model.enable_input_require_grads()
model.train()
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
tokens = torch.randint(model.config.vocab_size, (case.batch, case.length), device="cuda")


def step():
    optimizer.zero_grad()
    output = model(input_ids=tokens, labels=tokens)
    output.loss.backward()
    optimizer.step()


for _ in range(2):
    step()
