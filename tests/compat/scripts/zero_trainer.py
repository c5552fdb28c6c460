"""Trainer with ZeRO stage 3, the optimizer and the weights offloaded, on a wide Llama."""

import resource
import tempfile

import torch
import transformers

folder, host = tempfile.mkdtemp(), {"device": "cpu", "pin_memory": True}
zero = {"stage": 3, "offload_optimizer": host, "offload_param": host, "reduce_bucket_size": 1e7}
config = {
    "bf16": {"enabled": True},
    "optimizer": {"type": "AdamW", "params": {"lr": "auto"}},
    "train_micro_batch_size_per_gpu": "auto",
    "zero_optimization": zero,
}
arguments = transformers.TrainingArguments(
    folder, bf16=True, deepspeed=config, max_steps=2, save_strategy="no", report_to="none"
)
sizes = {"hidden_size": 8192, "intermediate_size": 32768, "num_hidden_layers": 2}
transformers.LlamaConfig(**sizes).save_pretrained(folder)
model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
rows = [{"input_ids": row, "labels": row} for row in torch.randint(32000, (64, 16))]
transformers.Trainer(model, arguments, train_dataset=rows).train()
assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 2 << 20, "KiB of real memory"
