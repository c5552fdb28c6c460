"""Recommendations, comparisons and reports, from timings that are made up."""

import csv
import io
import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from trainprobe import UsageError
from trainprobe.commands.bench.baseline import read_baseline
from trainprobe.commands.bench.description import BenchResult, bench_csv
from trainprobe.commands.bench.regressions import compare
from trainprobe.commands.bench.rows import recommend, rows_of
from trainprobe.records.bench_trials import Contest, ModeTimes
from trainprobe.records.modes import parse_mode
from trainprobe.render import markdown
from trainprobe.render.spreadsheet import to_csv

HERE = Path(__file__).parent
ROW = {"case": "conv64", "mode": "fp32", "batch_size": 1, "ms_per_batch": 1.0}


def timing(name, ms, error=0.0, status="ok", noise=0.001):
    seconds = [ms / 1e3 * (1 + noise * (n % 3 - 1)) for n in range(21)] if ms else []
    return ModeTimes(parse_mode(name), status, seconds=seconds, error=error)


def result_of(*timings, case="conv64", size=1, step="inference", tolerance=0.01, **fields):
    contest = Contest(case, size, step, list(timings), flops=1e9)
    return BenchResult(
        rows=rows_of(contest, "cuda", simulated=False),
        recommendations=[recommend(contest, "cuda", "cuda", tolerance)],
        tolerance=tolerance,
        **fields,
    )


def earlier(tmp_path, content):
    (tmp_path / "old.json").write_text(content if isinstance(content, str) else json.dumps(content))
    return read_baseline(tmp_path / "old.json")


@pytest.mark.parametrize(("tolerance", "mode"), [(0.1, "bf16"), (0.001, "tf32"), (0, "fp32")])
def test_the_fastest_mode_within_the_tolerance_wins(tolerance, mode):
    result = result_of(
        timing("fp32", 10),
        timing("tf32", 5, 1e-3),
        timing("bf16", 2, 2e-2),
        timing("fp16", 1, None, "non-finite"),
        timing("bf16+compile", 1, None),
        tolerance=tolerance,
    )
    assert result.recommendations[0].mode == mode
    assert [row.speedup for row in result.rows[:3]] == pytest.approx([1, 2, 5])


def test_a_tie_goes_to_the_plainer_mode():
    result = result_of(timing("channels-last", 9.95), timing("fp32", 10))
    assert [row.standing for row in result.rows] == ["tie", "baseline"]
    assert result.recommendations[0].mode == "fp32"


def test_too_few_rounds_are_not_called_a_tie():
    slow, fast = timing("fp32", 10), timing("bf16", 2)
    del slow.seconds[5:], fast.seconds[5:]
    result = result_of(slow, fast)
    assert (result.rows[1].standing, result.recommendations[0].mode) == (None, "bf16")
    assert "too few rounds" in result.recommendations[0].reason


def test_nothing_is_recommended_beyond_the_tolerance():
    assert result_of(timing("bf16", 1, 0.5)).recommendations[0].mode is None


def test_the_lines_turn_the_mode_on():
    mode = "fp16+autotune+channels-last+compile"
    code = result_of(timing(mode, 1), step="training").recommendations[0].code
    text = "\n".join(code)
    compile(text, "advice", "exec")
    for words in ("benchmark = True", "channels_last", "torch.compile", "float16", "GradScaler"):
        assert words in text
    strict = result_of(timing("fp32", 1)).recommendations[0].code
    assert strict == ["torch.backends.cudnn.allow_tf32 = False"]


@pytest.mark.parametrize(
    ("now", "change", "status"),
    [
        (timing("fp32", 1.3), "slower", 1),
        (timing("fp32", 1.05), "slower", 0),
        (timing("fp32", 1.3, noise=0.4), "tie", 0),
        (timing("fp32", 0.5), "faster", 0),
        (timing("fp32", None, status="oom"), "broken", 1),
    ],
)
def test_a_regression_must_pass_the_limit_and_the_noise(tmp_path, now, change, status):
    result = result_of(now, timing("bf16", 1), fail_slower=0.1)
    compare(result, earlier(tmp_path, {"rows": [ROW]}))
    assert ([each.change for each in result.comparisons], result.exit_status) == ([change], status)


