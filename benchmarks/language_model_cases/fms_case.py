"""Trainer on packed sequences with FlashAttention and checkpointing, as fms-acceleration ran it."""

import json
import sys
import tempfile

import peft
import torch
from checkpoint import saved
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, Trainer, TrainingArguments

row = json.loads(sys.argv[1])
settings, batch, bf16 = row["settings"], int(row["batch"]), torch.bfloat16
is_sharded, is_quantised = "FSDP1" in settings, "nf4" in row["precision"]
more = {"fsdp": "full_shard auto_wrap"} if is_sharded else {}
if "Liger-derived" in settings:
    more |= {"use_liger_kernel": True, "liger_kernel_config": {"swiglu": False}}
arguments = TrainingArguments(
    tempfile.mkdtemp(),
    per_device_train_batch_size=batch,
    bf16="mixed" in row["precision"],
    gradient_checkpointing=True,
    max_steps=3,
    save_strategy="no",
    report_to="none",
    **more,
)
quantisation = BitsAndBytesConfig(
    load_in_4bit=True,
    bnb_4bit_quant_type="nf4",
    bnb_4bit_use_double_quant=True,
    bnb_4bit_compute_dtype=bf16,
    bnb_4bit_quant_storage=bf16,
)
model = AutoModelForCausalLM.from_pretrained(
    saved(row["model"], bf16),
    torch_dtype=bf16,
    attn_implementation="flash_attention_2",
    use_cache=False,
    **({"quantization_config": quantisation} if is_quantised else {}),
)
upcasts = "upcasts on one GPU" in settings and not is_sharded
if upcasts:
    model = peft.prepare_model_for_kbit_training(model)
if "LoRA" in settings:
    model.enable_input_require_grads()
    targets = ["q_proj", "k_proj", "v_proj", "o_proj"]
    adapters = peft.LoraConfig(r=16, lora_alpha=16, lora_dropout=0.1, target_modules=targets)
    in_fp32 = not (is_sharded and is_quantised)  # as SFTTrainer chooses
    model = peft.get_peft_model(model, adapters, autocast_adapter_dtype=in_fp32)
for name, module in model.named_modules() if upcasts else ():  # as SFTTrainer then does
    if name.endswith(("lm_head", "embed_tokens")) or hasattr(module, "lora_A"):
        module.to(bf16)
tokens = torch.randint(3, 32000, (6 * batch, int(row["seq_or_size"])))
arguments.remove_unused_columns = False
Trainer(model, arguments, train_dataset=[{"input_ids": t, "labels": t} for t in tokens]).train()
