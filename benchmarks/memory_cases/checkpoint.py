"""A checkpoint of the right size for from_pretrained. On the virtual GPU, its file is holes."""

import tempfile

from architectures import build
from transformers import AutoModelForCausalLM


def saved(name, dtype):
    folder = tempfile.mkdtemp()
    model = build(name, lambda config: AutoModelForCausalLM.from_config(config, torch_dtype=dtype))
    model.save_pretrained(folder)
    return folder
