"""trace=FILE: a Chrome trace of each request."""

import json
import time

import numpy as np
import pytest
from conftest import until

import gradkv

KEY = 'a "b"\\\né'


def spans(path):
    """Each request's spans, by name: when they begin and end, in microseconds, and their args."""
    requests = {}
    for event in json.loads(path.read_text()):
        if event["ph"] != "M":
            span = requests.setdefault(event["id"], {}).setdefault(event["name"], {})
            span.update({event["ph"]: event["ts"], **event.get("args", {})})
    return list(requests.values())


@pytest.mark.parametrize(
    ("given", "written"), [("t.json", "t.{}.json"), ("%r-t.json", "{}-t.json")]
)
def test_each_rank_traces_queueing_sending_and_waiting(job, tmp_path, given, written):
    moments = []

    def worker(kv):
        w = kv.init(KEY, np.ones(100_000, np.float32))
        if kv.rank == 1:
            until(lambda: moments)
            moments.append(time.time())
        request = kv.pushpull(KEY, w, wait=False)
        moments.append(time.time())
        request.wait()

    started = time.time()
    job.run(2, worker, trace=tmp_path / given)
    for rank in range(2):
        name = f"pushpull {KEY}"
        [request] = [one for one in spans(tmp_path / written.format(rank)) if name in one]
        whole, queued, sending, waiting = map(request.get, [name, "queued", "sending", "waiting"])
        assert (whole["bytes"], whole["status"]) == (400_000, "GKV_OK")
        assert started * 1e6 < whole["b"] == queued["b"] <= queued["e"] == sending["b"]
        assert sending["b"] <= sending["e"] == waiting["b"] <= waiting["e"] == whole["e"]
        assert moments[1] * 1e6 - 1000 < whole["e"] < time.time() * 1e6


def test_a_trace_that_cannot_be_written_is_named(tmp_path):
    with pytest.raises(gradkv.OperatingSystemError, match=r"cannot write the trace .*absent/t"):
        gradkv.open(trace=tmp_path / "absent/t.json")
