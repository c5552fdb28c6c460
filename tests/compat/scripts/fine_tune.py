"""A small Llama under Trainer or TRL, with one of today's switches on."""

import argparse
import tempfile

import peft
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaForCausalLM, Trainer

parser = argparse.ArgumentParser()
parser.add_argument("--quantize", choices=["nf4", "int8"])
parser.add_argument("--attention", default="sdpa")
parser.add_argument("--optim", default="adamw_torch")
parser.add_argument("--liger", action="store_true")
parser.add_argument("--compile", action="store_true")
parser.add_argument("--trl", choices=["sft", "dpo", "grpo"])
options = parser.parse_args()

folder = tempfile.mkdtemp()
transformers.LlamaConfig(
    architectures=["LlamaForCausalLM"],
    vocab_size=16384,
    hidden_size=512,
    intermediate_size=2048,
    num_hidden_layers=2,
    num_attention_heads=8,
    num_key_value_heads=2,
).save_pretrained(folder)
quantisation = options.quantize and transformers.BitsAndBytesConfig(
    load_in_4bit=options.quantize == "nf4",
    load_in_8bit=options.quantize == "int8",
    bnb_4bit_quant_type="nf4",
    bnb_4bit_use_double_quant=True,
    bnb_4bit_compute_dtype=torch.bfloat16,
)
model = LlamaForCausalLM.from_pretrained(
    folder,
    dtype=torch.bfloat16,
    device_map="auto",
    attn_implementation=options.attention,
    quantization_config=quantisation,
)
if options.quantize:
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear"))
settings = {"output_dir": folder, "max_steps": 3, "save_strategy": "no", "report_to": "none"}


def with_trl():
    import trl
    from datasets import Dataset

    words = ["<pad>", "<s>", "</s>", *(f"w{i}" for i in range(16381))]
    splitter = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<pad>"))
    splitter.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=splitter, pad_token="<pad>", eos_token="</s>"
    )
    text = " ".join(words[3:35]) + " "
    row, more = {
        "sft": ({"text": text}, {}),
        "dpo": ({"prompt": text, "chosen": text, "rejected": text * 2}, {}),
        "grpo": ({"prompt": text}, {"reward_funcs": reward}),
    }[options.trl]
    name = options.trl.upper()
    return getattr(trl, f"{name}Trainer")(
        model,
        args=getattr(trl, f"{name}Config")(**settings),
        train_dataset=Dataset.from_list([row] * 32),
        processing_class=tokenizer,
        **more,
    )


def reward(completions, **_):
    return [float(len(text)) for text in completions]


def with_trainer():
    arguments = transformers.TrainingArguments(
        **settings,
        optim=options.optim,
        use_liger_kernel=options.liger,
        torch_compile=options.compile,
    )
    mask = torch.arange(256) < torch.randint(128, 256, (24, 1))
    tokens = torch.randint(3, 16384, mask.shape)
    rows = [
        {"input_ids": t, "labels": t, "attention_mask": m}
        for t, m in zip(tokens, mask.long(), strict=True)
    ]
    return Trainer(model, arguments, train_dataset=rows)


(with_trl if options.trl else with_trainer)().train()
