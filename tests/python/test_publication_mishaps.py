"""Publishers, followers and daemons that lag, freeze, die, compete or are interrupted."""

import os
import signal

import numpy as np
import pytest
from conftest import PATIENCE_S, Job, in_threads, until
from durable import RestartingJob
from published_weights import bits, noise, stepped
from publishing import MIB, followers, newest, through

import gradkv

PUBLISHER = """
    from published_weights import noise
    with gradkv.open() as kv:
        for line in sys.stdin:
            try:
                print(kv.publish("policy", noise(int(line))))
            except gradkv.Error as error:
                print(type(error).__name__)
"""


@pytest.fixture
def program(python):
    """program(source, job, **options) starts an observer that can import published_weights."""

    def start(source, job, **options):
        env = job.environment(role="observer", **options)
        env["PYTHONPATH"] = f"{os.path.dirname(__file__)}:{env.get('PYTHONPATH', '')}"
        return python(source, env)

    return start


def tell(process, line):
    print(line, file=process.stdin, flush=True)


# ---- Followers that lag or die


def test_a_stuck_follower_stalls_nobody_and_never_holds_a_mix(daemon, link, background):
    job = Job([server := daemon(threads=2)])
    with job.observe() as kv, job.observe(**through(stuck := link(server))) as reader:
        follower = reader.follow("policy")
        kv.publish("policy", noise(1))
        follower.update(PATIENCE_S)
        stuck.down.hold_after(MIB // 2)
        kv.publish("policy", noise(2))
        updating = background(follower.update)
        until(stuck.down.is_held)
        for seed in range(3, 15):
            assert kv.publish("policy", noise(seed)) == seed
        assert newest(job) == (14, bits(noise(14)))
        assert (follower.version, bits(follower.tensors)) == (1, bits(noise(1)))
        stuck.down.release()
        version = updating.result(PATIENCE_S)
        assert bits(follower.tensors) == bits(noise(version))


def test_a_follower_that_is_killed_in_a_fetch_is_forgotten(daemon, link, program):
    job = Job([server := daemon()])
    with job.observe() as kv:
        kv.publish("policy", noise(1))
        (stuck := link(server)).down.hold_after(MIB // 2)
        source = "gradkv.open().follow('policy').update()"
        reader = program(source, job, name="doomed", **through(stuck))
        until(lambda: stuck.down.is_held() and followers(kv) == {"doomed": 0})
        reader.kill()
        stuck.close()
        until(lambda: not followers(kv))
        kv.publish("policy", noise(2))
    assert newest(job) == (2, bits(noise(2)))


# ---- Publishers that die or compete


@pytest.mark.parametrize("mishap", [signal.SIGKILL, signal.SIGSTOP])
def test_a_publisher_that_stops_in_mid_version_leaves_the_last_whole(daemon, link, program, mishap):
    job = Job(servers := [daemon(threads=2), daemon(threads=2)])
    stuck = link(servers[1])
    publisher = program(PUBLISHER, job, **through(f"{servers[0]},{stuck}"))
    tell(publisher, 1)
    assert publisher.stdout.readline() == "1\n"
    stuck.up.hold_after(MIB // 8)
    tell(publisher, 2)
    until(stuck.up.is_held)
    publisher.send_signal(mishap)
    assert newest(job) == (1, bits(noise(1)))

    with job.observe() as kv:
        version = kv.publish("policy", noise(3))
    stuck.up.release()
    if mishap == signal.SIGSTOP:
        publisher.send_signal(signal.SIGCONT)
        assert publisher.stdout.readline() == "BusyError\n"
    assert newest(job) == (version, bits(noise(3)))
    assert version > 1


def test_two_publishers_take_turns(ps):
    with ps.observe() as one, ps.observe() as other, one.follow("policy") as follower:
        for step, kv in enumerate([one, other, one, one, other]):
            assert kv.publish("policy", stepped(step)) == follower.update(PATIENCE_S) == step + 1
            assert bits(follower.tensors) == bits(stepped(step))


def test_of_racing_publishers_each_version_is_one_publishers(ps):
    published, seen, writers = {}, {}, {0, 1}

    def publish(kv, index):
        for step in range(index, 24, 2):
            try:
                version = kv.publish("policy", stepped(step))
            except gradkv.BusyError:
                continue
            assert published.setdefault(version, step) == step

    def read(follower):
        while writers or follower.version < max(published):
            try:
                version = follower.update(0.05)
            except gradkv.PendingError:
                continue
            seen[version] = bits(follower.tensors)

    def work(index):
        with ps.observe() as kv:
            try:
                publish(kv, index) if index < 2 else read(kv.follow("policy"))
            finally:
                writers.discard(index)

    in_threads(3, work)
    assert seen
    assert seen == {version: bits(stepped(published[version])) for version in seen}


# ---- Daemons that restart


@pytest.mark.parametrize("which", [[0], [1], [0, 1]], ids=["first", "second", "both"])
@pytest.mark.parametrize("how", ["stop", "kill"])
def test_with_a_data_directory_all_outlives_a_restart(daemon, tmp_path, background, how, which):
    job = RestartingJob(daemon, tmp_path)
    with job.observe() as kv, job.observe() as reader, reader.follow("policy") as follower:
        for step in range(3):
            kv.publish("policy", stepped(step), b"kept")
        follower.update(PATIENCE_S)
        updating = background(follower.update)
        getattr(job, how)(*which)
        job.start(*which)
        assert newest(job) == (3, bits(stepped(2)))
        assert kv.publish("policy", stepped(3)) == updating.result(PATIENCE_S) == 4
        assert bits(follower.tensors) == bits(stepped(3))
        assert [one.version for one in reader.publications()] == [4]


@pytest.mark.parametrize("which", [[0], [1], [0, 1]], ids=["first", "second", "both"])
def test_without_one_the_next_version_makes_all_whole_again(daemon, which):
    job = RestartingJob(daemon)
    with job.observe() as kv, job.observe() as reader, reader.follow("policy") as follower:
        for step in range(2):
            kv.publish("policy", stepped(step))
        follower.update(PATIENCE_S)
        job.kill(*which)
        with pytest.raises(gradkv.PendingError):
            follower.update(0.05)
        assert (follower.apply(), bits(follower.tensors)) == (2, bits(stepped(1)))
        job.start(*which)
        version = kv.publish("policy", stepped(2))
        assert version == 1 or len(which) == 1
        assert follower.update(PATIENCE_S) == version
        assert bits(follower.tensors) == bits(stepped(2))


# ---- Threads, signals and exit


@pytest.mark.parametrize("closed", ["follower", "store"])
@pytest.mark.parametrize("in_transfer", [False, True])
def test_closing_ends_another_threads_fetch(daemon, link, background, closed, in_transfer):
    job = Job([server := daemon()])
    with job.observe() as kv, job.observe(**through(wire := link(server))) as reader:
        follower = reader.follow("policy")
        kv.publish("policy", noise(1))
        follower.update(PATIENCE_S)
        wire.down.hold_after(MIB // 2)
        updating = background(follower.update)
        until(lambda: not reader._connection.is_idle())
        if in_transfer:
            kv.publish("policy", noise(2))
            until(wire.down.is_held)
        closing = background((follower if closed == "follower" else reader).close)
        assert isinstance(updating.exception(PATIENCE_S), gradkv.CancelledError)
        wire.down.release()
        closing.result(PATIENCE_S)
        for call in follower.update, follower.fetch, follower.apply:
            with pytest.raises(gradkv.InvalidError, match=f"this {closed} is closed"):
                call()
        follower.close()
        assert (follower.version, bits(follower.tensors)) == (1, bits(noise(1)))


def test_one_thread_applies_while_another_waits_to_fetch(daemon, tmp_path, background):
    job = Job([daemon(data_dir=tmp_path)])
    with job.open() as kv, kv.follow("policy") as follower:
        kv.init("w", np.zeros(3))
        kv.publish("policy", noise(1))
        follower.fetch(PATIENCE_S)
        fetching = background(follower.fetch)
        until(lambda: not kv._connection.is_idle())
        assert (follower.apply(), bits(follower.tensors)) == (1, bits(noise(1)))
        with pytest.raises(gradkv.PendingError):
            follower.update(0)
        kv.checkpoint()  # which needs the store to itself
        kv.publish("policy", noise(2))
        assert fetching.result(PATIENCE_S) == 2
        assert (follower.apply(), bits(follower.tensors)) == (2, bits(noise(2)))


def test_ctrl_c_ends_a_wait_and_a_transfer_and_harms_no_run(daemon, link, program):
    job = Job([server := daemon()])
    source = """
        from published_weights import bits, noise
        with gradkv.open(role="worker", rank=0, size=1) as kv, kv.follow("policy") as follower:
            for call in follower.update, lambda: kv.publish("policy", noise(1)):
                try:
                    print("calling")
                    call()
                except KeyboardInterrupt:
                    print("interrupted")
            input()
            assert kv.publish("policy", noise(2)) == follower.update()
            print(bits(follower.tensors) == bits(noise(2)), kv.allreduce("x", np.ones(1)))
    """
    (wire := link(server)).up.hold_after(MIB // 2)
    process = program(source, job, **through(wire))
    for has_begun in lambda: True, wire.up.is_held:
        assert process.stdout.readline() == "calling\n"
        until(has_begun)
        process.send_signal(signal.SIGINT)
        assert process.stdout.readline() == "interrupted\n"
    wire.up.release()
    assert process.communicate("\n", PATIENCE_S)[0] == "True [1.]\n"


def test_a_program_forks_and_exits_while_a_thread_waits(ps, program):
    source = """
        import contextlib, warnings
        warnings.simplefilter("ignore", DeprecationWarning)  # of forks beside threads
        kv = gradkv.open()
        follower = kv.follow("policy")
        def wait():
            with contextlib.suppress(gradkv.CancelledError):
                follower.update()
        threading.Thread(target=wait, daemon=True).start()
        while kv._connection.is_idle():
            time.sleep(0.001)
        if os.fork() == 0:
            try:
                follower.update()
            except gradkv.InvalidError as error:
                follower.close()
                print(error)
            os._exit(0)
        os.wait()
    """
    process = program(source, ps)
    assert process.communicate(timeout=PATIENCE_S)[0].startswith("this store was opened before a")
    assert process.returncode == 0


@pytest.mark.parametrize("closed", ["follower", "kv"])
def test_a_signal_handler_may_close_it_just_as_a_fetch_fails(ps, program, closed):
    source = f"""
        kv = gradkv.open()
        follower = kv.follow("policy")
        signal.signal(signal.SIGUSR1, lambda *_: {closed}.close())
        make_error = gradkv.errors.from_status
        def signal_first(*arguments):  # a handler runs at the first Python after a wait
            signal.raise_signal(signal.SIGUSR1)
            return make_error(*arguments)
        gradkv.errors.from_status = signal_first
        for _ in range(2):
            try:
                follower.fetch(0)
            except gradkv.Error as error:
                print(type(error).__name__)
    """
    said = program(source, ps).communicate(timeout=PATIENCE_S)[0]
    assert said.split() == ["PendingError", "InvalidError"]
