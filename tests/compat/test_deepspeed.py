"""ZeRO on the real DeepSpeed. `make test` installs it apart, or Accelerate would always load it."""

import importlib.util
import os
import sys
from pathlib import Path

import pytest

from trainprobe.runner.runner import Runner

APART = Path(sys.prefix, "apart", "site-packages")  # by that name it is known for a library

pytestmark = [
    pytest.mark.usefixtures("project"),
    pytest.mark.skipif(
        not ((APART / "deepspeed").is_dir() or importlib.util.find_spec("deepspeed")),
        reason="needs deepspeed",
    ),
]


@pytest.fixture(scope="module")
def runner():
    with pytest.MonkeyPatch.context() as patch, Runner() as own:
        patch.setenv("PYTHONPATH", str(APART), prepend=os.pathsep)
        yield own


@pytest.mark.parametrize(
    ("flags", "each"), [("1", 2 + 16 / 4), ("2 offload", 2 + 2 / 8), ("3", (2 + 2 + 16) / 4)]
)
def test_zero_holds_its_share(fit, flags, each):
    """Bytes for each parameter, as Adam ends: 16-bit weights, and a share of 16 in fp32.

    Stage 3 also keeps its share of the 16-bit gradients. Offloading keeps one layer's.
    """
    phases = fit(f"--nproc 4 zero.py {flags} 8192")["phases"]
    held = next(phase["after_bytes"] for phase in phases if phase["name"] == "optimizer step")
    assert held == pytest.approx(each * 8 * 8192**2, rel=0.03)


def test_stage_3_offloads_under_the_trainer_without_this_machine_holding_it(fit):
    """Its 2.7 billion weights would take 10 GiB of host memory on each of four ranks."""
    result = fit("--nproc 4 --no-weights zero_trainer.py", gpu="a100-40gb")
    assert (result["verdict"], result["updates"]) == ("fits", 2), result["reason"]
    assert result["phases"][-1]["after_bytes"] < 2.7e9 * 2 / 4
