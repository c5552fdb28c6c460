"""What `check` works out about a model by itself."""

import torch
from torch import nn

from trainprobe.worker.tasks.check import census
from trainprobe.worker.tasks.check.axes import LONGEST_TRIED, Axis
from trainprobe.worker.tasks.check.cases import longest_accepted


def test_a_compiled_model_is_found_inside_a_parallel_wrapper():
    model = nn.Linear(2, 2)
    assert census.unwrapped(nn.DataParallel(torch.compile(model, backend="eager"))) is model


def test_a_model_with_only_wide_tables_has_no_longest_input():
    model = nn.Embedding(LONGEST_TRIED + 1, LONGEST_TRIED + 1, device="meta")
    axis = Axis("length", (("ids", 1),), promised=False, is_tokens=True)
    inputs = {"ids": torch.zeros(2, 8, dtype=torch.int64)}
    assert longest_accepted(model, axis, inputs, lambda inputs: True) is None
