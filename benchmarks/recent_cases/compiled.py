"""Library models under torch.compile, as recent.csv describes them. The argument is JSON."""

import json
import sys
from types import SimpleNamespace

import torch

case = SimpleNamespace(**json.loads(sys.argv[1]))


def differentiate_llama():
    from transformers import LlamaConfig, LlamaModel

    torch._functorch.config.activation_memory_budget = case.budget
    sizes = {"hidden_size": 256, "intermediate_size": 688, "num_attention_heads": 8}
    model = torch.compile(LlamaModel(LlamaConfig(vocab_size=1000, use_cache=False, **sizes)))
    tokens = torch.randint(1000, (case.batch, case.length))
    return lambda: model(tokens).last_hidden_state.sum().backward()


def infer_timm():
    import timm

    model = torch.compile(timm.create_model(case.name).eval())
    images = torch.randn(case.batch, 3, case.length, case.length)
    return torch.no_grad()(torch.autocast("cuda")(lambda: model(images)))


torch.backends.cudnn.benchmark = case.kind == "timm"
with torch.device("cuda"):
    step = {"llama": differentiate_llama, "timm": infer_timm}[case.kind]()
for _ in range(4):
    step()
    torch.cuda.synchronize()
