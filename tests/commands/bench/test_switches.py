"""The switches are plain settings of torch, so no GPU is needed to see them change."""

import threading

import pytest
import torch

from trainprobe.records.modes import parse_mode
from trainprobe.worker.tasks.bench.switches import Lane, switched_on

cuda, cudnn, onednn = torch.backends.cuda, torch.backends.cudnn, torch.backends.mkldnn


def everything():
    parts = (cuda.matmul, cudnn.conv, cudnn.rnn, onednn.matmul, onednn.conv, onednn.rnn)
    found = [part.fp32_precision for part in parts] + [cudnn.benchmark, torch.get_num_threads()]
    for older in (torch.get_float32_matmul_precision, lambda: cudnn.allow_tf32):
        try:
            found.append(older())
        except RuntimeError:
            found.append("unreadable")
    return found


PROGRAMS = {
    "defaults": lambda: None,
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "autotuned": lambda: setattr(cudnn, "benchmark", True),
    "no tf32": lambda: setattr(cudnn, "allow_tf32", False),
    "newer matmul": lambda: setattr(cuda.matmul, "fp32_precision", "tf32"),
    "newer conv": lambda: setattr(cudnn.conv, "fp32_precision", "ieee"),
}


@pytest.fixture(params=PROGRAMS)
def program(request):
    """The settings that a script may have left."""
    with switched_on(parse_mode("default")):
        PROGRAMS[request.param]()
        yield


@pytest.mark.parametrize(
    ("name", "matmul", "convolutions", "autotune"),
    [
        ("fp32", False, False, False),
        ("fp32+autotune", False, False, True),
        ("default", False, True, False),
        ("tf32", True, True, False),
        ("bf16+channels-last+autotune", False, True, True),
    ],
)
def test_cuda_modes_set_their_flags_and_restore_them(program, name, matmul, convolutions, autotune):
    before = everything()
    with switched_on(parse_mode(name)):
        assert (cuda.matmul.allow_tf32, cudnn.allow_tf32) == (matmul, convolutions)
        assert (cuda.matmul.fp32_precision == "tf32") == matmul
        assert (cudnn.conv.fp32_precision == "tf32") == convolutions
        assert cudnn.benchmark == autotune
        assert onednn.matmul.fp32_precision == "ieee"
    assert everything() == before


@pytest.mark.parametrize("own_thread", [False, True])
def test_flags_are_restored_after_an_exception(program, own_thread):
    before = everything()
    lane = Lane(parse_mode("tf32+autotune+threads=3"), own_thread)

    def fail():
        assert torch.get_num_threads() == 3
        raise torch.OutOfMemoryError

    with pytest.raises(torch.OutOfMemoryError):
        lane.run(fail)
    lane.close()
    assert everything() == before


def test_each_mode_keeps_one_thread_to_itself_and_runs_backward_on_it():
    lanes = [Lane(parse_mode(name), own_thread=True) for name in ("fp32", "fp32+autotune")]
    first, second = ([lane.run(threading.get_ident) for lane in lanes] for _ in range(2))
    assert first == second
    assert len({*first, threading.get_ident()}) == 3
    assert not lanes[0].run(torch.autograd.is_multithreading_enabled)
    for lane in lanes:
        lane.close()
