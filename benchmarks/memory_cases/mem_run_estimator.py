"""Five Adam steps of a large model, as sanketpurandare/mem-run-estimator measured them."""

import timm
import timm.optim
import torch
from architectures import build
from case import read
from torch.distributed._composable import checkpoint
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, CLIPModel

FUSED = [SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
MAKERS = {
    "AutoModelForCausalLM": AutoModelForCausalLM.from_config,
    "AutoModelForSeq2SeqLM": AutoModelForSeq2SeqLM.from_config,
    "CLIPModel": CLIPModel._from_config,
}

case = read()
kind = case.model_args.get("class")
dtype = torch.float16 if case.precision == "fp16" else torch.float32
torch.set_default_dtype(dtype)
with torch.device("cuda"):
    model = (build(case.model, MAKERS[kind]) if kind else timm.create_model(case.model)).to(dtype)
model.train()
if kind:
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4, weight_decay=1e-4)
else:
    optimizer = timm.optim.create_optimizer_v2(model, opt="adam")
for module in model.modules():
    if type(module).__name__ in case.checkpointing.partition(":")[2].split(";"):
        checkpoint(module, preserve_rng_state=False)


def integers(limit, *shape):
    return torch.randint(limit, (case.batch, *shape), device="cuda")


def images():
    return torch.randn(case.batch, *case.image, device="cuda")


def classification():
    x, labels = images(), integers(model.num_classes)
    return lambda: cross_entropy(model(x), labels)


def language():
    tokens, labels = (integers(model.config.vocab_size, case.length) for _ in range(2))
    return lambda: model(input_ids=tokens, labels=labels).loss


def contrast():
    x, tokens = images(), integers(model.config.text_config.vocab_size, case.length)
    mask = torch.ones_like(tokens)
    return lambda: model(tokens, x, attention_mask=mask, return_loss=True).loss


def step():
    forward = {None: classification, "CLIPModel": contrast}.get(kind, language)()
    with sdpa_kernel(FUSED):
        with torch.autocast("cuda", enabled=case.precision.startswith("amp")):
            loss = forward()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


for _ in range(5):
    step()
