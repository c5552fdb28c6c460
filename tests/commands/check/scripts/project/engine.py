"""The training loop of that project, with its scores worked out in NumPy."""

import json
import math
from pathlib import Path

import numpy as np
import torch


class Engine:
    def __init__(self, net, loaders, settings):
        self.net, self.loaders, self.settings = net.to(settings.device), loaders, settings
        self.optimizer = torch.optim.AdamW(net.parameters(), settings.rate)
        self.criterion = torch.nn.CrossEntropyLoss()
        self.total = settings.rounds * len(loaders["fit"])
        self.state = {"seen": 0, "best": -1.0}
        self.log = []

    def rate(self):
        done, warm = self.state["seen"], self.total // 20
        if done < warm:
            return self.settings.rate * (done + 1) / warm
        return self.settings.rate * (1 + math.cos(math.pi * (done - warm) / self.total)) / 2

    def run_batch(self, batch):
        scores = self.net(batch["signal"].to(self.settings.device))
        return scores, self.criterion(scores, batch["kind"].to(self.settings.device))

    def fit(self):
        for _ in range(self.settings.rounds):
            self.net.train()
            for batch in self.loaders["fit"]:
                self.optimizer.param_groups[0]["lr"] = self.rate()
                self.run_batch(batch)[1].backward()
                self.optimizer.step()
                self.optimizer.zero_grad()
                self.state["seen"] += 1
            self.validate()

    @torch.inference_mode()
    def predict(self):
        self.net.eval()
        pairs = [(self.run_batch(b)[0].cpu().numpy(), b["kind"]) for b in self.loaders["score"]]
        scores, kinds = map(np.concatenate, zip(*pairs, strict=True))
        return scores, kinds

    def validate(self):
        scores, kinds = self.predict()
        self.log.append({"accuracy": float((scores.argmax(1) == kinds).mean())})
        if self.log[-1]["accuracy"] > self.state["best"]:
            self.state["best"] = self.log[-1]["accuracy"]
            torch.save({"weights": self.net.state_dict()}, "best.pt")

    def report(self):
        self.net.load_state_dict(torch.load("best.pt")["weights"])
        scores, kinds = self.predict()
        summary = {"best": self.state["best"], "windows": len(scores), "kinds": len(set(kinds))}
        Path("report.json").write_text(json.dumps(summary))
