"""`trainprobe check`."""

from typing import Annotated

from typer import Option

from trainprobe.cli import options
from trainprobe.cli.delivery import Delivery
from trainprobe.commands.check.command import CheckOptions, answer, prepare
from trainprobe.commands.check.keep import Keep
from trainprobe.commands.options.setup import Where, make_target

Names = list[str] | None


def command(
    target: options.Target = None,
    gpu: Annotated[
        str | None, Option(metavar="NAME", help="Run on this virtual card, with real values.")
    ] = None,
    device: options.Device = None,
    settings: options.Set = None,
    only: Annotated[
        Names, Option(metavar="CHECK[,CHECK]", help="Of finite, update, reload, resume, export.")
    ] = None,
    skip: Annotated[Names, Option(metavar="CHECK[,CHECK]", help="Leave these checks out.")] = None,
    steps: Annotated[
        int | None, Option(metavar="N", help="Watch N updates. By default 4 to 200, by their cost.")
    ] = None,
    ignore: Annotated[
        Names, Option(metavar="PATTERN", help="Excuse tensors that do not learn, such as pooler.")
    ] = None,
    resume_args: Annotated[
        str | None,
        Option(metavar="ARGS", help='What makes the script resume, as "--resume last.pt".'),
    ] = None,
    exporter: Annotated[
        str, Option(metavar="auto|dynamo|torchscript", help="auto tries dynamo, then torchscript.")
    ] = "auto",
    opset: Annotated[int | None, Option(metavar="N", help="Export for this ONNX opset.")] = None,
    dynamic: Annotated[
        Names, Option(metavar="INPUT:AXIS", help="Also make this axis dynamic, as in x:2.")
    ] = None,
    text: Annotated[Names, Option(help="Also try this text on the exported model.")] = None,
    keep: Annotated[
        str | None, Option(metavar="DIR", help="Keep the checkpoint, tokenizer and ONNX file.")
    ] = None,
    force: Annotated[bool, Option("--force", help="Let --keep overwrite files.")] = False,
    timeout: options.Timeout = "10m",
    json: options.Json = None,
    html: options.Html = None,
    markdown: options.Markdown = None,
    show_output: options.ShowOutput = False,
) -> None:
    """Prove that a training run learns, reloads, resumes and exports."""
    asked = CheckOptions(
        only or (), skip or (), steps, ignore or (), resume_args, exporter, opset, dynamic or (),
        text or (),
    )  # fmt: skip
    program = make_target(target or [], settings=settings or ())
    question = prepare(program, Where(gpu, device, timeout=timeout), asked, Keep(keep, force))
    delivery = Delivery(json, html, markdown, show_output)
    with delivery.runner() as runner:
        result = answer(runner, question)
    delivery.finish(result)
