"""Large weights cost nothing on their way to the virtual GPU, or to and from a checkpoint."""

import copy

import psutil
import pytest
import torch
from torch import nn

from trainprobe.gpu.device import hollow

MIB = 1 << 20


def test_building_and_converting_touch_no_memory():
    before = psutil.Process().memory_info().rss
    model = nn.Sequential(nn.Embedding(1 << 16, 4096, padding_idx=0), nn.Linear(4096, 1 << 16))
    nn.init.trunc_normal_(model[1].weight, std=0.02)
    model[0].weight.data.normal_().mul_(0.1)
    twin = copy.deepcopy(model).half()
    twin.load_state_dict(model.state_dict())
    twin.cuda()
    assert torch.cuda.memory_allocated() == pytest.approx(1024 * MIB, rel=0.001)
    assert psutil.Process().memory_info().rss - before < 64 * MIB


def test_weights_that_hold_values_keep_them_on_the_cpu():
    table = torch.empty(1024, 1024).fill_(2)
    assert nn.Embedding.from_pretrained(table).weight.mean() == 2
    assert nn.Linear(16, 16).weight.std() > 0


def test_real_values_initialise_everything(use):
    use(values="real")
    assert nn.Linear(1024, 1024).cuda().weight.std() > 0


def test_conversions_keep_their_meaning():
    weight = nn.Conv2d(256, 256, 3).weight.detach()
    assert weight.float() is weight.to("cpu") is weight.contiguous() is weight
    assert weight.clone() is not weight
    last = weight.to(torch.half, memory_format=torch.channels_last)
    assert last.dtype == torch.half and last.is_contiguous(memory_format=torch.channels_last)
    assert torch.stack([weight, weight]).shape == (2, 256, 256, 3, 3)


@pytest.mark.parametrize("kind", ["torch", "safetensors"])
def test_a_large_checkpoint_is_a_file_with_holes_that_loads(kind, tmp_path):
    if kind == "torch":
        save, load = torch.save, torch.load
    else:
        library = pytest.importorskip("safetensors.torch")
        save, load = library.save_file, library.load_file
    state = {
        "weight": nn.Linear(8192, 4096).cuda().weight.detach(),
        "step": torch.tensor([7]).cuda(),
    }
    save(state, path := tmp_path / "checkpoint")
    assert path.stat().st_size > 128 * MIB
    assert path.stat().st_blocks * 512 < 8 * MIB
    loaded = load(path)
    assert (loaded["weight"].shape, loaded["step"].item()) == ((4096, 8192), 7)


def test_diffusers_converts_no_large_weight_that_it_loads(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    saved = diffusers.AutoencoderKL(block_out_channels=(128,))
    for weight in saved.parameters():
        weight.data = torch.ones(weight.shape)
    saved.save_pretrained(tmp_path)
    loaded = diffusers.AutoencoderKL.from_pretrained(tmp_path, torch_dtype=torch.half)
    kinds = {(w.numel() > hollow.LARGE, w.dtype, w.max().item()) for w in loaded.parameters()}
    assert kinds == {(True, torch.half, 0), (False, torch.half, 1)}
