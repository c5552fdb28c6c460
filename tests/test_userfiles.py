from pathlib import Path

import pytest

from trainprobe.errors import UsageError
from trainprobe.userfiles import read_toml

TEXT = 'SM-Count = 4\n[Tool.TrainProbe]\nTitle = "Größe-1"\n'


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32"])
def test_reads_the_same_however_saved(tmp_path: Path, encoding, mark, newline) -> None:
    path = tmp_path / "a.toml"
    path.write_bytes((mark + TEXT.replace("\n", newline)).encode(encoding))
    assert read_toml(path) == {"sm_count": 4, "tool": {"trainprobe": {"title": "Größe-1"}}}


def test_no_break_spaces_from_a_web_page(tmp_path: Path) -> None:
    (tmp_path / "a.toml").write_text("a\u00a0=\u00a01", encoding="utf-8")
    assert read_toml(tmp_path / "a.toml") == {"a": 1}


def test_one_table_leaves_other_tools_alone(tmp_path: Path) -> None:
    path = tmp_path / "pyproject.toml"
    path.write_text(TEXT + "[Tool.other]\nPATH = 1\npath = 2\n", encoding="utf-8")
    assert read_toml(path, ("tool", "trainprobe")) == {"title": "Größe-1"}
    assert read_toml(path, ("tool", "absent")) == {}


def test_a_table_is_found_beside_parents_in_another_case(tmp_path: Path) -> None:
    path = tmp_path / "pyproject.toml"
    path.write_text("[tool.ruff]\nfix = true\n" + TEXT.split("\n", 1)[1], encoding="utf-8")
    assert read_toml(path, ("tool", "trainprobe")) == {"title": "Größe-1"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a-b = 1\nA_B = 2", "'a-b' and 'A_B' are the same key"),
        (b"a = 1\nmemory = 16 GiB\n", "line 2.*memory = 16 GiB"),
        (b'a = "cut', "not valid TOML"),
        (b'a = "\xe9"', "Save it as UTF-8"),
        (b"#" * (2**20 + 1), "too large"),
        (b"a = " + b"[" * 5000, "nested too deeply"),
    ],
    ids=["twice", "unquoted", "truncated", "latin-1", "huge", "deep"],
)
def test_refusals(tmp_path: Path, content: bytes, message: str) -> None:
    (tmp_path / "a.toml").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        read_toml(tmp_path / "a.toml")


def test_a_folder_is_refused(tmp_path: Path) -> None:
    with pytest.raises(UsageError, match="Cannot read"):
        read_toml(tmp_path)
