"""Mask R-CNN at batch 2: guessed values beside real ones. Takes minutes and several GiB."""

from measure import EXAMPLES, fit, report

if __name__ == "__main__":
    words = "--gpu", "t4", "--timeout", "1h", EXAMPLES / "mask_rcnn.py", "--batch-size", 2
    fast, real = (fit("--values", v, *words)[2]["peak_allocated_bytes"] for v in ("fast", "real"))
    figure = f"{fast >> 20}, {real >> 20} MiB: {fast / real - 1:+.1%}"
    report("Mask R-CNN allocated, fast and real", figure, "-3% or above", fast >= 0.97 * real)
