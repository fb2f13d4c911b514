"""What an operator is shown of checkpoints that fail and ranks that are stuck."""

import errno
import json
import os
import re
import shutil
import time

import pytest
from cli_support import cli, cli_json
from conftest import ROOT, Job, free_port, together, until
from durable import DurableJob, filled
from launch import run_program
from manual import page
from metrics import get, scrape

import gradkv

ALERTS = ROOT / "deploy/prometheus/alerts.yml"
needs_promtool = pytest.mark.skipif(
    not shutil.which("promtool"), reason="promtool is missing: deploy/install-deps lint"
)


@pytest.fixture
def ports():
    return [free_port(), free_port()]


@pytest.fixture
def job(daemon, disk, tmp_path, ports):
    """On two servers with metrics, of which the second has the disk that can fail."""
    job = DurableJob(daemon, tmp_path / "data", 2)
    job.stop()
    job.start(0, metrics=ports[0])
    with disk.mounted():
        job.start(1, metrics=ports[1])
    return job


def of_checkpoints(job, port):
    """How many failed, whether the last did here, and the time of the newest."""
    names = "failed_checkpoints_total", "checkpoint_failing", "checkpoint_time_seconds"
    scraped = scrape(port)
    return [scraped.get(f'gradkv_job_{name}{{job_name="{job.name}"}}') for name in names]


def info(job):
    with job.observe() as kv:
        [found] = kv.jobs()
        return found


@pytest.mark.parametrize("lane", [1, 2])
def test_failed_checkpoints_and_the_age_of_the_newest_show(job, disk, ports, lane):
    with job.open() as kv:
        kv.init("w", filled(1))
        assert of_checkpoints(job, ports[0]) == [0, 0, None]
        assert info(job).checkpoint_age_s < 0
        kv.checkpoint()
        times = [of_checkpoints(job, port)[2] for port in ports]
        assert times == pytest.approx([time.time()] * 2, abs=30)
        assert get(ports[1], "/healthz") == "ok\n"
        assert f"ok\njob '{job.name}': the newest" in get(ports[1], "/healthz?verbose")

        until(lambda: info(job).checkpoint_age_s >= 1)
        disk.fail("open", errno.ENOSPC, f"lane-{lane}-of")
        for _ in range(3):
            with pytest.raises(gradkv.OperatingSystemError):
                kv.checkpoint()
        assert of_checkpoints(job, ports[0]) == [3, 0, times[0]]
        assert of_checkpoints(job, ports[1]) == [3, 1, times[1]]
        assert get(ports[0], "/healthz") == "ok\n"
        assert re.fullmatch(
            rf"ok\nwarning: job '{job.name}': the newest checkpoint is \d+ s old; 3 failed, "
            r"including the last: .*No space left on device\n",
            get(ports[1], "/healthz"),
        )
        found = info(job)
        assert found.failed_checkpoints == 3
        assert found.checkpoint_age_s >= 1
        assert re.search(f"{job.daemons[1].address}: .*No space left", found.checkpoint_failure)
        status = cli("status", job=job).stdout
        assert re.search(r"the newest checkpoint is .* old; 3 failed\n", status)
        assert f"the last checkpoint failed: {found.checkpoint_failure}" in status
        [listed] = cli_json("status", job=job)
        assert listed["failed_checkpoints"] == 3
        assert listed["checkpoint_age_s"] >= 1
        assert listed["checkpoint_failure"] == found.checkpoint_failure

        disk.mend()
        kv.checkpoint()
        failed, failing, newest = of_checkpoints(job, ports[1])
        assert (failed, failing) == (3, 0)
        assert newest > times[1]
        assert (get(ports[1], "/healthz"), info(job).checkpoint_failure) == ("ok\n", "")


