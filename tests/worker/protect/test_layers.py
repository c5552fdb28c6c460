"""Each layer by itself, with the standard library and child processes."""

import os
import subprocess
import sys

import pytest
from worker.protect.protected import IS_ROOT, Project

from trainprobe.errors import UsageError
from trainprobe.worker.protect import guard

CASES = [("overlay", False), ("overlay", True), ("redirect", False), ("redirect,landlock", True)]


@pytest.fixture(params=CASES, ids=lambda case: case[0] + "-stranger" * case[1])
def project(request):
    with Project.make(*request.param) as made:
        yield made
        made.assert_untouched()


def test_changes_are_read_back_and_listed(project):
    project.run(
        """
        Path("best.pt").write_text("noise")
        with open("log.txt", "a") as log:
            assert log.name == "log.txt"
            log.write("two")
        assert open("log.txt").read() == "one\\ntwo"
        rename("runs", "old")
        assert sorted(glob.glob("**/*.txt", recursive=True)) == [
            "log.txt", "old/a/1.txt", "old/b.txt"]
        shutil.rmtree("old")
        os.makedirs("out/deep")
        with tempfile.NamedTemporaryFile("w", dir="out", delete=False) as partial:
            partial.write("atomic")
        os.replace(partial.name, "out/deep/last.pt")
        shutil.copy2("best.pt", Path.home() / "copy.pt")
        tempfile.mkstemp()
        os.chdir("out")
        assert Path.cwd().parent.name == "my, project: 1"
        Path("made.py").write_text("VALUE = 3")
        import made
        assert made.VALUE == 3
        """,
        before="from os import rename",
    )
    later = project.run("print(open('best.pt').read(), open('out/deep/last.pt').read())")
    assert later[1] == "noise atomic"
    assert project.redirected() == [
        "../home/copy.pt", "best.pt", "log.txt", "out/deep/last.pt", "out/made.py", "runs"
    ]  # fmt: skip
    assert not (project.base / "home/copy.pt").exists()


def test_links_do_not_let_writes_through(project):
    project.run(
        """
        os.symlink(os.path.abspath("best.pt"), "../kept/soft")
        os.link("log.txt", "hard")
        Path("../kept/soft").write_text("noise")
        Path("hard").write_text("noise")
        assert Path("best.pt").read_text() == "noise"
        """
    )


def test_python_children_share_the_view(project):
    if project.stranger:
        pytest.skip("the interpreter may lie in root's home")
    lines = project.run(
        """
        import multiprocessing
        Path("best.pt").write_text("parent")
        child = "import os; os.replace('best.pt', 'log.txt')"
        subprocess.run([sys.executable, "-c", child], env={}, check=True)
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            pool.apply(shutil.rmtree, ["runs"])
            print(pool.apply(os.listdir), os.listdir(), open("log.txt").read())
        """
    )
    assert lines[1] == "['log.txt'] ['log.txt'] parent"


def test_only_kept_paths_and_download_caches_are_real(project):
    names = [
        "kept/record",
        "home/.cache/huggingface/hub/models--a--b/weights",
        "home/.cache/torch/hub/checkpoints/resnet.pth",
        "home/.cache/huggingface/datasets/mapped.arrow",
    ]
    project.run(
        f"""
        for name in {names}:
            Path("..", name).parent.mkdir(parents=True, exist_ok=True)
            Path("..", name).write_text("x")
        """
    )
    assert [(project.base / name).exists() for name in names] == [True, True, True, False]


@pytest.mark.parametrize("cache", [".", "..", "runs", "~", "new"])
def test_a_cache_variable_does_not_open_the_project(project, cache):
    project.run("open('best.pt', 'w'); os.remove('runs/b.txt')", HF_HUB_CACHE=cache)


@pytest.mark.parametrize("stranger", [False, True])
def test_overlay_takes_any_program_and_leaves_no_mount(stranger):
    with Project.make("overlay", stranger) as project:
        lines = project.run("os.system('echo shell > best.pt; rm -r runs; ls; cat best.pt')")
        assert lines == ["overlay file system", "best.pt", "log.txt", "shell"]
        project.assert_untouched()
        with open("/proc/self/mountinfo") as mounts:
            assert str(project.base) not in mounts.read()


