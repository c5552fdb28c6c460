"""--mount, under each layer of protection."""

import os

import pytest
from worker.protect.protected import Project

from trainprobe.errors import UsageError
from trainprobe.worker.protect.mounts import parse_mounts, suggestion


@pytest.mark.parametrize("stranger", [False, True])
@pytest.mark.parametrize(
    "layers", ["overlay,redirect", "redirect,landlock", "redirect", "landlock"]
)
def test_the_program_sees_the_folder_and_cannot_harm_it(layers, stranger):
    with Project.make(layers, stranger) as project:
        mounts = parse_mounts([f"/kaggle/input/set={project.folder}/runs"], str(project.folder))
        lines = project.run(
            """
            print(os.listdir("/kaggle/input"), open("../input/set/b.txt").read())
            print(*sorted(Path("/kaggle/input").rglob("*.txt")))
            print([name for name, _, _ in os.walk("/kaggle/input")])
            Path("/kaggle/working/best.pt").write_text("junk")
            Path("/kaggle/input/set/helper.py").write_text("X = 5")
            os.remove("/kaggle/input/set/b.txt")
            sys.path.append("/kaggle/input/set")
            sys.dont_write_bytecode = True
            import helper
            print(open("best.pt").read(), helper.X, os.path.exists("runs/b.txt"))
            """,
            mounts=mounts,
        )
        project.assert_untouched()
        assert project.redirected() == ["best.pt", "runs/b.txt", "runs/helper.py"]
        assert not (project.base / "input").exists()
    assert not os.path.exists("/kaggle")
    assert lines[1:] == [
        "['set'] b",
        "/kaggle/input/set/a/1.txt /kaggle/input/set/b.txt",
        "['/kaggle/input', '/kaggle/input/set', '/kaggle/input/set/a']",
        "junk 5 False",
    ]


@pytest.mark.parametrize("layers", ["overlay,redirect", "redirect"])
def test_native_readers_imports_and_children_see_it(layers):
    with Project.make(layers) as project:
        (project.folder / "runs/shipped.py").write_text("X = 7")
        lines = project.run(
            """
            import pyarrow.csv
            print(pyarrow.csv.read_csv("/absent/all/log.txt").column_names)
            sys.path.append("/absent/all/runs")
            import shipped
            print(shipped.X, flush=True)
            subprocess.run([sys.executable, "-c", "print(open('/absent/all/best.pt').read())"])
            """,
            mounts={"/absent/all": str(project.folder)},
        )
    assert lines[1:] == ["['one']", "7", "trained"]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (["/data"], "PATH=FOLDER"),
        (["/data=gone"], "gone is not a folder"),
        (["/=a"], "would hide"),
        (["a/inner=a"], "inside the other"),
        (["/data=a", "/data=."], "given twice"),
    ],
)
def test_bad_mounts(tmp_path, monkeypatch, given, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a").mkdir()
    with pytest.raises(UsageError, match=message):
        parse_mounts(given, str(tmp_path))


def test_only_a_folder_of_another_machine_suggests_a_mount(tmp_path):
    missing = FileNotFoundError(2, "No such file", "/kaggle/input/leaf/train.csv")
    assert "--mount /kaggle/input/leaf=FOLDER" in suggestion([missing])
    assert "--mount /content/bert=" in suggestion([OSError("Repo id is wrong: '/content/bert'.")])
    assert suggestion([FileNotFoundError(2, "No such file", str(tmp_path / "x.csv"))]) == ""
    assert suggestion([FileNotFoundError(2, "No such file", "data/x.csv")]) == ""
    assert suggestion([ValueError("1 /absent 2")]) == ""
