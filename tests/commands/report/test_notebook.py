"""The magics and the functions in a real kernel: progress, verdicts and then the result."""

import pytest
from command import TRAIN

# The clock that the program sees does not wait, but a thread's time-out does.
SLOW = "import threading\nthreading.Event().wait(10.5)\n"
CELLS = {
    "load": "%load_ext trainprobe\nimport trainprobe",
    "batch": "%%trainprobe batch --gpu t4 --max 2 --show-output --set BATCH={batch}\n"
    "!ls\nimport beside\n" + TRAIN,
    "kept": "print(_.batch_size)",
    "refused": "%%trainprobe fit --gpu t44\npass",
    "listing": "%trainprobe gpus",
    "magic": "%%trainprobe fit --gpu t4\n" + SLOW + TRAIN,
    "function": "trainprobe.fit('beside.py', gpu='t4,l4')",
}


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    """Each cell's final outputs, all that its status showed on the way, and the folder."""
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    folder, names = tmp_path_factory.mktemp("notebook"), list(CELLS)
    (folder / "beside.py").write_text(f"if __name__ == '__main__': exec({TRAIN!r})")
    shown = {name: [] for name in names}

    class Client(nbclient.NotebookClient):
        def process_message(self, message, cell, index):
            if message["msg_type"] == "update_display_data":
                shown[names[index]].append(message["content"]["data"]["text/plain"])
            return super().process_message(message, cell, index)

    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS.values())))
    Client(notebook, kernel_name="python3", allow_errors=True, timeout=300).execute(cwd=folder)
    return dict(zip(names, (cell.outputs for cell in notebook.cells), strict=True)), shown, folder


def text_of(outputs):
    return "".join(output.get("text") or output["data"]["text/plain"] for output in outputs)


def test_a_cell_gives_its_report_and_its_result(ran):
    outputs, _, folder = ran
    report = outputs["batch"][-1].data
    assert "<svg" in report["text/html"] and report["text/plain"].startswith("2 FITS")
    assert "trained" in text_of(outputs["batch"][:-1])
    assert text_of(outputs["kept"]) == "2\n"
    assert [path.name for path in folder.iterdir() if path.name != "__pycache__"] == ["beside.py"]


def test_a_mistake_and_a_listing_are_plain_text(ran):
    outputs, _, _ = ran
    assert "t44" in text_of(outputs["refused"]) and "Traceback" not in text_of(outputs["refused"])
    assert "a100-40gb" in text_of(outputs["listing"]) and "\x1b" not in text_of(outputs["listing"])


@pytest.mark.parametrize("cell", ["magic", "function"])
def test_progress_and_verdicts_show_until_the_result_replaces_them(ran, cell):
    outputs, shown, _ = ran
    assert any("trial 1 on a virtual t4" in text for text in shown[cell])
    first = next(text for text in shown[cell] if "FITS" in text)
    assert first.startswith("FITS on t4") and "FITS on l4" not in first
    assert text_of(outputs[cell]).startswith("FITS on t4")
    assert "at work" not in text_of(outputs[cell])
