"""What a release offered is still there. The frozen files beside this one are never edited."""

import json
from pathlib import Path

import pytest
from command import trainprobe as run
from released import surface

import trainprobe

RELEASES = sorted(Path(__file__).parent.glob("*.json"))


@pytest.fixture(params=RELEASES, ids=lambda path: path.stem)
def released(request):
    return json.loads(request.param.read_text())


def test_public_names_remain(released):
    assert set(released["names"]) <= set(trainprobe.__all__)
    assert issubclass(trainprobe.UsageError, ValueError)


def test_options_are_read_as_they_were(released):
    today = surface.options()
    for command, flags in released["options"].items():
        assert {flag: today[command].get(flag) for flag in flags} == flags, command


def test_parameters_keep_their_places_and_defaults(released):
    today = surface.parameters()
    for function, parameters in released["parameters"].items():
        assert {name: today[function].get(name) for name in parameters} == parameters, function
        added = [today[function][name] for name in today[function].keys() - parameters.keys()]
        assert all(each["default"] != "required" for each in added), function


def test_json_keys_remain(released):
    today = surface.keys()
    for result, keys in released["keys"].items():
        assert set(keys) - set(today[result]) == set(), result


@pytest.mark.parametrize(
    ("command", "part", "changes", "status"),
    [
        ("fit", "results", {"verdict": "fits"}, 0),
        ("fit", "results", {"verdict": "tight"}, 0),
        ("fit", "results", {"verdict": "oom"}, 1),
        ("fit", "results", {"verdict": "unknown"}, 3),
        ("batch", "results", {"verdict": "fits", "batch_size": 8}, 0),
        ("batch", "results", {"verdict": "oom", "batch_size": None}, 1),
        ("batch", "results", {"verdict": "unknown", "batch_size": None}, 3),
        ("plan", "results", {"verdict": "fits", "fits_budget": True}, 0),
        ("plan", "results", {"verdict": "fits", "fits_budget": False}, 1),
        ("plan", "results", {"verdict": "oom", "fits_budget": None}, 1),
        ("plan", "results", {"verdict": "fits", "fits_budget": None}, 3),
        ("check", "checks", {"status": "pass"}, 0),
        ("check", "checks", {"status": "fail"}, 1),
        ("check", "checks", {"status": "skip"}, 3),
        ("bench", "rows", {"status": "ok"}, 0),
        ("bench", "rows", {"status": "oom"}, 1),
    ],
)
def test_exit_status_of_each_answer(tmp_path, command, part, changes, status):
    saved = json.loads((surface.SAMPLES / f"{command}-v1.json").read_text())
    saved[part] = [entry | changes for entry in saved[part]]
    (tmp_path / "result.json").write_text(json.dumps(saved))
    assert trainprobe.report(tmp_path / "result.json").exit_status == status


@pytest.mark.parametrize("command", ["fit", "batch", "plan", "check", "bench", "report"])
def test_wrong_usage_is_status_2(command):
    assert run(command, "no-such-file.py").status == 2
