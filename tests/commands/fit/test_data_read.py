"""How much of a loader is read, and that what is left out hides nothing."""

import pytest

from trainprobe.commands.options.setup import Where, make_target
from trainprobe.commands.speed.timed import assess_timed

MIB = 1 << 20


@pytest.mark.parametrize("usual", ["10", "10 + index % 7"])
def test_one_rare_long_batch_is_found_and_run(program, usual):
    fit = program(
        f"""
        data = Samples(500, rows=lambda index: 1 << 20 if index == 400 else {usual})
        for x in DataLoader(data, 1, collate_fn=lambda samples: samples[0]):
            step(x.cuda())
    """,
        thorough=True,
    )
    assert fit.verdict == "oom"


def test_varying_batches_are_not_mistaken_for_growth(program):
    fit = program("""
        data = Samples(3000, rows=lambda index: 1000 + index)
        for x in DataLoader(data, 1, collate_fn=lambda samples: samples[0]):
            x = x.cuda()
            step(x)
    """)
    assert (fit.verdict, fit.growth) == ("fits", [])


@pytest.mark.parametrize(
    "training",
    ["for x in loader: step(x.cuda())", "for _ in range(2000): step(next(batches).cuda())"],
)
def test_a_loader_that_was_evaluated_first_still_trains_on_its_largest_batch(program, training):
    fit = program(f"""
        loader = DataLoader(Samples(2000, lambda index: 20_000 if index == 900 else 8))
        with torch.no_grad():
            for x in loader:
                model[0](x[:, :8].cuda())
        batches = iter(loader) if {"next" in training} else None
        {training}
    """)
    assert fit.peak_allocated_bytes > 400 * MIB


DATA = """
    class Rows(Dataset):
        size = 8
        def __len__(self):
            return 20 * 8
        def __getitem__(self, index):
            import time; began = time.process_time()
            while time.process_time() < began + {seconds}: pass
            return torch.zeros(1, 1).expand({rows}, 1), {length}
    data = Rows()
    loader = DataLoader(data, 8)
    for epoch in range(6):
        {each_epoch}
        for x, length in loader:
            step(batch({batch}))
"""


def data(rows="8", length="8", batch="x.size(1)", each_epoch="pass", seconds=0.001):
    return DATA.format(**locals())


@pytest.mark.parametrize(
    "body",
    [
        data(rows="self.size", each_epoch="data.size = 8 << 17 * (epoch == 4)"),
        data(rows="self.size", each_epoch="Rows.size = 8 << 17 * (epoch == 4)"),
        data(rows="SIZE", each_epoch="SIZE = 8 << 17 * (epoch == 4)"),
        data(rows="8 << 17 * (index >= 120)"),
        data(length="8 << 17 * (index == 130)", batch="int(length.max())"),
        data(length="8 << 17 * (index == 128)", batch="length[0]"),
        data(
            length="8 << 17 * (index == 130)",
            batch="len(length.cuda().repeat_interleave(length.cuda()))",
        ),
    ],
    ids=["attribute", "class", "global", "sorted", "values", "a size", "counts"],
)
def test_data_that_is_not_read_again_hides_nothing(program, body):
    assert program(body).verdict == "oom"


def test_slow_data_of_one_shape_is_not_all_read(program):
    fit = program(data(seconds=0.003))
    assert (fit.verdict, fit.complete, fit.updates) == ("fits", True, 120)
    assert any(" 20 batches" in text for text in fit.assumptions)


def test_slow_data_that_could_hide_more_leaves_the_answer_incomplete(program):
    fit = program(data(seconds=0.02, batch="length.max()"))
    assert (fit.verdict, fit.complete) == ("fits", False)
    assert any(" 20 batches" in text for text in fit.incomplete_reasons)


def test_a_stream_runs_to_its_end(program):
    fit = program("""
        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self):
                return (torch.zeros(1024) for _ in range(400))
        for n, x in enumerate(DataLoader(Stream(), 4)):
            step(x.cuda())
    """)
    assert (fit.verdict, fit.complete, fit.updates) == ("fits", True, 100)


