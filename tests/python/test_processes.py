"""Forks, signals, exits, the GIL, and the local server."""

import os
import signal
import subprocess
import time

import numpy as np
import pytest
from conftest import Job, until
from numpy.testing import assert_array_equal

import gradkv


def test_a_fork_harms_nothing_and_hides_no_death(job, python):
    """With this timeout, only closed sockets can tell of the death in time."""
    worker = python(
        """
        kv = gradkv.open()
        request = kv.allreduce("before the fork", np.ones(3), wait=False)
        if os.fork() == 0:
            for call in kv.barrier, request.wait:
                try:
                    call()
                except gradkv.InvalidError as error:
                    print(error)
            del request
            os.environ.clear()
            with kv, gradkv.open() as own:
                own.barrier()
            sys.exit(0)
        print(os.wait()[1])
        print(request.wait()[0])
        if os.fork() == 0:
            sys.stdin.read()
            os._exit(0)
        kv.barrier()
        time.sleep(600)
        """,
        {**job.environment(rank=1, size=2, timeout=600), "PYTHONWARNINGS": "ignore"},
    )
    with pytest.raises(gradkv.LostError, match="rank 1"), job.open(0, 2, timeout=600) as kv:
        for _ in range(2):
            assert "before a fork" in worker.stdout.readline()
        assert worker.stdout.readline() == "0\n"
        assert_array_equal(kv.allreduce("before the fork", np.ones(3)), [2, 2, 2])
        assert worker.stdout.readline() == "2.0\n"
        kv.barrier()
        worker.kill()
        kv.barrier(wait=False).wait(30)


WAITS = {
    "pushpull": 'kv.pushpull("w", w)',
    "barrier": "kv.barrier()",
    "gather": 'kv.allgather("g", w)',
    "request": 'kv.pushpull("w", w, wait=False).wait()',
    "newer": 'kv.pull("w", newer_than=5)',
}

# Sends the signal once the main thread has let go of the GIL in its call.
INTERRUPTER = """
def interrupt():
    global sent
    time.sleep(0.2)
    sent = time.monotonic()
    os.kill(os.getpid(), signal.SIGINT)
signal.signal(signal.SIGINT, signal.default_int_handler)
"""


@pytest.mark.parametrize("wait", WAITS)
def test_ctrl_c_ends_a_wait_within_a_second(job, python, wait):
    worker = python(
        INTERRUPTER
        + f"""
try:
    with gradkv.open() as kv:
        w = kv.init("w", np.ones(3))
        threading.Thread(target=interrupt).start()
        {WAITS[wait]}
except KeyboardInterrupt:
    print(time.monotonic() - sent < 1)
""",
        job.environment(rank=1, size=2),
    )
    with pytest.raises(gradkv.AbortedError, match="rank 1"), job.open(0, 2) as kv:
        kv.init("w", np.ones(3))
        until(kv.health)
    assert worker.stdout.read().endswith("True\n")


def test_ctrl_c_ends_the_wait_for_other_ranks(job, python):
    worker = python(
        INTERRUPTER
        + """
threading.Thread(target=interrupt).start()
try:
    gradkv.open()
except KeyboardInterrupt:
    print(time.monotonic() - sent < 1)
""",
        job.environment(rank=1, size=2),
    )
    assert worker.stdout.read() == "True\n"


def test_harmless_signals_break_nothing(job, python):
    worker = python(
        """
        heard = []

        def handler(*_):
            heard.append(1)
            if len(heard) == 3:
                print("heard")

        with gradkv.open() as kv:
            signal.signal(signal.SIGALRM, handler)
            signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002)
            print(all(kv.allreduce("x", np.ones(500_000)).min() == 2 for _ in range(10)))
        signal.setitimer(signal.ITIMER_REAL, 0)
        """,
        job.environment(rank=1, size=2),
    )
    with job.open(0, 2) as kv:
        assert worker.stdout.readline() == "heard\n"
        for _ in range(10):
            assert kv.allreduce("x", np.ones(500_000)).min() == 2
    assert worker.stdout.read() == "True\n"


def test_a_signal_handler_cannot_reenter_a_blocked_call(ps, python):
    worker = python(
        """
        with gradkv.open() as kv:
            signal.signal(signal.SIGALRM, lambda *_: kv.close())
            signal.setitimer(signal.ITIMER_REAL, 0.3)
            kv.barrier()
        """,
        ps.environment(rank=1, size=2),
    )
    with pytest.raises(gradkv.Error, match="rank 1"), ps.open(0, 2) as kv:
        until(kv.health)
    assert "a signal handler cannot use gradkv" in worker.stdout.read()


