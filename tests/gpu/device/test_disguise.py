"""Every way of asking for CUDA reaches the virtual GPU, on CPU builds too."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

MIB = 1 << 20

WAYS = [
    'torch.zeros(2, device="cuda")',
    "torch.ones(2, device=0)",
    'torch.tensor([1.0, 2.0], device="cuda:0")',
    'torch.as_tensor([1, 2], device=torch.device("cuda"))',
    "torch.ones(2).cuda()",
    "torch.ones(2).to(0)",
    "torch.ones(2).to(torch.device(0))",
    'torch.ones(2).to(device="cuda", dtype=torch.half, non_blocking=True)',
    "torch.ones(2).to(x)",
    "torch.ones(2).type_as(x)",
    "torch.ones(2).type(torch.cuda.FloatTensor)",
    "torch.ones(2).type(x.type())",
    "torch.cuda.LongTensor([1, 2])",
    "torch.ones(2).pin_memory().cuda(non_blocking=True)",
    "torch.empty(2, pin_memory=True).cuda()",
    "torch.ones(2).new_zeros(2, device=x.device)",
    "x.new_tensor([1, 2])",
    "torch.arange(2, device=x.device)",
    "torch.randperm(2, device=x.device)",
    "torch.hann_window(2, device=x.device)",
    "torch.logspace(0, 1, 2, device=x.device)",
    "torch.tril_indices(1, 1, device=x.device)[:, 0]",
    'torch.randn(2, device="cuda", generator=torch.Generator("cuda").manual_seed(1))',
    "torch.multinomial(x, 2)",
    "torch.distributions.Beta(x, x).sample()",
    "nn.Linear(2, 2).to(0).bias",
    'nn.Linear(2, 2, device="cuda").bias',
    'nn.Linear(2, 2, device="meta").to_empty(device="cuda").bias',
    "copy.deepcopy(x)",
    "copy.deepcopy(nn.BatchNorm1d(2).cuda()).running_var",
    "pickle.loads(pickle.dumps(x))",
    "x.to(torch.accelerator.current_accelerator())",
    "torch.fft.ifft(torch.fft.fft(x)).real",
    "torch.linalg.solve(torch.eye(2, device=x.device), x)",
    "x % 2",
    "x.repeat_interleave(x.long())",
]


@pytest.mark.parametrize("way", WAYS)
def test_each_way_works_from_any_thread(way):
    names = {"torch": torch, "nn": nn, "copy": copy, "pickle": pickle, "x": torch.ones(2).cuda()}
    with ThreadPoolExecutor(1) as pool:
        tensor = pool.submit(eval, way, names).result()
    assert (tensor.device, tensor.is_cuda) == (torch.device("cuda:0"), True)
    assert len(tensor.tolist()) == 2


def test_default_device_and_torchscript():
    with torch.device("cuda"):
        layer = nn.Linear(2, 2)
        assert torch.zeros(2).is_cuda

    @torch.jit.script
    def shift(x: torch.Tensor):
        return x + torch.ones(2, device=x.device)

    assert shift(layer.bias).is_cuda


@pytest.mark.filterwarnings("ignore:torch.set_default_tensor_type")
@pytest.mark.parametrize("by_name", [True, False])
def test_the_old_way_to_set_the_default_device(by_name):
    torch.set_default_tensor_type("torch.cuda.FloatTensor" if by_name else torch.cuda.FloatTensor)
    try:
        made = [torch.zeros(2), torch.Tensor([1, 2]), nn.Linear(2, 2).bias]
    finally:
        torch.set_default_tensor_type(torch.FloatTensor)
    assert all(tensor.is_cuda for tensor in made) and made[1].tolist() == [1, 2]
    assert torch.zeros(2).is_cpu and torch.Tensor([1]).is_cpu


def test_moving_to_where_it_is_copies_nothing():
    x = torch.ones(2, device="cuda")
    assert x.cuda() is x.to("cuda") is x.to(x.device) is torch.as_tensor(x, device="cuda") is x
    assert repr(x) == "tensor([1., 1.], device='cuda:0')"
    assert isinstance(x, torch.cuda.FloatTensor)
    assert (torch.device(0), str(torch.device(0))) == (x.device, "cuda:0")
    assert copy.deepcopy(torch.device(type="cuda", index=1)) == torch.device(1)
    with pytest.raises(RuntimeError, match="device type"):
        torch.device("nowhere")


def test_module_to_keeps_parameters_ties_and_optimizers():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight = weight = model[0].weight
    view, optimizer = weight.T, torch.optim.SGD(model.parameters())
    model.cuda()
    assert model[0].weight is model[1].weight is optimizer.param_groups[0]["params"][0] is weight
    assert weight.is_cuda and view.is_cpu
    assert model.cpu()[0].weight is weight and torch.cuda.memory_allocated() == 0


@pytest.mark.parametrize("values", ["fast", "real"])
def test_save_and_load(values, use):
    use(values=values)
    x, file = torch.arange(6.0, device="cuda"), io.BytesIO()
    torch.save({"x": x, "view": x[2:]}, file)
    for location, expected in ((None, "cuda"), ("cpu", "cpu"), ("cuda", "cuda")):
        file.seek(0)
        loaded = torch.load(file, map_location=location)
        assert (loaded["view"].device.type, loaded["view"].tolist()) == (expected, [2, 3, 4, 5])


def test_the_card_and_its_memory(card):
    assert torch.cuda.is_available() and torch.cuda.device_count() == 1
    assert torch.cuda.get_device_name() == "Tesla T4"
    assert torch.cuda.get_device_capability() == (7, 5)
    assert torch.cuda.is_bf16_supported() and not torch.cuda.is_bf16_supported(False)
    x = torch.empty(11 * MIB, dtype=torch.uint8, device="cuda")
    assert torch.cuda.memory_allocated() == torch.accelerator.memory_allocated() == 12 * MIB
    free, total = torch.cuda.mem_get_info()
    assert total == torch.cuda.get_device_properties(0).total_memory
    assert total - free == card.gpu.context_bytes + 12 * MIB
    assert "12288 KiB" in torch.cuda.memory_summary()
    del x
    assert torch.cuda.memory_reserved() == 12 * MIB
    torch.accelerator.empty_cache()
    assert (torch.cuda.memory_reserved(), torch.cuda.max_memory_reserved()) == (0, 12 * MIB)


def test_allocator_settings_are_read_at_the_first_allocation(monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    torch.empty(11 * MIB, dtype=torch.uint8, device="cuda")
    assert torch.cuda.memory_reserved() == 20 * MIB


def test_memory_fraction():
    torch.cuda.set_per_process_memory_fraction(0.01)
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(100 * MIB, device="cuda")


def test_streams_have_their_own_pools_and_delay_frees():
    side = torch.cuda.Stream()
    torch.empty(8 * MIB, device="cuda")
    with torch.cuda.stream(side):
        assert torch.cuda.current_stream() == side
        x = torch.empty(8 * MIB, device="cuda")
    assert torch.cuda.memory_reserved() == 64 * MIB
    x.record_stream(torch.cuda.current_stream())
    del x
    with side:
        torch.empty(8 * MIB, device="cuda")
    assert torch.cuda.memory_reserved() == 96 * MIB
    start, end = torch.cuda.Event(enable_timing=True), torch.Event(enable_timing=True)
    start.record(), end.record(), torch.cuda.synchronize()
    assert start.elapsed_time(end) >= 0


def test_random_state_round_trips():
    with torch.random.fork_rng():
        first = torch.rand(2, device="cuda")
    assert torch.equal(first, torch.rand(2, device="cuda"))


def test_numpy_refuses_a_tensor_on_the_gpu_as_cuda_does():
    with pytest.raises(TypeError, match="can't convert cuda:0 device type tensor to numpy"):
        torch.ones(2, device="cuda").numpy()


def test_a_second_gpu_is_refused(card):
    with pytest.raises(NotImplementedError):
        torch.ones(2).to("cuda:1")
    assert "cuda:1" in card.refusals[0]


def test_a_storage_can_be_freed_and_regrown():
    x = torch.ones(MIB, device="cuda")
    x.untyped_storage().resize_(0)
    assert (torch.cuda.memory_allocated(), x.untyped_storage().size()) == (0, 0)
    x.untyped_storage().resize_(4 * MIB)
    assert torch.cuda.memory_allocated() == 4 * MIB
    assert x.fill_(2)[:2].tolist() == [2, 2]


def test_tensors_made_from_data_follow_the_default_device():
    with torch.device("cuda"):
        made = [torch.tensor([1.0]), torch.as_tensor([1.0]), torch.asarray([1.0])]
        assert torch.tensor([1.0], device="cpu").is_cpu
    made.append(torch.zeros(1).new_tensor([1.0], device="cuda"))
    assert all(tensor.is_cuda and tensor.item() == 1.0 for tensor in made)
