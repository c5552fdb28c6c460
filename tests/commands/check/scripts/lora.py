"""LoRA on a frozen decoder, with checkpointing and a warm-up from 0."""

import argparse

import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM

parser = argparse.ArgumentParser()
parser.add_argument("--seed", type=int, default=0)
torch.manual_seed(parser.parse_args().seed)

sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
config = LlamaConfig(vocab_size=64, num_hidden_layers=1, max_position_embeddings=64, **sizes)
base = LlamaForCausalLM(config)
base.gradient_checkpointing_enable({"use_reentrant": False})
model = get_peft_model(base, LoraConfig(r=2, task_type="CAUSAL_LM")).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 100, 1))
for _ in range(6):
    ids = torch.randint(3, 64, (4, 12))
    optimizer.zero_grad()
    model(input_ids=ids, attention_mask=torch.ones_like(ids), labels=ids).loss.backward()
    optimizer.step()
    scheduler.step()
