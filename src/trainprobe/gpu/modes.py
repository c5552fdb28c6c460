"""torch's own switches without their wrappers in Python, for hooks that run in every step."""

import torch

set_grad_enabled = torch._C._set_grad_enabled
is_tracing = torch._C._is_tracing
