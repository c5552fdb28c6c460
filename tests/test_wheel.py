"""What an installed copy gets. The other tests run from the source folder, and would not notice."""

import subprocess
import sys
import zipfile

from command import ROOT


def test_the_wheel_holds_every_file_of_the_package_and_the_command(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    source = ROOT / "src"
    files = (path for path in source.glob("trainprobe/**/[!.]*") if path.is_file())
    wanted = {path.relative_to(source).as_posix() for path in files if path.suffix != ".pyc"}
    assert {name.rpartition(".")[2] for name in wanted} >= {"py", "toml", "html", "css", "typed"}
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == wanted
        (points,) = (name for name in wheel.namelist() if name.endswith("entry_points.txt"))
        assert b"trainprobe = trainprobe.cli.main:main" in wheel.read(points)
