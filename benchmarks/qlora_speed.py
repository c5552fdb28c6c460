"""What a verdict on QLoRA of a 70B model costs, as a Trainer script.

    python benchmarks/qlora_speed.py

It counts the processor time of every process. That grows too when other work shares the cores.
"""

import os

from measure import HERE, fit, report

SECONDS, GIB = 60, 3


def main() -> None:
    script = HERE / "language_model_cases" / "qlora_70b.py"
    _, peak, result = fit("--gpu", "a100-80gb", "--no-weights", script)
    assert result["verdict"] == "fits", result
    seconds, gib = os.times().children_user + os.times().children_system, peak / (1 << 30)
    report("processor time", f"{seconds:.0f} s", f"under {SECONDS} s", seconds < SECONDS)
    report("host memory of the largest process", f"{gib:.2f} GiB", f"under {GIB} GiB", gib < GIB)


if __name__ == "__main__":
    main()
