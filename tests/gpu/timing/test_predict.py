"""The model, on operators built by hand."""

import math
from dataclasses import replace

import pytest

from trainprobe.gpu.catalogue.cards import all_gpus, find_gpu
from trainprobe.gpu.timing.predict import predict
from trainprobe.records.activity import Operator, TensorSpec

SIZES = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2}


def tensor(*shape, dtype="float32", last=False):
    order = [0, *range(2, len(shape)), 1] if last else range(len(shape))
    steps = {axis: math.prod(shape[i] for i in order[n + 1 :]) for n, axis in enumerate(order)}
    return TensorSpec(shape, tuple(steps[i] for i in range(len(shape))), dtype, SIZES[dtype])


def mm(m, k, n, dtype="float32"):
    operands = {"self": tensor(m, k, dtype=dtype), "mat2": tensor(k, n, dtype=dtype)}
    return Operator("aten::mm", operands, (tensor(m, n, dtype=dtype),), ())


def add(count, name="aten::add"):
    return Operator(name, {"self": tensor(count), "other": tensor(count)}, (tensor(count),), ())


def conv(channels, groups=1, dtype="float16", last=False):
    x = tensor(64, channels, 28, 28, dtype=dtype, last=last)
    weight = tensor(channels, channels // groups, 3, 3, dtype=dtype, last=last)
    options = {"stride": [1, 1], "dilation": [1, 1], "transposed": False, "groups": groups}
    return Operator(
        "aten::convolution", {"input": x, "weight": weight, "bias": None, **options}, (x,), ()
    )


def transfer(direction, size, waits):
    return Operator(f"trainprobe::{direction}", {"bytes": size, "waits": waits}, (), ())


def run(gpu, *calls, sequence=None, **backend):
    card = find_gpu(gpu) if isinstance(gpu, str) else gpu
    return predict(calls, sequence or range(len(calls)), card, backend)


def seconds(gpu, call, **backend):
    return run(gpu, call, **backend).seconds


@pytest.mark.parametrize("gpu", all_gpus(), ids=lambda gpu: gpu.name)
def test_large_operators_run_somewhat_below_the_datasheet(gpu):
    for dtype, peak in (("float32", gpu.fp32_tflops), ("float16", gpu.fp16_tflops)):
        found = run(gpu, mm(8192, 8192, 8192, dtype))
        assert (found.flops, found.bound) == (2 * 8192**3, "compute")
        # GeForce cards boost above their stated clock.
        assert 0.25 < found.flops / found.seconds / 1e12 / (peak or gpu.fp32_tflops) < 1.25
        assert found.low < found.seconds < found.high
    found = run(gpu, add(1 << 28))
    assert found.bound == "memory"
    assert 0.65 < 12 * (1 << 28) / found.seconds / gpu.memory_bytes_per_second < 1


def test_tf32_needs_both_the_switch_and_the_hardware():
    product, layer = mm(4096, 4096, 4096), conv(256, dtype="float32")
    assert seconds("a100-40gb", product, matmul_tf32=True) < seconds("a100-40gb", product) / 4
    assert seconds("t4", product, matmul_tf32=True) == seconds("t4", product)
    assert seconds("a100-40gb", layer) < seconds("a100-40gb", layer, cudnn_tf32=False)


def test_16_bit_floats_are_only_fast_on_tensor_cores():
    fp32, fp16, bf16 = (mm(4096, 4096, 4096, name) for name in ("float32", "float16", "bfloat16"))
    assert seconds("t4", fp16) * 3 < seconds("t4", fp32) < seconds("t4", bf16)
    assert seconds("l4", bf16) == seconds("l4", fp16)
    assert seconds("p100", fp16) == pytest.approx(seconds("p100", fp32), rel=0.1)
    assert seconds("t4", mm(4096, 4096, 4096, "float64")) > 20 * seconds("t4", fp32)


def test_one_tile_beyond_a_full_wave_costs_much_more_than_its_share():
    full, over = (mm(128 * rows, 128, 128 * 12) for rows in (9, 10))  # 108 multiprocessors
    busy = [run("a100-40gb", call).kinds["matrix product"] for call in (full, over)]
    assert busy[1] / busy[0] > 10 / 9


def test_an_odd_vocabulary_slows_tensor_cores():
    odd, even = (seconds("a100-40gb", mm(8192, 768, n, "float16")) for n in (50257, 50304))
    assert odd > 1.15 * even


def test_tensor_cores_want_channels_last():
    assert seconds("a100-40gb", conv(256, last=True)) < 0.9 * seconds("a100-40gb", conv(256))


def test_depthwise_layers_save_less_time_than_arithmetic():
    dense, depthwise = run("a100-40gb", conv(512)), run("a100-40gb", conv(512, groups=512))
    assert dense.flops == 512 * depthwise.flops
    assert depthwise.seconds < dense.seconds < 20 * depthwise.seconds


def test_a_shortfall_of_power_costs_more_the_larger_it_is():
    card, product = find_gpu("t4"), mm(4096, 4096, 4096)
    full, less, half = (seconds(replace(card, power_watts=w), product) for w in (146, 103, 73))
    assert half / less > 1.1 * less / full > 1.1
    assert seconds(card, add(1 << 26)) > 1.05 * seconds(
        replace(card, power_watts=146), add(1 << 26)
    )


def test_a_board_with_less_power_is_slower():
    card, product = find_gpu("t4"), mm(4096, 4096, 4096)
    assert seconds(card, product) > 1.3 * seconds(replace(card, power_watts=250), product)


def test_small_operators_are_bound_by_launching_and_have_a_wider_range():
    small, large = run("h100", add(8), sequence=[0] * 100), run("h100", add(1 << 28))
    assert small.bound == "launch"
    assert small.seconds == pytest.approx(small.host_seconds)
    assert small.high / small.seconds > large.high / large.seconds


def test_launches_hide_behind_kernels_until_the_host_waits():
    calls = mm(4096, 4096, 4096), add(8), transfer("download", 4, waits=True)
    hidden = run("a100-40gb", *calls, sequence=[0] + [1] * 300)
    exposed = run("a100-40gb", *calls, sequence=[0, 2] + [1] * 300)
    assert hidden.seconds == pytest.approx(sum(hidden.kinds.values()))
    assert exposed.seconds == pytest.approx(
        hidden.kinds["matrix product"] + hidden.host_seconds, rel=0.01
    )


def test_uploads_take_the_link_and_longer_from_pageable_memory():
    pinned, pageable = (seconds("t4", transfer("upload", 10**9, waits)) for waits in (False, True))
    assert 10**9 / 15.75e9 < pinned < pageable


def test_an_unknown_operator_costs_at_least_its_bytes():
    for name in ("aten::something_new", "mine::kernel", "aten::linalg_qr"):
        assert seconds("t4", add(1 << 26, name)) >= seconds("t4", add(1 << 26))


def test_a_card_without_rates_has_no_prediction():
    assert run(replace(find_gpu("t4"), fp32_tflops=None), add(8)) is None


def test_nothing_takes_no_time():
    assert run("t4").seconds == run("t4").high == 0