def test_the_age_outlasts_a_crash_but_not_the_job(job, disk, ports):
    with job.open() as kv:
        kv.init("w", filled(1))
        kv.checkpoint()
        disk.fail("open", errno.ENOSPC, "lane-")
        with pytest.raises(gradkv.OperatingSystemError):
            kv.checkpoint()
        disk.mend()
    for file in job.files(job.generations()[0]):
        os.utime(file, (0, time.time() - 5000))
    job.kill(0)
    job.start(0, metrics=ports[0])
    assert of_checkpoints(job, ports[0])[2] == pytest.approx(time.time() - 5000, abs=60)

    with job.open(if_exists="replace"):
        assert [of_checkpoints(job, port) for port in ports] == [[0, 0, None]] * 2


def straggler_query():
    manual = page("metrics.md")
    return re.search(r"# The rank that holds the others up.*\n((?:.+\n)+)", manual)[1]


def expect_stragglers(folder, earlier, later, samples):
    """Evaluates the manual's query over two scrapes."""
    test = {
        "interval": "1m",
        "input_series": [
            {"series": series, "values": f"{earlier[series]:f} {value:f}"}
            for series, value in later.items()
            if series.startswith("gradkv_rank_")
        ],
        "promql_expr_test": [
            {
                "expr": f"count by (rank) ({straggler_query()})",
                "eval_time": "1m",
                "exp_samples": [{"labels": f'{{rank="{rank}"}}', "value": 1} for rank in samples],
            }
        ],
    }
    (folder / "test.yml").write_text(json.dumps({"tests": [test]}))
    run_program("promtool", "test", "rules", folder / "test.yml")


@needs_promtool
@pytest.mark.parametrize("call", ["pushpull", "barrier"])
def test_the_manuals_query_names_the_rank_that_is_stuck_now(daemon, ports, tmp_path, call):
    job = Job([daemon(threads=2, metrics=ports[0])])
    awaited = f'gradkv_rank_awaited_seconds{{job_name="{job.name}",rank="2"}}'
    pages = []

    def worker(kv):
        kv.init("w", filled(1, 10))
        if kv.rank == 2:
            pages.append(scrape(ports[0]))
            until(lambda: scrape(ports[0])[awaited] > 0.1)
            pages.append(scrape(ports[0]))
        kv.barrier() if call == "barrier" else kv.pushpull("w", filled(1, 10))
        if kv.rank == 2:
            pages.append(scrape(ports[0]))

    job.run(3, worker)
    before, stuck, after = pages
    # As if it had been stuck for minutes.
    later = {
        series: value * 1000 if "awaited" in series else value for series, value in stuck.items()
    }
    expect_stragglers(tmp_path, stuck, later, [2])  # no round has closed in between
    expect_stragglers(tmp_path, before, after, [2])
    expect_stragglers(tmp_path, after, after, [])


def test_a_run_that_waits_for_its_turn_makes_no_rank_look_stuck(daemon, ports):
    job = Job([daemon(metrics=ports[0])])

    def scrape_and_end():
        with first:
            until(lambda: any(wait.waiting_s > 0 for wait in info(job).waits))
            return scrape(ports[0])

    first = job.open()
    scraped, _ = together(scrape_and_end, lambda: job.open().close())
    assert scraped[f'gradkv_rank_awaited_seconds{{job_name="{job.name}",rank="0"}}'] == 0


@needs_promtool
def test_the_alerts_are_valid_and_fire_as_their_tests_say():
    run_program("promtool", "check", "rules", ALERTS)
    run_program("promtool", "test", "rules", ALERTS.with_name("alerts.test.yml"))


def test_the_alerts_and_the_manual_use_the_daemons_metrics(daemon, ports):
    daemon(metrics=ports[0])
    families = set(re.findall(r"^# TYPE (\w+)", get(ports[0], "/metrics"), re.MULTILINE))
    manual = page("metrics.md")
    used = set(re.findall(r"gradkv_\w+", ALERTS.read_text() + manual.split("## Queries")[1]))
    assert {name.removesuffix("_bucket") for name in used} <= families
    assert [name for name in families if f"`{name.removeprefix('gradkv_')}`" not in manual] == []
