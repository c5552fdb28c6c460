import ctypes
import importlib
import shutil
import subprocess
import sys
import sysconfig

import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from trainprobe.gpu.device.backend import Unsupported
from trainprobe.worker.devices.simulated import Simulated

EXTENSION = """
#include <Python.h>
const char *needs = "libc10.so";
static PyObject *run(PyObject *self, PyObject *args) { Py_RETURN_TRUE; }
static PyMethodDef methods[] = {{"run", run, METH_VARARGS}, {0}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "fused_cuda", 0, -1, methods};
PyMODINIT_FUNC PyInit_fused_cuda(void) { return PyModule_Create(&module); }
"""


def test_the_profiler_leaves_the_driver_alone(capfd):
    kinds = torch.profiler.ProfilerActivity
    with torch.profiler.profile(activities=[kinds.CPU, kinds.CUDA]) as profile:
        torch.ones(4, device="cuda").sin()
    assert "aten::sin" in profile.key_averages().table(sort_by="cuda_time_total")
    assert "CUDA event" not in capfd.readouterr().err


@pytest.mark.filterwarnings("ignore")
def test_torchscript_loads_onto_the_device(tmp_path):
    torch.jit.script(nn.Linear(8, 8)).save(tmp_path / "model.pt")
    model = torch.jit.load(tmp_path / "model.pt", map_location="cuda")
    assert model(torch.ones(2, 8, device="cuda")).is_cuda


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("key_heads", [4, 2])
def test_flex_attention_stores_its_scores_only_uncompiled(key_heads):
    mask = create_block_mask(lambda b, h, q, k: q >= k, None, None, 1024, 1024, device="cuda")
    query, key = (torch.randn(2, h, 1024, 16, device="cuda").half() for h in (4, key_heads))
    query.requires_grad_()

    def peak(attend):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        attend(query, key, key, block_mask=mask, enable_gqa=True).sum().backward()
        return torch.cuda.max_memory_allocated() - before

    assert peak(flex_attention) > 2 * 4 * 1024 * 1024 * 2 > peak(torch.compile(flex_attention))


def test_the_properties_give_the_memory_bandwidth(card):
    found = torch.cuda.get_device_properties(0)
    bandwidth = 2 * found.memory_clock_rate * 1e3 * found.memory_bus_width / 8
    assert bandwidth == pytest.approx(card.gpu.memory_bytes_per_second)


def test_tensors_without_a_storage_can_be_tagged():
    def loss(weight):
        Simulated().tag([weight, nn.UninitializedParameter(device="cuda")], "weights")
        return weight.sum()

    assert torch.func.grad(loss)(torch.ones(3, device="cuda")).tolist() == [1, 1, 1]


@pytest.mark.parametrize("move", [lambda m: m.to("cuda"), lambda m: m.cuda()])
def test_a_lazy_module_moves_before_its_first_call(move):
    model = move(nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d()))
    assert model(torch.ones(2, 3, device="cuda")).is_cuda
    assert model[0].weight.shape == (8, 3) and model[1].running_mean.shape == (8,)


def test_pointers_do_not_leave_python():
    def address(tensor):
        return ctypes.c_void_p(tensor.data_ptr()).value

    assert address(torch.ones(4))
    with pytest.raises(Unsupported, match="native"):
        address(torch.ones(4, device="cuda"))
    with pytest.raises(Unsupported, match="DLPack"):
        torch.from_dlpack(torch.ones(4, device="cuda"))


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs a C compiler")
def test_an_extension_gets_no_virtual_tensor(tmp_path, monkeypatch):
    include = sysconfig.get_path("include")
    command = ["cc", "-shared", "-fPIC", f"-I{include}", "-xc", "-", "-o", "fused_cuda.so"]
    if subprocess.run(command, input=EXTENSION, text=True, cwd=tmp_path).returncode:
        pytest.skip("needs Python's headers")
    monkeypatch.syspath_prepend(tmp_path)
    extension = importlib.import_module("fused_cuda")
    assert extension.run(torch.ones(4))
    with pytest.raises(Unsupported, match="the extension fused_cuda"):
        extension.run([torch.ones(4, device="cuda")])
