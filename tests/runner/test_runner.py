import os
import re
import signal
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from trainprobe.errors import UsageError
from trainprobe.records.trial import Trial
from trainprobe.runner import memory
from trainprobe.runner.runner import Runner
from trainprobe.runner.targets import parse_target
from trainprobe.worker.processes import is_alive

TASKS = str(Path(__file__).parent)
MIB = 2**20
PARTIAL = "import trial_tasks as t; t.channel.partial(t.Record(findings='so far'))\n"
DAEMON = """\
import os, sys, time
reader, writer = os.pipe()
if not os.fork():
    os.setsid()
    if os.fork():
        os._exit(0)
    os.write(writer, str(os.getpid()).encode())
    time.sleep(600)
print(os.getpid(), os.read(reader, 20).decode())
"""

heard = {"progress": [], "echo": []}


@pytest.fixture(scope="module")
def runner():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", TASKS, prepend=os.pathsep)
        with Runner(heard["progress"].append, heard["echo"].append) as shared:
            yield shared


@pytest.fixture
def run(runner, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(source="", task="launch", scratch=None, using=runner, options=None, **fields):
        Path("train.py").write_text(textwrap.dedent(source))
        trial = Trial(
            parse_target(["train.py"]),
            device="cpu",
            task=SimpleNamespace(entry=f"trial_tasks:{task}", options=options),
            **fields,
        )
        return using.run(trial, scratch=scratch)

    return run


def gone(pids):
    return not any(psutil.pid_exists(pid) and is_alive(psutil.Process(pid)) for pid in pids)


def test_surroundings_and_interleaved_output(run, monkeypatch):
    monkeypatch.setenv("LATER", "2")
    Path("helper.py").touch()
    source = """\
        import helper, os, sys
        print(repr(sys.stdin.read()), os.getpgid(0) == os.getpid())
        print("é", file=sys.stderr)
        print(*map(os.environ.get, ["MINE", "LATER", "MPLBACKEND", "CUDA_VISIBLE_DEVICES"]))
    """
    record = run(source, environment={"MINE": "1"})
    assert (record.ending, record.output) == ("finished", "'' True\né\n1 2 Agg \n")
    assert record.protection and record.seconds > 0 and record.host_peak_bytes > 10 * MIB
    assert run("import os; print('MINE' in os.environ)").output == "False\n"
    assert sorted(os.listdir()) == ["helper.py", "train.py"]


def test_trials_do_not_share_random_state(run):
    source = "import random, numpy.random as n; print(random.random(), n.rand())"
    first, second = run(source).output.split(), run(source).output.split()
    assert len(set(first + second)) == 4


def test_finish_from_a_thread_flushes_and_relays(run):
    heard["progress"].clear(), heard["echo"].clear()
    with ThreadPoolExecutor(1) as pool:
        record = pool.submit(run, task="finish_in_thread", options={"a": 1}).result()
    assert (record.ending, record.findings) == ("stopped", {"a": 1})
    assert record.output == "".join(heard["echo"]) == "unfinished line"
    assert [text.rpartition(": ")[2] for text in heard["progress"][1:]] == ["one", "two"]


def test_a_forked_child_cannot_speak_for_the_trial(run):
    source = """\
        import os, trial_tasks as t
        if not os.fork():
            t.channel.partial(t.Record(findings="child"))
            t.channel.finish(t.Record("oom"))
        os.wait()
        os._exit(0)
    """
    record = run(source)
    assert (record.ending, record.findings) == ("exited", None)


def test_errors_of_the_task(run):
    with pytest.raises(UsageError, match="no such model"):
        run(task="refuse")
    record = run(task="break_down")
    assert record.ending == "raised" and "bug in trainprobe" in record.detail
    assert "KeyError" in record.traceback


@pytest.mark.parametrize(
    ("source", "ending", "detail"),
    [
        ("import os; os._exit(4)", "exited", "status 4"),
        ("import os; os.kill(os.getpid(), 9)", "killed", "SIGKILL.*out of memory"),
        ("import os; os.kill(os.getpid(), 15)", "killed", "SIGTERM"),
        ("import ctypes; ctypes.string_at(0)", "killed", r"SIGSEGV, at .*train\.py, line 2"),
        ("import threading; threading.Event().wait()", "timeout", r"1 s, at .*train\.py, line 2"),
    ],
)
def test_abrupt_endings_keep_the_partial_record(run, source, ending, detail):
    no_core = "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); "
    record = run(no_core + PARTIAL + source, timeout=1 if ending == "timeout" else 60)
    assert (record.ending, record.findings) == (ending, "so far")
    assert re.search(detail, record.detail)
    assert (source in record.traceback) == ("line" in detail)
    assert "trainprobe/launch" not in record.traceback


def test_a_dead_server_is_a_record_and_is_replaced(run):
    record = run("import os, time; print(os.getpid()); os.kill(os.getppid(), 9); time.sleep(600)")
    assert record.ending == "killed"
    psutil.wait_procs([p for p in psutil.process_iter() if p.pid == int(record.output)], 1)
    assert gone([int(record.output)])
    assert run().ending == "finished"


@pytest.mark.parametrize(
    "source",
    [
        "import time; x = b'1' * 2**28; time.sleep(600)",
        "x = b'1' * 2**28",
        "import os, time; x = b'1' * 2**28 if not os.fork() else 0; time.sleep(600)",
    ],
    ids=["held", "brief", "in a child"],
)
def test_memory_limit_on_the_cpu(run, source):
    limit = run().host_peak_bytes + 128 * MIB
    assert run(memory_bytes=limit).ending == "finished"
    record = run(source, memory_bytes=limit, timeout=30)
    assert record.ending == "host-memory" and record.host_peak_bytes > limit


def test_a_full_machine_stops_only_a_worker_that_grows(run, monkeypatch):
    monkeypatch.setattr(memory, "rooms", lambda cgroups: [memory.Room(2**33, MIB)])
    assert run("import time; time.sleep(0.1)").ending == "finished"
    record = run("import time; time.sleep(0.3); x = b'1' * 2**28; time.sleep(600)", timeout=30)
    assert record.ending == "host-memory" and "this machine's 8.00 GiB" in record.detail


def test_endless_output_keeps_its_head_and_tail(run):
    output = run("print('first'); print('x' * 5_000_000); print('last')").output
    assert output.startswith("first\n") and output.endswith("last\n") and len(output) < 300_000


def test_a_shared_scratch_outlives_its_trial(run, runner):
    scratch = runner.new_scratch()
    record = run("open('saved', 'w').write('weights')", scratch=scratch)
    assert record.redirected == [os.path.realpath("saved")] and not os.path.exists("saved")
    assert run("print(open('saved').read())", scratch=scratch).output == "weights\n"
    assert run("open('saved')").ending == "raised"
    assert list(scratch.parent.glob("scratch-*")) == [scratch]


def test_no_daemon_outlives_its_trial(run):
    assert gone(map(int, run(DAEMON).output.split()))


@pytest.mark.skipif(sys.platform != "linux", reason="looks in /dev/shm")
def test_a_stopped_program_leaves_no_shared_memory(run):
    source = """\
        import trial_tasks as t
        from multiprocessing.shared_memory import SharedMemory
        block = SharedMemory(create=True, size=64)
        t.channel.finish(t.Record("stopped", findings=block.name))
    """
    record = run(source)
    assert not Path("/dev/shm", record.findings).exists() and record.output == ""


def test_without_fork_each_trial_is_a_fresh_process(run, monkeypatch):
    monkeypatch.setattr("trainprobe.runner.runner.can_fork", lambda device: False)
    Path("pickle.py").write_text("raise SystemExit('the working folder hid the standard library')")
    with Runner() as fresh:
        record = run(DAEMON + PARTIAL + "os._exit(5)", using=fresh)
        assert (record.detail, record.findings) == ("The program exited with status 5.", "so far")
        assert gone(map(int, record.output.split()))


SUPERVISOR = """\
import sys
from types import SimpleNamespace
from trainprobe.records.trial import Trial
from trainprobe.runner.runner import Runner
from trainprobe.runner.targets import parse_target
assert "torch" not in sys.modules
with Runner(echo=lambda text: print(text, end="", flush=True)) as runner:
    task = SimpleNamespace(entry="trial_tasks:launch")
    runner.run(Trial(parse_target(["train.py"]), device="cpu", task=task))
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=str)
def test_an_interrupted_supervisor_leaves_nothing(tmp_path, number):
    (tmp_path / "train.py").write_text(DAEMON + "time.sleep(600)")
    (tmp_path / "temp").mkdir()
    environment = {**os.environ, "PYTHONPATH": TASKS, "TMPDIR": str(tmp_path / "temp")}
    interruptible = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    command = [sys.executable, "-c", interruptible + SUPERVISOR]
    with subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE) as main:
        main.stdout.readline()
        family = [process.pid for process in psutil.Process(main.pid).children(recursive=True)]
        assert len(family) >= 3 and list((tmp_path / "temp").glob("trainprobe-*"))
        main.send_signal(number)
        assert main.wait(60) == -number
    deadline = time.monotonic() + (30 if number == signal.SIGKILL else 0)
    while not gone(family) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert gone(family)
    assert not list((tmp_path / "temp").glob("trainprobe-*"))
