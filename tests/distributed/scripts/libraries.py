"""A tiny language model under Accelerate, transformers' Trainer or Lightning."""

import sys

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

library, strategy = sys.argv[1:]
config = LlamaConfig(
    vocab_size=512,
    hidden_size=128,
    intermediate_size=256,
    num_hidden_layers=2,
    num_attention_heads=2,
    use_cache=False,
)
model = LlamaForCausalLM(config)
data = [{"input_ids": row, "labels": row} for row in torch.randint(512, (48, 16))]

if library == "accelerate":
    from accelerate import Accelerator

    accelerator = Accelerator(mixed_precision="fp16")
    optimizer = torch.optim.AdamW(model.parameters())
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(data, 4, True))
    for batch in loader:
        loss = model(**batch).loss
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        assert len(accelerator.gather(batch["labels"])) == 4 * dist.get_world_size()
    accelerator.save_state("state")
elif library == "trainer":
    from transformers import Trainer, TrainingArguments

    sharding = {"fsdp": "full_shard auto_wrap"} if strategy == "fsdp" else {}
    arguments = TrainingArguments(
        "out",
        per_device_train_batch_size=4,
        num_train_epochs=1,
        bf16=True,
        eval_strategy="epoch",
        **sharding,
    )
    Trainer(model, arguments, train_dataset=data, eval_dataset=data).train()
else:
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            loss = self.model(**batch).loss
            self.log("loss", loss, sync_dist=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    trainer = lightning.Trainer(max_epochs=1, strategy=strategy, enable_progress_bar=False)
    trainer.fit(Module(), DataLoader(data, 4))

print("world", dist.get_world_size(), dist.get_backend())
