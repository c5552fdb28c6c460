"""Two LoRA steps on an fp16 language model, as Anassbzdd/fitcheck measured them."""

import torch
from architectures import build
from case import read
from peft import LoraConfig, get_peft_model
from torch.nn import functional
from transformers import AutoModelForCausalLM

case = read()
fused_attention = functional.scaled_dot_product_attention


def ungrouped_attention(query, key, value, *args, enable_gqa=False, **kwargs):
    """The source repeats shared key and value heads itself."""
    if (repeats := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
    return fused_attention(query, key, value, *args, **kwargs)


def load(config):
    """Stands in for from_pretrained: weights on the CPU, which are never read."""
    config.use_cache = False
    attention = "eager" if case.attention == "eager" else "sdpa"
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(
            config, dtype=torch.float16, attn_implementation=attention
        )
    model.to_empty(device="cpu").tie_weights()
    return model


functional.scaled_dot_product_attention = ungrouped_attention
options = case.model_args
adapters = LoraConfig(
    task_type="CAUSAL_LM",
    r=options["lora_r"],
    lora_alpha=options["lora_alpha"],
    target_modules=options["lora_targets"],
)
model = get_peft_model(build(case.model, load).cuda(), adapters)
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
