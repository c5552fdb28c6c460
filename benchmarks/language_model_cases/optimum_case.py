"""Llama 2 in fp16, as optimum-benchmark generated with it, ran its prefill and trained it."""

import json
import sys

import torch
from checkpoint import saved
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, __version__

row = json.loads(sys.argv[1])
settings, options = row["settings"], {"torch_dtype": torch.float16, "device_map": {"": 0}}
is_flash = "flash-attention" in settings
if __version__.startswith("4.35"):
    options["use_flash_attention_2"] = is_flash
else:
    options["attn_implementation"] = "flash_attention_2" if is_flash else "eager"
if "4-bit" in row["precision"]:
    options["quantization_config"] = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_compute_dtype=torch.float16
    )
model = AutoModelForCausalLM.from_pretrained(saved("Llama-2-7b", torch.float16), **options)
tokens = torch.randint(3, 32000, (int(row["batch"]), 256), device="cuda")
inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
torch.cuda.empty_cache()
if "generate()" in settings:
    model.generate(**inputs, min_new_tokens=512, max_new_tokens=512, pad_token_id=0)
elif "prefill" in settings:
    with torch.no_grad():
        for _ in range(2):
            model(**inputs)
else:
    if "LoRA" in settings:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=8, task_type="CAUSAL_LM"))
    weights = [weight for weight in model.train().parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights)
    for _ in range(3):  # Trainer's step. The Trainer of that time does not run on today's torch.
        model(**inputs, labels=tokens).loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