@pytest.mark.parametrize("other", [{"batch_size": 2}, {"step": "training"}, {"case": "matmul"}])
def test_a_gate_that_matched_nothing_does_not_pass(tmp_path, other):
    result = result_of(timing("fp32", 1), fail_slower=0.1)
    compare(result, earlier(tmp_path, [ROW | other]))
    assert result.exit_status == 3


def test_the_minimal_form_is_read_and_another_machine_is_named():
    result = result_of(timing("channels_last+FP16", 1), size=32, environment={"device": "H100"})
    compare(result, read_baseline(HERE / "sample_minimal.json"))
    assert [each.ratio for each in result.comparisons] == [2]
    assert "the device was Tesla T4 and is H100" in result.warnings[0]


def test_a_saved_result_of_schema_1_is_read():
    saved = read_baseline(HERE / "sample_result_v1.json")
    assert [(row.mode.name, row.step, row.basis) for row in saved.rows] == [
        ("fp32", "inference", "measured"),
        ("bf16", "inference", "measured"),
    ]
    assert all(row.ms_range[0] <= row.ms <= row.ms_range[1] for row in saved.rows)


def test_loose_spellings_are_read_and_foreign_modes_are_named(tmp_path):
    loose = {"Case": " conv64", "mode": "Float32", "batch-size": "4", "ms_per_sample": "0.5"}
    read = earlier(tmp_path, "\ufeff" + json.dumps([loose, ROW | {"mode": "int8"}]))
    assert [(row.case, row.mode.name, row.batch_size, row.ms) for row in read.rows] == [
        ("conv64", "fp32", 4, 2.0)
    ]
    assert "int8" in read.warnings[0]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "not valid JSON"),
        ("case,mode\n", "not valid JSON"),
        ('{"rows": [], "rows": [1]}', "twice"),
        ({"command": "fit", "results": []}, "a result of fit"),
        ({"schema": 2, "rows": [ROW]}, "schema 2"),
        ({"results": [ROW]}, "no list of rows"),
        ({"rows": []}, "no timed row"),
        ([ROW, 3], "row 2: it is not an object"),
        ([ROW | {"ms_per_batch": "1,5"}], "ms_per_batch is '1,5'"),
        ([ROW | {"ms_per_batch": 0}], "above zero"),
        ([ROW | {"ms_per_batch": float("nan")}], "above zero"),
        ([ROW | {"batch_size": True}], "batch_size"),
        ([ROW | {"batch_size": 1.5}], "whole number"),
        ([ROW | {"case": None}], "case is missing"),
        ([ROW | {"ms_per_batch_range": [2, 3]}], "around ms_per_batch"),
    ],
)
def test_bad_files_are_refused_with_the_cause(tmp_path, content, words):
    with pytest.raises(UsageError, match=words):
        earlier(tmp_path, content)


def test_user_text_stays_text_in_every_report():
    name = "=1+1|[red]<b>*x*\x1b[2J"
    shown = name.removesuffix("\x1b[2J")
    result = result_of(timing("fp32", 1), timing("bf16+channels-last", 0.5), case=name, size=32)
    assert f"{shown}, batch 32" in str(result)
    assert "bf16+channels-last 0.500" in " ".join(str(result).split())
    first, second = csv.DictReader(io.StringIO(bench_csv(result)))
    assert (first["case"], first["peak_bytes"]) == (f"'{shown}", "")
    assert float(second["speedup"]) == pytest.approx(2)
    page = MarkdownIt().enable("table").render(result.to_markdown())
    assert "=1+1|[red]&lt;b&gt;*x*" in page
    assert page.count("<tr>") == 3


AWKWARD = st.text("ab1 \t\n\r.,;\"'=+-@|*_`[]()<>&#\\!~:/", max_size=12)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(AWKWARD)
def test_no_cell_is_a_formula_under_either_separator(text):
    written = to_csv(["a", "b"], [[1, text]])
    assert [len(row) for row in csv.reader(io.StringIO(written))] == [2, 2]
    for separator in ",;":
        cells = [c for row in csv.reader(io.StringIO(written), delimiter=separator) for c in row]
        assert not any(cell.lstrip().startswith(tuple("=+-@")) for cell in cells)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(AWKWARD.filter(str.strip))
def test_escaped_markdown_renders_as_itself(text):
    opening, inline, _ = MarkdownIt().enable("strikethrough").parse(markdown.escape(text))
    assert opening.type == "paragraph_open"
    assert [(part.type, part.content) for part in inline.children] == [
        ("text", " ".join(text.split()))
    ]
