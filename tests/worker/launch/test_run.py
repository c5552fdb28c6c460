"""A program must not be able to tell the launcher from Python."""

import os

import pytest

PROBE = """\
    "The docstring."
    import atexit, os, pickle, sys, threading, time
    from concurrent.futures import ThreadPoolExecutor

    class Config:
        pass

    def typed(x: int): pass

    def late(who):
        print(who, type(pickle.loads(pickle.dumps(Config()))).__name__)

    def after_main():
        threading.main_thread().join()
        late("thread")

    print(sorted(globals()), __name__, __doc__, __file__, __package__, __cached__)
    print(__spec__ and __spec__.name, type(__loader__).__name__, type(__builtins__))
    print(sys.argv, sys.path, os.getcwd(), typed.__annotations__)
    print(sys._getframe().f_code.co_filename, sys.modules["__main__"].Config is Config)
    atexit.register(late, "second")
    atexit.register(late, who="first")
    atexit.unregister(atexit.register(print))
    pool = ThreadPoolExecutor(1)
    pool.submit(time.sleep, 0.01)
    threading.Thread(target=after_main).start()
    threading.Thread(target=time.sleep, args=[600], daemon=True).start()
"""


@pytest.mark.parametrize(
    "words",
    [
        ["train.py", "--lr", "1", "-m", "two words"],
        ["./pkg/train.py"],
        ["link.py"],
        ["-m", "train", "-x"],
        ["-m", "pkg.train"],
        ["-m", "pkg"],
        ["-m", "plain.nested.train"],
    ],
    ids=" ".join,
)
def test_same_surroundings_as_python(project, words):
    for name in ("train.py", "pkg/train.py", "pkg/__main__.py", "plain/nested/train.py"):
        project.write(name, PROBE)
    project.write("pkg/__init__.py", "import sys; print('package', sys.argv)")
    os.symlink("pkg/train.py", project.folder / "link.py")
    expected = project.python(*words).stdout
    assert expected.endswith("thread Config\nfirst Config\nsecond Config\n")
    output, outcome = project.launch(*words)
    assert (output, outcome["ending"]) == (expected, "finished")
    assert not list(project.folder.rglob("__pycache__"))


@pytest.mark.parametrize(
    "source",
    [
        "import helper\ntry:\n    helper.fail()\nexcept OSError as e:\n    raise KeyError from e",
        "x = (1,\ny = 2 2\n",
        "import no_such_module",
    ],
)
def test_same_traceback_as_python(project, source):
    project.write("helper.py", "def fail():\n    open('missing')\n")
    project.write("train.py", source)
    _, outcome = project.launch("train.py")
    assert outcome["ending"] == "raised"
    assert outcome["traceback"] == project.python("train.py").stderr


@pytest.mark.parametrize(
    ("code", "ending", "detail"),
    [
        ("None", "finished", ""),
        ("0", "finished", ""),
        ("3", "exited", "The program exited with status 3."),
        ("'no data'", "exited", "The program exited with status 1: no data"),
    ],
)
def test_exit_status(project, code, ending, detail):
    project.write("train.py", f"import sys; sys.exit({code})")
    _, outcome = project.launch("train.py")
    assert (outcome["ending"], outcome["detail"]) == (ending, detail)


def test_forks_and_hidden_modules_behave_as_under_python(project):
    project.write("difflib.py", "MINE = True")
    project.write(
        "train.py",
        """\
        import difflib, multiprocessing, os, sys
        print(difflib.MINE, flush=True)
        if not os.fork():
            sys.exit(7)
        print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
        manager = multiprocessing.get_context("fork").Manager()
        multiprocessing.get_context("fork").Process(target=print, args=["child"]).start()
        """,
    )
    assert project.launch("train.py")[0] == project.python("train.py").stdout == "True\n7\nchild\n"


def test_a_stranded_thread_does_not_hide_a_failure(project):
    project.write(
        "train.py",
        "import threading\n"
        "threading.Thread(target=threading.main_thread().join).start()\n"
        "raise ValueError('bad')",
    )
    assert project.launch("train.py")[1]["detail"] == "The program raised ValueError: bad"


def test_transform_reaches_only_the_users_modules(project):
    project.write("pkg/__init__.py")
    project.write("pkg/model.py")
    project.write(
        "train.py",
        "import colorsys, cloudpickle, pkg.model\n"
        "print(MARKED, [hasattr(m, 'MARKED') for m in (pkg, pkg.model, colorsys, cloudpickle)])",
    )
    assert project.launch("train.py", transform=True)[0] == "True [True, True, False, False]\n"


@pytest.mark.parametrize("words", [["train.py"], ["-m", "train"]], ids=" ".join)
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_settings_hold_in_children_that_import_the_script(project, words, method):
    project.write(
        "train.py",
        f"""\
        import multiprocessing
        BATCH = 8
        def report(_):
            return BATCH, __name__
        if __name__ == "__main__":
            with multiprocessing.get_context({method!r}).Pool(1) as pool:
                print(BATCH, pool.map(report, [0]))
        """,
    )
    assert project.launch(*words, settings=["BATCH=3"])[0] == "3 [(3, '__mp_main__')]\n"
