"""The real command, on the example."""

import pytest
from command import EXAMPLES, trainprobe

FOLDER = EXAMPLES / "cloned_objects"


def test_mask_rcnn_on_cloned_objects(tmp_path):
    pytest.importorskip("cv2")
    run = trainprobe(
        "plan",
        *("--gpu", "t4", "--budget", "25m", "--epochs", 5),
        *("--stage", f"{FOLDER / 'make_data.py'}:make_sample=10m"),
        *("--samples", "10,100000", "--batch-sizes", 2),
        *(FOLDER / "train.py", "--batch-size", "{batch}", "--epochs", 1),
        cwd=tmp_path,
    )
    assert run.status == 0, run.text
    (plan,), (stage,) = run.json["results"], run.json["stages"]
    assert [cell["fits"] for cell in plan["grid"]] == [True, False]
    assert stage["samples"] > 0 and not stage["failures"]
    assert stage["total_range_seconds"][1] <= 600
    assert stage["total_seconds"] < plan["total_seconds"] < 1500
    settings = f"SAMPLES = 10 BATCH_SIZE = 2 EPOCHS = 5 MAKE_SAMPLE_COUNT = {stage['samples']}"
    assert settings in run.text
    assert not list(tmp_path.iterdir())


def test_a_zero_budget_is_wrong_usage():
    run = trainprobe("plan", "--gpu", "t4", "--budget", "0", EXAMPLES / "resnet50.py")
    assert (run.status, run.json) == (2, None)
    assert "as in --budget 25m" in run.text
