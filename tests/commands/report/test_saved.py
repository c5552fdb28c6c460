"""Saved results open whole, and damaged ones are refused clearly."""

import codecs
import copy
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from command import trainprobe as run
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import trainprobe

SAMPLES = Path(__file__).parent / "samples"
FROZEN = sorted(SAMPLES.glob("*.json"))


def sample(command):
    return json.loads((SAMPLES / f"{command}-v1.json").read_text())


def opened(folder, data):
    (folder / "result.json").write_text(json.dumps(data))
    return trainprobe.report(folder / "result.json")


def holds(whole, part):
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


@pytest.mark.parametrize("path", FROZEN, ids=lambda path: path.stem)
def test_frozen_samples_open_whole_and_render(path):
    result = trainprobe.report(path)
    assert holds(json.loads(result.to_json()), json.loads(path.read_text()))
    first_word = str(result).split()[0].rstrip(":")
    assert first_word in result.to_html() and first_word in result.to_markdown()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_as_windows_redirects_it(tmp_path, encoding):
    text = (SAMPLES / "fit-v1.json").read_text().replace("\n", "\r\n")
    (tmp_path / "result.json").write_bytes(codecs.encode(text, encoding))
    assert trainprobe.report(tmp_path / "result.json") == trainprobe.report(SAMPLES / "fit-v1.json")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[: len(text) // 2], "cut short"),
        (lambda text: text.replace('"schema": 1', '"schema": 2'), "Upgrade trainprobe"),
        (lambda text: text + " " * (65 << 20), "over 64 MiB"),
        (lambda text: "[1, 2]", "not a trainprobe result"),
        (lambda text: "[" * 100_000, "not JSON"),
        (lambda text: text.replace('"command": "fit"', '"command": "fly"'), "Check its command"),
        (lambda text: text.replace('"verdict": "oom"', '"verdict": 7'), r"results\[0\].verdict"),
        (lambda text: text.replace('"basis": "simulated",', "", 1), "basis is missing"),
    ],
)
def test_damage_is_refused_by_name(tmp_path, damage, message):
    (tmp_path / "result.json").write_text(damage((SAMPLES / "fit-v1.json").read_text()))
    with pytest.raises(trainprobe.UsageError, match=message):
        trainprobe.report(tmp_path / "result.json")


def places(value, path=()):
    yield path
    items = (
        value.items()
        if isinstance(value, dict)
        else enumerate(value[:2])
        if isinstance(value, list)
        else ()
    )
    for key, item in items:
        yield from places(item, (*path, key))


@settings(derandomize=True, max_examples=150, deadline=None, phases=[Phase.generate])
@given(st.sampled_from(["fit", "batch", "plan", "check", "bench"]), st.data())
def test_any_edit_renders_or_is_refused(tmp_path_factory, command, data):
    edited = holder = sample(command)
    *path, last = data.draw(st.sampled_from(list(places(edited))[1:]))
    for key in path:
        holder = holder[key]
    holder[last] = data.draw(st.sampled_from([None, 0, -1, 10**400, "x", [], {}, True]))
    folder = tmp_path_factory.getbasetemp()
    try:
        result = opened(folder, edited)
    except trainprobe.UsageError as error:
        assert "result.json" in str(error)
    else:
        assert str(result) and result.to_html() and result.to_markdown()


def test_compare_shows_what_grew(tmp_path):
    earlier = sample("fit")
    now = copy.deepcopy(earlier)
    earlier["results"][0]["verdict"] = "fits"
    now["results"][0]["breakdown_bytes"]["weights"] *= 2
    now["results"][0]["breakdown_bytes"]["context"] += 1
    now["results"][0]["step_seconds"] /= 2
    result = trainprobe.report(opened(tmp_path, now), compare=opened(tmp_path, earlier))
    found = {change.name: change.worse for change in result.changes}
    assert found == {"verdict": True, "step time": False, "weights": True}
    assert "+100%" in str(result)
    with pytest.raises(trainprobe.UsageError, match="cannot be compared"):
        trainprobe.report(SAMPLES / "fit-v1.json", compare=SAMPLES / "check-v1.json")


def test_the_command(tmp_path):
    source = SAMPLES / "fit-v1.json"
    done = run("report", source, "--html", "page.html", "--markdown", "-", cwd=tmp_path)
    assert done.status == 0 and done.stdout.startswith("### trainprobe fit")
    assert (tmp_path / "page.html").read_text().startswith("<!DOCTYPE html>")
    refused = run("report", "page.html", "--html", "page.html", cwd=tmp_path)
    assert refused.status == 2 and "both name page.html" in refused.text


def test_a_reader_that_leaves_early_costs_neither_the_file_nor_the_status(tmp_path):
    reading, writing = os.pipe()
    os.close(reading)
    words = ["report", SAMPLES / "fit-v1.json", "--html", tmp_path / "page.html"]
    done = subprocess.run([sys.executable, "-m", "trainprobe", *words], stdout=writing)
    os.close(writing)
    assert done.returncode == 0 and (tmp_path / "page.html").exists()
