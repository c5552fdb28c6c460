import csv
import io
import json

import pytest
from command import trainprobe


def test_the_built_in_run_reports_compares_and_gates(tmp_path):
    impossible = {"case": "conv64", "mode": "fp32", "batch_size": 1, "ms_per_batch": 1e-6}
    (tmp_path / "old.json").write_text(json.dumps({"rows": [impossible]}))
    options = "--device cpu --duration 1ms --modes fp32,bf16 --csv - --markdown out.md"
    gate = "--compare old.json --fail-slower 10% conv64 unet128"
    run = trainprobe("bench", *options.split(), *gate.split(), cwd=tmp_path)
    assert run.status == 1, run.text
    assert "REGRESSION" in run.stderr
    rows = run.json["rows"]
    assert [(row["case"], row["mode"], row["batch_size"]) for row in rows] == [
        (case, mode, 1) for case in ("conv64", "unet128") for mode in ("fp32", "bf16")
    ]
    assert all(row["ms_per_batch"] == row["ms_per_sample"] > 0 for row in rows)
    assert rows[0]["max_error"] == 0
    assert 1e-3 < rows[1]["max_error"] < 1e-2
    listed = list(csv.DictReader(io.StringIO(run.stdout)))
    assert [float(row["ms_per_batch"]) for row in listed] == [row["ms_per_batch"] for row in rows]
    assert "## unet128, batch 1, inference, measured on cpu" in (tmp_path / "out.md").read_text()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--fail-slower 10%", "Add --compare"),
        ("--compare missing.json", "Cannot read missing.json"),
        ("--csv - --markdown -", "both name -"),
    ],
)
def test_wrong_usage(tmp_path, words, message):
    run = trainprobe("bench", *words.split(), cwd=tmp_path)
    assert (run.status, run.json) == (2, None)
    assert message in run.stderr
