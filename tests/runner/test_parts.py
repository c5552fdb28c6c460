"""The parts of the supervisor that need no process."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainprobe.errors import UsageError
from trainprobe.records.trial import Target
from trainprobe.runner import memory
from trainprobe.runner.connection import split_stream
from trainprobe.runner.environment import worker_environment
from trainprobe.worker.channel import MARK
from trainprobe.worker.preload import plan_imports


@settings(derandomize=True, deadline=None, database=None)
@given(st.text(), st.text(), st.integers(1, 20))
def test_notices_are_found_wherever_the_stream_is_cut(before, after, size):
    data = before.encode() + MARK + b"started 1\n" + after.encode() + MARK + b"ended 0 0\n"
    events = split_stream(data[at : at + size] for at in range(0, len(data), size))
    joined = "".join(event if isinstance(event, str) else f"<{event[0]}>" for event in events)
    assert joined == f"{before}<started>{after}<ended><gone>"


@pytest.mark.parametrize(
    ("device", "inherited", "variable", "expected"),
    [
        (None, {"CUDA_VISIBLE_DEVICES": "1"}, "CUDA_VISIBLE_DEVICES", ""),
        ("cpu", {"HIP_VISIBLE_DEVICES": "1"}, "HIP_VISIBLE_DEVICES", ""),
        ("cuda", {}, "CUDA_VISIBLE_DEVICES", "0"),
        ("cuda:1", {}, "CUDA_VISIBLE_DEVICES", "1"),
        ("cuda:1", {"CUDA_VISIBLE_DEVICES": "3, GPU-ab"}, "CUDA_VISIBLE_DEVICES", "GPU-ab"),
        ("cuda:1", {"HIP_VISIBLE_DEVICES": "4,5"}, "HIP_VISIBLE_DEVICES", "5"),
        ("xpu:1", {}, "ZE_AFFINITY_MASK", "1"),
    ],
)
def test_other_devices_are_hidden(device, inherited, variable, expected):
    assert worker_environment(device, inherited)[variable] == expected


def test_a_device_that_the_user_hid_stays_hidden():
    with pytest.raises(UsageError, match="no cuda:1"):
        worker_environment("cuda:1", {"CUDA_VISIBLE_DEVICES": "3"})


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import os, wandb, numpy as np\nx = os.environ.get('A')\nimport pandas", "numpy pandas"),
        ("from torch import nn as n", "nn torch._dynamo"),
        ("import numpy\nos.environ['A'] = name\nimport pandas", "numpy"),
        ("import numpy\nos.environ['A'] = '1'\nimport pandas", "numpy pandas"),
        ("os.environ.setdefault('HF_HOME', 'here')\nimport numpy", ""),
        ("def main():\n    from trl import SFTTrainer\nmain()", "SFTTrainer torch._dynamo"),
        ("def main():\n    os.environ['A'] = '1'\n    import trl", ""),
        ("sys.path.insert(0, '..')\nimport numpy", ""),
        ("sys.path += ['..']\nimport numpy", ""),
        ("load_dotenv()\nimport numpy", ""),
        ("def seed(): os.environ['A'] = '1'\nimport numpy\nseed()\nimport pandas", "numpy"),
        ("def f():\n    import numpy\nif False:\n    import pandas", ""),
        ("if __name__ == '__main__':\n    if task:\n        import pandas", "pandas"),
        ("if __name__ == '__main__':\n    os.chdir(name)\n    import pandas", ""),
        ("from pkg import model\nimport numpy", "scipy numpy"),
        ("import config\nimport numpy", ""),
        ("import numpy, timm, pandas", "numpy"),
    ],
)
def test_only_safe_imports_are_preloaded(tmp_path, source, expected):
    (tmp_path / "pkg").mkdir()
    files = {
        "train.py": source,
        "config.py": "from os import environ\nenviron['A'] = name",
        "timm.py": "",
        "pkg/model.py": "from . import layers",
        "pkg/layers.py": "import scipy\nfrom . import model",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    plan = plan_imports(Target("script", str(tmp_path / "train.py")))
    assert [statement.split()[-1] for statement in plan.statements] == expected.split()


def test_a_parent_cgroups_limit_counts_and_its_page_cache_does_not(tmp_path):
    (tmp_path / "job/step").mkdir(parents=True)
    files = {
        "membership": "0::/job/step\n",
        "job/step/memory.max": "max",
        "job/memory.max": "1000",
        "job/memory.current": "900",
        "job/memory.stat": "anon 600\nactive_file 100\ninactive_file 200\n",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    cgroups = memory.limited_cgroups(tmp_path, tmp_path / "membership")
    assert memory.rooms(cgroups)[1:] == [memory.Room(total=1000, available=400)]
