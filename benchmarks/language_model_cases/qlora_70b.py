"""QLoRA of a 70B Llama under Trainer, for three epochs. It needs --no-weights."""

import tempfile

import peft
import torch
import transformers as hf

folder = tempfile.mkdtemp()
hf.LlamaConfig(
    hidden_size=8192,
    intermediate_size=28672,
    num_hidden_layers=80,
    num_attention_heads=64,
    num_key_value_heads=8,
).save_pretrained(folder)
nf4 = hf.BitsAndBytesConfig(
    load_in_4bit=True,
    bnb_4bit_quant_type="nf4",
    bnb_4bit_use_double_quant=True,
    bnb_4bit_compute_dtype=torch.float16,
)
model = hf.AutoModelForCausalLM.from_pretrained(
    folder, quantization_config=nf4, device_map="auto", dtype=torch.float16
)
adapters = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
model = peft.get_peft_model(peft.prepare_model_for_kbit_training(model), adapters)
arguments = hf.TrainingArguments(
    folder, per_device_train_batch_size=2, fp16=True, optim="paged_adamw_8bit", save_strategy="no"
)
texts = [{"input_ids": text, "labels": text} for text in torch.randint(3, 32000, (500, 512))]
hf.Trainer(model, arguments, train_dataset=texts).train()
