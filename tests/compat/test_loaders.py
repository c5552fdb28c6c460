"""Subclasses of DataLoader are shortened by what they do, not by their names."""

import pytest

HEAD = """
    import itertools, queue, threading
    import torch
    from torch.utils.data import DataLoader
"""
LOADERS = {
    "one iterator for all epochs": """
        class Loader(DataLoader):
            def __init__(self, data):
                super().__init__(data, batch_sampler=itertools.repeat([0, 1, 2, 3]))
                self.iterator = super().__iter__()

            def __len__(self):
                return 25_000

            def __iter__(self):
                for _ in range(len(self)):
                    yield next(self.iterator)
    """,
    "a prefetching thread": """
        class Loader(DataLoader):
            def __init__(self, data):
                super().__init__(data, batch_size=4)

            def __iter__(self):
                ready, batches = queue.Queue(2), super().__iter__()
                fill = lambda: [ready.put(batch) for batch in itertools.chain(batches, [None])]
                threading.Thread(target=fill, daemon=True).start()
                while (batch := ready.get()) is not None:
                    yield batch
    """,
    "a subclass of a subclass": """
        class OnDevice(DataLoader):
            def __iter__(self):
                return (batch.cuda() for batch in super().__iter__())

        class Loader(OnDevice):
            def __init__(self, data):
                super().__init__(data, batch_size=4)
    """,
}
TAIL = """
    model = torch.nn.Linear(8, 8).cuda()
    optimizer = torch.optim.SGD(model.parameters())
    loader = Loader(torch.zeros(100_000, 8))
    for epoch in range(50):
        for batch in loader:
            model(batch.cuda()).sum().backward()
            optimizer.step()
    print("done")
"""


@pytest.mark.parametrize("kind", LOADERS)
def test_a_subclass_is_shortened(probe, script, kind):
    found = probe(script(HEAD, LOADERS[kind], TAIL))
    assert found.fit.verdict == "fits" and "done" in found.fit.output
    (loop,) = [loop for loop in found.record.findings.loops if loop.parent is not None]
    assert (loop.kind, loop.length, loop.cut) == ("loader", 25_000, True) and loop.passes >= 2
