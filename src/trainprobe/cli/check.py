"""`trainprobe check`."""

from trainprobe.cli.options import command_for
from trainprobe.commands.check.command import check
from trainprobe.records.checks import CHECKS
from trainprobe.records.options import Typed, switch

command = command_for(
    check,
    "Prove that a training run gets to its end, learns, reloads, resumes and exports.",
    gpu=Typed("NAME", "Run on this virtual card, with real values."),
    only=Typed("CHECK[,CHECK]", f"Of {', '.join(CHECKS)}.", kind=list[str], after="set"),
    skip=Typed("CHECK[,CHECK]", "Leave these checks out.", kind=list[str]),
    steps=Typed("N", "Watch N updates. By default 4 to 200, by their cost.", kind=int),
    ignore=Typed("PATTERN", "Excuse tensors that do not learn, such as pooler.", kind=list[str]),
    resume_args=Typed("ARGS", 'What makes the script resume, as "--resume last.pt".'),
    exporter=Typed("auto|dynamo|torchscript", "auto tries dynamo, then torchscript.", "auto"),
    opset=Typed("N", "Export for this ONNX opset.", kind=int),
    dynamic=Typed("INPUT:AXIS", "Also make this axis dynamic, as in x:2.", kind=list[str]),
    text=Typed("TEXT", "Also try this text on the exported model.", kind=list[str]),
    keep=Typed("DIR", "Keep the checkpoint, tokenizer and ONNX file."),
    force=switch("--force", "Let --keep overwrite files."),
)
