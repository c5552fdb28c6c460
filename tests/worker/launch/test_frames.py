import json

import psutil

from trainprobe.worker.launch import frames


def test_only_the_users_files_are_theirs():
    assert all(map(frames.is_user_file, [__file__, "train.py", "train.ipynb, cell 3"]))
    others = [json.__file__, psutil.__file__, frames.__file__, "<frozen os>", "numpy/mtrand.pyx"]
    assert not any(map(frames.is_user_file, others))


def test_a_library_outside_site_packages_is_not_the_users(tmp_path):
    for package in ("installed", "diffusers", "mine"):
        (tmp_path / package).mkdir()
        (tmp_path / package / "__init__.py").touch()
    for name, listed in (("installed", "installed/__init__.py"), ("mine", "mine.pth")):
        (tmp_path / f"{name}-1.dist-info").mkdir()
        (tmp_path / f"{name}-1.dist-info/RECORD").write_text(f"{listed},,")
    files = {
        name: str(tmp_path / name / "layers.py") for name in ("installed", "diffusers", "mine")
    }
    assert [name for name, file in files.items() if frames.is_user_file(file)] == ["mine"]
