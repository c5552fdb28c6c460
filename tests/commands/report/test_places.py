"""Snapshots and project defaults, through the real command."""

import pickle

import pytest
from command import TRAIN, trainprobe


@pytest.fixture(scope="module")
def with_defaults(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    (folder / "src").mkdir()
    (folder / "src" / "train.py").write_text(TRAIN)
    settings = """
        [tool.trainprobe]
        GPU = ["T4", "h100"]
        memory = "2 gib"
        set = ["BATCH=8192"]
        [tool.trainprobe.fit]
        gpu = "L4"
        no_advice = true
    """
    (folder / "pyproject.toml").write_bytes(settings.replace("\n", "\r\n").encode("utf-8-sig"))
    run = trainprobe(
        "fit", "--memory", "3GiB", "--snapshot", "run.pickle", "train.py", cwd=folder / "src"
    )
    return run.json["results"], pickle.loads((folder / "src" / "run.pickle").read_bytes())


def test_typed_options_beat_the_commands_table_which_beats_the_shared_one(with_defaults):
    (fit,), _ = with_defaults
    assert (fit["gpu"], fit["capacity_bytes"], fit["batch_size"]) == ("l4", 3 << 30, 8192)


def test_the_timeline_reaches_the_peak(with_defaults):
    (fit,), _ = with_defaults
    totals = map(sum, zip(*fit["timeline"]["categories_bytes"].values(), strict=True))
    assert max(totals) == fit["peak_allocated_bytes"]
    assert max(fit["timeline"]["device_bytes"]) == fit["peak_device_bytes"]


def test_pytorchs_visualiser_reads_the_snapshot(with_defaults):
    from torch.cuda import _memory_viz

    (fit,), snapshot = with_defaults
    assert "total_reserved" in _memory_viz.segsum(snapshot)
    assert "del " in _memory_viz.trace(snapshot)
    assert "MemoryViz" in _memory_viz.trace_plot(snapshot)
    assert sum(s["total_size"] for s in snapshot["segments"]) == fit["peak_reserved_bytes"]
    live, peak = {}, 0
    for event in snapshot["device_traces"][0]:
        if event["action"] == "alloc":
            live[event["addr"]] = event
            peak = max(peak, sum(each["size"] for each in live.values()))
        elif event["action"] == "free_completed":
            del live[event["addr"]]
    assert peak == pytest.approx(fit["peak_allocated_bytes"], rel=0.02)
    stacks = [[frame["name"] for frame in event["frames"]] for event in live.values()]
    assert any("_init_group" in stack and stack[-1] == "<module>" for stack in stacks)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ('gpus = "t4"', "no key 'gpus'. Did you mean gpu"),
        ('gpu = "t44"', "gpu is set in"),
        ('memory = "lots"', "memory is set in"),
        ('no-advice = "yes"', "no-advice must be true or false"),
        ('epochs = "many"', "pyproject.toml: Invalid value for '--epochs'"),
        ('[tool.trainprobe.plan]\nbudgte = "1h"', "[tool.trainprobe.plan] has no key 'budgte'"),
        ("gpu = t4", "needs straight quotes"),
    ],
)
def test_a_mistake_in_the_defaults_names_its_key(script, tmp_path, table, message):
    (tmp_path / "pyproject.toml").write_text(f"[tool.trainprobe]\n{table}\n")
    run = trainprobe("fit", script(TRAIN), cwd=tmp_path)
    assert run.status == 2 and message in run.text


def test_a_typed_device_overrides_a_default_gpu(script, tmp_path):
    (tmp_path / "pyproject.toml").write_text('[tool.trainprobe]\ngpu = "t4"\n')
    assert (
        "--device is cuda" in trainprobe("fit", "--device", "tpu", script(TRAIN), cwd=tmp_path).text
    )
