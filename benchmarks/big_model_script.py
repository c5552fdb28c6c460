"""An 8-billion-parameter Llama, built on the CPU, moved to the GPU, trained and saved."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

config = LlamaConfig(
    vocab_size=128_256,
    hidden_size=4096,
    intermediate_size=14_336,
    num_hidden_layers=32,
    num_attention_heads=32,
    num_key_value_heads=8,
    use_cache=False,
)
model = LlamaForCausalLM(config).to(torch.bfloat16).to("cuda")
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
for _ in range(1000):
    tokens = torch.randint(config.vocab_size, (1, 2048)).to("cuda")
    model(input_ids=tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
model.save_pretrained("llama")
torch.save(optimizer.state_dict(), "optimizer.pt")
