import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainprobe.errors import UsageError
from trainprobe.worker.jobs.flags import Flags, parse_flags


def test_flags_are_read_and_the_last_value_wins():
    args = "--batch-size 2 --input 3X8x9 --precision=bf16 --checkpointing --batch-size 5"
    expected = Flags(batch_size=5, input=(3, 8, 9), precision="bf16", checkpointing=True)
    assert parse_flags(args.split(), "timm:resnet18") == expected


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("timm:x", "--batch_size 2", "Did you mean --batch-size"),
        ("timm:x", "--batch-size 0", "above 0"),
        ("timm:x", "--input 3x", "3x224x224"),
        ("timm:x", "--lr nan", "learning rate"),
        ("timm:x", "--seq-len 8", "only for hf:"),
        ("timm.py:job", "--pretrained", "only for torchvision:"),
        ("hf:x", "--inference --accumulate 1", "no effect"),
        ("hf:x", "--optimizer rmsprop --optimizer-impl fused", "no fused"),
    ],
)
def test_bad_flags_name_the_cause(name, args, message):
    with pytest.raises(UsageError, match=message):
        parse_flags(args.split(), name)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(["--batch-size", "--input", "--", "-h", "3"]) | st.text()))
def test_any_arguments_give_usable_flags_or_a_usage_error(args):
    try:
        flags = parse_flags(args, "hf:x")
    except UsageError:
        return
    assert flags.batch_size > 0
    assert all(side > 0 for side in flags.input or ())


def test_job_and_flags_do_not_import_torch():
    code = (
        "import sys, trainprobe.job, trainprobe.worker.jobs.flags; sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("args", "complaint"),
    [
        ("--quantize nf4", "Add --lora"),
        ("--generate 8 --checkpointing", "no effect with --generate"),
        ("--optimizer adamw-8bit --optimizer-impl fused", "one implementation"),
    ],
)
def test_fine_tuning_flags_that_clash(args, complaint):
    with pytest.raises(UsageError, match=complaint):
        parse_flags(args.split(), "hf:gpt2")
