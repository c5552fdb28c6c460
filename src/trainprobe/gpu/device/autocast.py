"""CUDA's autocast policies on the virtual GPU, from the lists in ATen/autocast_mode.h."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from trainprobe.gpu.device import backend
from trainprobe.gpu.device.backend import AUTOCAST_KEY, Op
from trainprobe.gpu.device.card import card
from trainprobe.gpu.device.tensors import is_virtual
from trainprobe.gpu.nested import each
from trainprobe.when_imported import when_imported

_LOWER = """
    _convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d.input
    conv_transpose3d.input convolution prelu addmm addmv addr matmul einsum mm mv linalg_vecdot
    linear addbmm baddbmm bmm chain_matmul linalg_multi_dot _thnn_fused_lstm_cell
    _thnn_fused_gru_cell lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell
    _scaled_dot_product_flash_attention scaled_dot_product_attention
"""
_FP32 = """
    acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan
    pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar softplus layer_norm native_layer_norm rms_norm
    group_norm frobenius_norm.dim nuclear_norm nuclear_norm.dim cosine_similarity poisson_nll_loss
    cosine_embedding_loss nll_loss nll_loss2d hinge_embedding_loss kl_div l1_loss smooth_l1_loss
    huber_loss mse_loss margin_ranking_loss multilabel_margin_loss soft_margin_loss
    triplet_margin_loss multi_margin_loss binary_cross_entropy_with_logits dist pdist cdist renorm
    logsumexp upsample_nearest1d _upsample_nearest_exact1d upsample_nearest2d
    _upsample_nearest_exact2d upsample_nearest3d _upsample_nearest_exact3d upsample_linear1d
    upsample_bilinear2d _upsample_bilinear2d_aa upsample_trilinear3d upsample_bicubic2d
    _upsample_bicubic2d_aa norm.Scalar norm.ScalarOpt_dim
"""
_FP32_UNLESS_GIVEN = """
    prod prod.dim_int softmax.int log_softmax.int cumprod cumsum linalg_vector_norm
    linalg_matrix_norm linalg_matrix_norm.str_ord sum sum.dim_IntList
"""
_WIDEST = (
    "addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add"
)
_RECURRENT = " ".join(
    f"{name}.{form}"
    for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")
    for form in ("input", "data")
)
_VISION = "nms roi_align roi_pool ps_roi_align ps_roi_pool deform_conv2d"

_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)  # type: ignore[attr-defined]
_casts: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}


def install() -> None:
    backend.library("_").fallback(torch.library.fallthrough_kernel, AUTOCAST_KEY)
    _register("aten", _LOWER, _lower)
    _register("aten", _FP32, functools.partial(_cast_all, torch.float32))
    _register("aten", _FP32_UNLESS_GIVEN, _fp32_unless_given)
    _register("aten", _WIDEST, _widest)
    _register("aten", _RECURRENT, functools.partial(_cast_all, torch.float16))
    _register("aten", "binary_cross_entropy", _banned)
    when_imported("torchvision", lambda module: _register("torchvision", _VISION, _fp32_and_back))
    _follow_cuda_state()


def _follow_cuda_state() -> None:
    """CUDA's own flags stay as the program sets them, and ours is switched with them."""
    set_enabled, clear_cache = torch.set_autocast_enabled, torch.clear_autocast_cache

    def set_autocast_enabled(*args: Any) -> None:
        set_enabled(*args)
        set_enabled(backend.NAME, torch.is_autocast_enabled(card.kind))

    def clear_autocast_cache() -> None:
        clear_cache()
        _casts.clear()

    torch.set_autocast_enabled = set_autocast_enabled  # type: ignore[assignment]
    torch.clear_autocast_cache = clear_autocast_cache


def _register(namespace: str, names: str, policy: Callable[..., Any]) -> None:
    for name in names.split():
        if op := backend.find(f"{namespace}::{name}"):
            backend.implement(f"{namespace}::{name}", _kernel(op, policy), AUTOCAST_KEY)


def _kernel(op: Op, policy: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        with torch._C._ExcludeDispatchKeyGuard(_KEYS):
            return policy(op, args, kwargs)

    return kernel


def _eligible(value: Any) -> bool:
    if not isinstance(value, torch.Tensor):
        return False
    return value.is_floating_point() and value.dtype != torch.float64 and is_virtual(value)


def _cast(dtype: torch.dtype, tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype == dtype or not _eligible(tensor):
        return tensor
    is_weight = tensor.dtype == torch.float32 and tensor.requires_grad and tensor.is_leaf
    cacheable = torch.is_autocast_cache_enabled() and not torch.is_inference_mode_enabled()
    if not (is_weight and cacheable and not tensor._is_view()):
        return tensor.to(dtype)
    if id(tensor) not in _casts:
        # A cast made under no_grad must still serve a later training pass.
        with torch.enable_grad():
            _casts[id(tensor)] = (tensor, tensor.to(dtype))
    return _casts[id(tensor)][1]


def _cast_all(dtype: torch.dtype, op: Op, args: Any, kwargs: Any) -> Any:
    # GCC evaluates the casts from the last argument to the first, which decides their addresses.
    if kwargs:
        kwargs = each(torch.Tensor, functools.partial(_cast, dtype), kwargs)
    cast = list(args)
    for position in range(len(cast) - 1, -1, -1):
        value = cast[position]
        if type(value) in (list, tuple):
            cast[position] = each(torch.Tensor, functools.partial(_cast, dtype), value)
        elif value is not None and isinstance(value, torch.Tensor):
            cast[position] = _cast(dtype, value)
    return op(*cast, **kwargs)


def _lower(op: Op, args: Any, kwargs: Any) -> Any:
    return _cast_all(torch.get_autocast_dtype(card.kind), op, args, kwargs)


def _fp32_unless_given(op: Op, args: Any, kwargs: Any) -> Any:
    given = kwargs.get("dtype") or any(isinstance(value, torch.dtype) for value in args)
    if _eligible(args[0]) and not given:
        kwargs = kwargs | {"dtype": torch.float32}
    return op(*args, **kwargs)


def _widest(op: Op, args: Any, kwargs: Any) -> Any:
    if any(_eligible(value) and value.dtype == torch.float32 for value in args):
        return _cast_all(torch.float32, op, args, kwargs)
    return _lower(op, args, kwargs)


def _fp32_and_back(op: Op, args: Any, kwargs: Any) -> Any:
    def narrow(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(args[0].dtype) if tensor.is_floating_point() else tensor

    return each(torch.Tensor, narrow, _cast_all(torch.float32, op, args, kwargs))


def _banned(op: Op, args: Any, kwargs: Any) -> Any:
    raise RuntimeError(
        "binary_cross_entropy and BCELoss are unsafe to autocast, and CUDA refuses them. "
        "Use binary_cross_entropy_with_logits or BCEWithLogitsLoss."
    )