@pytest.mark.parametrize("stranger", [False, True])
def test_a_project_with_a_mount_inside(stranger):
    if not IS_ROOT or subprocess.run(["unshare", "-m", "true"], check=False).returncode:
        pytest.skip("mounting needs privileges")
    with Project.make("overlay,redirect", stranger) as project:
        lines = project.run(
            """
            for name in ("best.pt", "runs/data"):
                Path(name).write_text("noise")
            os.replace("best.pt", "runs/best.pt")
            print(sorted(os.listdir()), open("runs/best.pt").read())
            os.lseek(real, 0, 0)
            print(os.read(real, 9))
            """,
            before="""
            from trainprobe.worker.protect import linux
            linux.call("unshare", linux.NEW_MOUNTS)
            linux.mount("", "/", linux.RECURSIVE | linux.SLAVE)
            linux.mount("tmpfs", "runs", 0, "tmpfs")
            real = os.open("runs/data", os.O_RDWR | os.O_CREAT)
            os.write(real, b"real")
            os.chown("runs/data", os.stat(".").st_uid, os.stat(".").st_gid)
            os.chown("runs", os.stat(".").st_uid, os.stat(".").st_gid)
            """,
        )
        assert lines[1:] == ["['log.txt', 'runs'] noise", "b'real'"]
        project.assert_untouched()


def test_no_mount_propagates_from_a_shared_root():
    if not IS_ROOT or subprocess.run(["unshare", "-m", "true"], check=False).returncode:
        pytest.skip("mounting needs privileges")
    with Project.make("overlay") as project:
        lines = project.run(
            "",
            before="""
            from trainprobe.worker.protect import linux
            linux.call("unshare", linux.NEW_MOUNTS)
            linux.mount("", "/", linux.RECURSIVE | linux.SLAVE)
            linux.mount("", "/", linux.RECURSIVE | 1 << 20)  # Shared, as under systemd.
            mounts = linux.mounts()
            if os.fork():
                os.wait()
                sys.exit(print(linux.mounts() == mounts))
            """,
        )
    assert lines == ["overlay file system", "True"]


def test_a_folder_shared_with_a_group_gets_the_redirect():
    with Project.make("", stranger=True) as project:
        os.chown(project.folder / "best.pt", -1, 0)
        lines = project.run("Path('best.pt').write_text('noise')")
        assert lines[0].startswith("Python redirect")
        project.assert_untouched()


@pytest.mark.parametrize("stranger", [False, True])
def test_landlock_refuses(stranger):
    with Project.make("landlock", stranger) as project:
        lines = project.run(
            """
            for change in (lambda: open("best.pt", "w"), lambda: os.rename("runs", "old"),
                           lambda: os.remove("log.txt"), lambda: os.mkdir("new")):
                try:
                    change()
                except PermissionError:
                    print("refused")
            print(os.system("echo shell > best.pt") != 0, open("best.pt").read())
            open("../kept/record", "w"), open(os.devnull, "w"), tempfile.mkstemp()
            """
        )
        assert lines[1:] == ["refused"] * 4 + ["True trained"]
        project.assert_untouched()


def test_redirect_refuses_what_goes_around_it():
    with Project.make("redirect") as project:
        lines = project.run(
            """
            try:
                io.FileIO("best.pt", "w")
            except PermissionError:
                print("refused")
            """
        )
        assert lines == ["Python redirect (other programs can write)", "refused"]
        project.assert_untouched()


def test_changes_are_listed_after_an_abrupt_exit(project):
    project.run("open('best.pt', 'w'); os.chmod('runs', 0o500); os._exit(0)")
    assert project.redirected() == ["best.pt"]
    assert os.stat(project.folder / "runs").st_mode & 0o200


def test_only_the_bytecode_of_installed_packages_is_kept(project, monkeypatch):
    library = project.base / "home"
    (library / "installed.py").touch()
    project.run(
        """
        Path("mine.py").touch()
        sys.path.append(str(Path.home()))
        sys.dont_write_bytecode = False
        import installed, mine
        for suffix in ("nbi", "pt"):  # Numba's index, and something of the program's own
            Path.home().joinpath("__pycache__", f"installed.f.{suffix}").touch()
        """
    )
    assert not (library / "__pycache__").exists()
    monkeypatch.setattr("site.getsitepackages", lambda: [str(library)])
    guard.remove(project.base / "scratch")
    kept = sorted((path.name[:10], path.suffix) for path in library.glob("__pycache__/*"))
    assert kept == [("installed.", ".nbi"), ("installed.", ".pyc")]


def test_an_unknown_layer_is_a_usage_error(monkeypatch):
    monkeypatch.setenv("TRAINPROBE_PROTECTION", "overlay,chroot")
    with pytest.raises(UsageError, match="chroot"):
        guard.layers()


def test_the_guard_does_not_import_torch():
    code = "import sys, trainprobe.worker.protect.guard; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
