"""The data of a project that is written in classes: sensor windows in NumPy, as dictionaries."""

import numpy as np
from torch.utils.data import DataLoader, Dataset, random_split

KINDS = ["idle", "walk", "run", "fall"]


class Windows(Dataset):
    def __init__(self, settings):
        dice = np.random.default_rng(settings.seed)
        self.kinds = dice.integers(len(KINDS), size=settings.windows)
        self.signals = dice.normal(size=(settings.windows, 4, 6)).astype("float32")
        self.signals[np.arange(settings.windows), self.kinds] += 2

    def __len__(self):
        return len(self.kinds)

    def __getitem__(self, at):
        return {"signal": self.signals[at], "kind": self.kinds[at], "name": f"window {at}"}


def make_loaders(settings):
    parts = random_split(Windows(settings), [settings.windows - 200, 200])
    return {
        "fit": DataLoader(parts[0], settings.batch, shuffle=True),
        "score": DataLoader(parts[1], 50),
    }
