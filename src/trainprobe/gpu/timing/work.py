"""Which kernels an operator runs."""

import functools
import re
from collections.abc import Callable

from trainprobe.gpu.timing import convolutions, products, streaming
from trainprobe.gpu.timing.kernels import Kernel, Setting
from trainprobe.records.activity import Operator

Rule = Callable[[Operator, Setting], list[Kernel]]

_RULES: dict[str, Rule] = {
    r"aten::(mm|bmm|mv|v?dot|(add|badd?)b?m[mv]_?|_addmm_activation|_(grouped|scaled|int)_mm)": (
        products.matrix_product
    ),
    r"aten::_scaled_dot_product_(flash|efficient|cudnn)_attention(_backward)?": products.attention,
    r"trainprobe::rnn(_backward)?": products.recurrent,
    r"aten::convolution(_backward)?": convolutions.convolution,
    r"aten::(native_batch_norm(_backward)?|_native_batch_norm_legit\w*)": streaming.batch_norm,
    r"aten::(native_layer|_fused_rms)_norm(_backward)?": streaming.row_norm,
    r"aten::native_group_norm(_backward)?": streaming.group_norm,
    r"aten::_(log_)?softmax(_backward_data)?": streaming.softmax,
    r"aten::(_foreach_|_amp_foreach_|_fused_(adam|sgd|adagrad))\w*": streaming.foreach,
    r"aten::(sum|mean|prod|a?max|a?min|argm..|any|all|var|std|(var|std)_mean|linalg_vector_norm)": (
        streaming.reduction
    ),
    r"aten::(\w*(max|avg)_pool\dd|_?upsample_)\w*": streaming.window,
    r"aten::cat": streaming.join,
    r"aten::(index|index_select|gather|take|_embedding_bag(_forward_only)?)": streaming.gather,
    r"torchvision::(ps_)?roi_(align|pool)": streaming.gather,
    r"aten::(_?index_(put|add|copy|fill)\w*|scatter\w*)": streaming.scatter,
    r"aten::embedding_dense_backward": streaming.scatter,
    r"torchvision::_(ps_)?roi_\w+_backward": streaming.scatter,
    r"aten::nll_loss(2d)?_(forward|backward)": streaming.picked_loss,
    r"aten::(sort|topk|_?unique\w*|kthvalue|median)": streaming.sort,
    r"aten::\w*(linalg|fft|dist|ctc_loss|solve|cholesky)\w*": streaming.unmodelled,
    r"aten::\w*(trilinear|attention)\w*": streaming.unmodelled,
    r"(?!aten::|trainprobe::).*": streaming.unmodelled,
}


def kernels_of(call: Operator, setting: Setting) -> list[Kernel]:
    try:
        return rule_for(call.name)(call, setting) or streaming.elementwise(call, setting)
    except LookupError:  # an overload whose arguments have other names
        return streaming.unmodelled(call, setting)


def is_unmodelled(name: str) -> bool:
    """Whether the operator does real arithmetic, which no rule counts."""
    return rule_for(name) is streaming.unmodelled


@functools.cache
def rule_for(name: str) -> Rule:
    matching = (rule for pattern, rule in _RULES.items() if re.fullmatch(pattern, name))
    return next(matching, streaming.elementwise)
