import torch
from accelerate import Accelerator
from data import Images, small_cnn
from torch.utils.data import DataLoader

accelerator = Accelerator(mixed_precision="fp16", gradient_accumulation_steps=4)
model = small_cnn()
optimizer = torch.optim.AdamW(model.parameters())
train = DataLoader(Images(50_000), batch_size=32, shuffle=True)
valid = DataLoader(Images(10_000), batch_size=64)
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, total_steps=90 * len(train))
model, optimizer, train, valid, schedule = accelerator.prepare(
    model, optimizer, train, valid, schedule
)

for epoch in range(90):
    model.train()
    for images, labels in train:
        with accelerator.accumulate(model):
            accelerator.backward(torch.nn.functional.cross_entropy(model(images), labels))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
    model.eval()
    correct = 0
    for images, labels in valid:
        with torch.no_grad():
            guesses, labels = accelerator.gather_for_metrics((model(images).argmax(-1), labels))
        correct += (guesses == labels).sum().item()
    accelerator.print(epoch, correct)
    accelerator.save_state(f"checkpoints/{epoch}")