def test_heartbeats_go_on_while_the_gil_is_held(job, python):
    """A callback and a warning fall due meanwhile, and neither may stop the library's thread."""
    options = {"size": 2, "timeout": 1, "stall_warning": "100ms"}
    worker = python(
        """
        import ctypes
        with gradkv.open() as kv:
            kv.allreduce("x", np.ones(1), wait=False).add_done_callback(lambda _: None)
            late = kv.allreduce("late", np.ones(1), wait=False)
            print("busy")
            ctypes.PyDLL(None).sleep(2)
            kv.barrier()
            late.wait()
        """,
        job.environment(rank=1, **options),
    )
    with job.open(0, **options) as kv:
        assert worker.stdout.readline() == "busy\n"
        kv.allreduce("x", np.ones(1))
        kv.barrier()
        kv.allreduce("late", np.ones(1))
    assert worker.wait() == 0


@pytest.mark.parametrize("server", ["alive", "frozen"])
def test_an_exit_with_requests_in_flight_is_prompt_and_keeps_its_status(daemon, python, server):
    job = Job([frozen := daemon(threads=1)])
    worker = python(
        """
        kv = gradkv.open()
        w = kv.init("w", np.ones(4_000_000, np.float32))
        print("ready")
        sys.stdin.readline()
        kv.pushpull("w", w, wait=False).add_done_callback(lambda _: None)
        threading.Thread(target=lambda: kv.barrier(wait=False).done(), daemon=True).start()
        kv.push("w", w, wait=False)
        sys.exit(42)
        """,
        job.environment(rank=1, size=2, timeout=600),
    )
    with pytest.raises(gradkv.Error, match="rank 1"), job.open(0, 2, timeout=600) as kv:
        kv.init("w", np.ones(4_000_000, np.float32))
        assert worker.stdout.readline() == "ready\n"
        try:
            os.kill(frozen.pid, signal.SIGSTOP if server == "frozen" else 0)
            start = time.monotonic()
            worker.communicate("go\n", timeout=30)
            assert (worker.returncode, time.monotonic() - start < 3) == (42, True)
        finally:
            os.kill(frozen.pid, signal.SIGCONT)
        until(kv.health)


def test_an_exit_ends_the_wait_of_a_daemon_thread(job, python):
    worker = python(
        """
        kv = gradkv.open()
        threading.excepthook = lambda _: None
        threading.Thread(target=kv.barrier, daemon=True).start()
        while kv._connection.is_idle():
            time.sleep(0.01)
        """,
        job.environment(rank=1, size=2),
    )
    with pytest.raises(gradkv.Error, match="rank 1"), job.open(0, 2) as kv:
        until(kv.health)
    assert worker.wait(30) == 0


def test_a_script_that_never_closes_still_ends_well(job, python):
    worker = python(
        """
        kv = gradkv.open()
        kv.init("w", np.zeros(300_001))
        kv.push("w", np.ones(300_001))
        kv.barrier()
        """,
        job.environment(rank=1, size=2),
    )
    with job.open(0, 2) as kv:
        kv.init("w", np.zeros(300_001))
        kv.push("w", np.ones(300_001))
        kv.barrier()
        if job.mode == "allreduce":  # it stays for as long as its part is needed
            with pytest.raises(subprocess.TimeoutExpired):
                worker.wait(1.5)
        assert kv.pull("w").min() == 2
    assert (worker.stdout.read(), worker.wait()) == ("", 0)


def test_an_uncaught_exception_reaches_the_other_ranks(job, python):
    python('kv = gradkv.open()\nraise OSError("no data")', job.environment(rank=1, size=2))
    with pytest.raises(gradkv.AbortedError, match="OSError: no data"), job.open(0, 2) as kv:
        kv.barrier()


def test_log_info_shows_without_any_logging_setup(ps, python):
    worker = python('gradkv.open(log="info").close()', ps.environment())
    assert "127.0.0.1" in worker.stdout.read()


def test_a_server_ends_with_its_block_or_its_program(python):
    with gradkv.Server(threads=1) as server, gradkv.open(server) as kv:
        assert kv.mode == "ps"
        with pytest.raises(gradkv.Error, match=server.address):
            gradkv.Server(listen=server.address)
    program = python("server = gradkv.Server()\nkv = gradkv.open([server])\nprint(server.pid)")
    for pid in server.pid, int(program.communicate()[0]):
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)
    with pytest.raises(gradkv.InvalidError, match="thread"):
        gradkv.Server(thread_count=2)


def test_the_package_does_not_import_torch(python):
    assert python("print('torch' in sys.modules)").stdout.read() == "False\n"
