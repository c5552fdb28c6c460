"""What the terminal shows without --details, and the order of the page."""

import json
from pathlib import Path

import pytest
from sharing import Sharing

import trainprobe
from trainprobe.commands.gpus.description import describe_gpus
from trainprobe.gpu.catalogue.cards import all_gpus, other_gpus
from trainprobe.render.blocks import split
from trainprobe.render.terminal import as_text

SAMPLES = Path(__file__).parent / "samples"
SCREEN = 40


def sample(command):
    return json.loads((SAMPLES / f"{command}-v1.json").read_text())


def views(data, folder):
    (folder / "result.json").write_text(json.dumps(data))
    result = trainprobe.report(folder / "result.json")
    return as_text(split(result.blocks())[0]), result


@pytest.mark.parametrize("command", ["fit", "batch", "plan", "check", "bench", "calibrate"])
def test_each_command_fits_a_screen(command, tmp_path):
    shown, _ = views(sample(command), tmp_path)
    assert 3 < len(shown.splitlines()) <= SCREEN


def test_the_list_of_cards_fits_a_screen_and_names_them_all():
    gpus = [*all_gpus(), *other_gpus()]
    shown = as_text(describe_gpus(gpus, details=False))
    assert len(shown.splitlines()) <= SCREEN
    assert {gpu.name for gpu in gpus} <= set(shown.replace(",", " ").split())


def test_what_several_cards_have_in_common_is_said_once(tmp_path):
    data = sample("fit")
    data["results"] = [
        data["results"][0]
        | {
            "gpu": gpu,
            "incomplete_reasons": ["ran 5 of 900 steps"],
            "warnings": [f"The data loader at train.py:7 sets the pace on {gpu}."],
        }
        for gpu in ("t4", "l4", "a10")
    ]
    data["results"][2]["warnings"].append("Only this card has a leak.")
    shown, result = views(data, tmp_path)
    assert all(line.endswith("INCOMPLETE.") for line in shown.splitlines()[:3])
    for text in ("ran 5 of 900 steps", "sets the pace", "It ran out of memory"):
        assert (shown.count(text), str(result).count(text)) == (1, 3)
    assert "has a leak" in shown and shown.count("What helps") == 1


def test_many_timed_cases_are_one_table(tmp_path):
    data = sample("bench")
    for key in ("rows", "recommendations"):
        data[key] = [each | {"case": f"case{n}"} for n in range(8) for each in data[key]]
    data["recommendations"][0]["accuracy_measured"] = False
    shown, result = views(data, tmp_path)
    assert len(shown.splitlines()) <= SCREEN and "case7" in shown and "speed alone" in shown
    assert "TFLOP/s" not in shown and str(result).count("TFLOP/s") >= 8


def test_the_page_gives_the_remedies_before_the_details():
    result = trainprobe.report(SAMPLES / "fit-v1.json")
    page = result.to_html()
    assert page.index("What helps") < page.index("<details open>") < page.index("Largest modules")
    assert "<details>" in result._repr_html_()


def test_the_headline_names_the_unrun_line_that_a_longer_run_may_reach(script, runner):
    name = script("""
        import torch
        model, FLAGS, seen = torch.nn.Linear(8, 8).cuda(), [False] * 3, []
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(10**9):
            model(torch.ones(8, device="cuda")).sum().backward()
            optimizer.step()
            seen.append(0)
            if FLAGS[0]: model.half()
            if FLAGS[1]: model.double()
            if FLAGS[2]: model.bfloat16()
            if len(seen) > 10**8: model.float()
    """)
    (fit,) = trainprobe.fit(name, gpu="t4", _caller=Sharing(runner)).results
    assert fit.incomplete_reasons[-1] == "train.py:12, train.py:9 and 2 more never ran"
    assert "train.py:12, train.py:9, train.py:10 and train.py:11." in fit.covers


def test_files_are_relative_and_a_checkpoint_is_named_by_its_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = ["best.pt", "a.lock", ".cache/x", *(f"out/step-4/{n}.bin" for n in range(5))]
    files = {"protection": "overlay file system", "redirected": [str(tmp_path / n) for n in names]}
    shown, _ = views(sample("fit") | files, tmp_path)
    assert "Its changes to best.pt and out/step-4/ were kept off your disk." in shown
    files["redirected"] += [str(tmp_path / n) for n in ("out", "out/logs/a/events")]
    shown, _ = views(sample("fit") | files, tmp_path)
    assert "Its changes to best.pt and out/ were kept off your disk." in shown