@pytest.mark.parametrize(("samples", "wanted"), [(400_001, "unknown"), (400_002, "fits")])
def test_a_thinned_loader_still_gives_its_short_last_batch(program, samples, wanted):
    fit = program(f"""
        model.append(nn.Flatten()).append(nn.BatchNorm1d(1024).cuda())
        for x in DataLoader(Samples({samples}), 4):
            step(x.cuda())
    """)
    assert fit.verdict == wanted
    assert ("more than 1 value per channel" in fit.reason) == (wanted == "unknown")


def test_a_model_that_counts_its_graphs_is_given_the_short_batch_in_full(script, runner):
    name = script("""
        import torch
        class Pool(torch.nn.Linear):
            def forward(self, x, graph):
                total = x.new_zeros(int(graph.max()) + 1, 8)
                return super().forward(total.index_add(0, graph, x)).relu()
        model = Pool(8, 2).cuda()
        for step in range(40):
            graphs, nodes = (3, 50) if step == 39 else (10, 200 - step)
            graph = (torch.arange(nodes) % graphs).cuda()
            output = model(torch.zeros(nodes, 8).cuda(), graph)
            assert len(output) == graphs
            output.sum().backward()
    """)
    (trial,) = Where("t4").trials(make_target(name))
    assert runner.run(trial).ending == "finished"


@pytest.mark.parametrize("workers", [0, 2])
def test_a_large_slow_batch_is_widened_from_its_first_samples(program, workers):
    fit = program(
        f"""
        class Photos(Dataset):
            def __len__(self):
                return 10_100
            def __getitem__(self, index):
                import time; began = time.process_time()
                while time.process_time() < began + 0.01: pass
                return {{"x": torch.ones(1024), "label": index % 3, "name": f"{{index:05}}"}}
        def start(number):
            assert isinstance(torch.utils.data.get_worker_info().dataset, Photos)
        sizes = []
        for rows in DataLoader(Photos(), 2000, num_workers={workers}, worker_init_fn=start):
            assert len(rows["name"]) == len(rows["label"]) == rows["x"][:, 0].sum().item()
            sizes.append(len(rows["x"]))
            step(rows["x"].cuda())
        assert sizes == [2000] * 5 + [100]
    """,
        timeout=40,
    )  # decoding it all would take 100 s
    assert (fit.verdict, fit.incomplete_reasons, fit.batch_size) == ("fits", [], 2000)


@pytest.mark.parametrize(("ending", "warns"), [("", False), (".item()", True)])
def test_loading_slows_training_only_if_the_program_waits_for_the_device(
    script, runner, ending, warns
):
    name = script(f"""
        import time, torch
        class Slow(list):
            def __getitem__(self, index):
                return time.sleep(0.1) or 0
        model = torch.nn.Linear(8192, 8192).cuda()
        optimizer = torch.optim.SGD(model.parameters())
        for _ in torch.utils.data.DataLoader(Slow([0] * 30)):
            loss = model(torch.empty(4096, 8192, device="cuda")).sum()
            loss.backward()
            optimizer.step()
            loss{ending}
    """)
    (trial,) = Where("t4").trials(make_target(name))
    fit = assess_timed(runner, trial).fit
    assert any("slows training" in text for text in fit.warnings) == warns


def test_hurried_batches_are_not_read_again_in_each_epoch(program):
    fit = program("""
        import time
        reads = iter(range(10**9))
        class Photos(Dataset):
            def __len__(self):
                return 2 * 5000
            def __getitem__(self, index):
                began, _ = time.process_time(), next(reads)
                while time.process_time() < began + 0.0001: pass
                return torch.ones(8)
        loader = DataLoader(Photos(), 5000)
        for epoch in range(12):
            for x in loader:
                step(batch(8))
        print(next(reads))
    """)
    assert (fit.verdict, fit.updates) == ("fits", 24) and int(fit.output) < 2500
