"""The lines that turn a mode on in the user's own program."""

from trainprobe.records.bench_trials import Step
from trainprobe.records.modes import Mode

_DTYPES = {"fp16": "torch.float16", "bf16": "torch.bfloat16"}


def code_for(mode: Mode, kind: str, step: Step) -> list[str]:
    """What differs from torch's defaults, in the order in which a program would have it."""
    lines = _switches(mode, kind)
    if mode.channels_last:
        lines.append("model = model.to(memory_format=torch.channels_last)  # and the inputs")
    if mode.narrow and mode.precision != mode.narrow:
        lines.append(f"model = model.to({_DTYPES[mode.narrow]})  # and the float inputs")
    if mode.compile:
        lines.append("model = torch.compile(model)")
    if mode.precision in _DTYPES:
        lines += _autocast(mode.precision, kind, step)
    return lines


def _switches(mode: Mode, kind: str) -> list[str]:
    lines = []
    if kind == "cuda" and not mode.cudnn_tf32:
        lines.append("torch.backends.cudnn.allow_tf32 = False")
    if mode.matmul_tf32:
        lines.append("torch.backends.cuda.matmul.allow_tf32 = True")
    if mode.autotune:
        lines.append("torch.backends.cudnn.benchmark = True")
    if mode.threads is not None:
        lines.append(f"torch.set_num_threads({mode.threads})")
    return lines


def _autocast(precision: str, kind: str, step: Step) -> list[str]:
    body = "loss = criterion(model(x), y)" if step == "training" else "output = model(x)"
    lines = [f'with torch.autocast("{kind}", dtype={_DTYPES[precision]}):', f"    {body}"]
    if precision == "fp16" and step == "training":
        lines.insert(0, f'scaler = torch.amp.GradScaler("{kind}")  # once')
        lines += ["scaler.scale(loss).backward()", "scaler.step(optimizer)", "scaler.update()"]
    return lines
