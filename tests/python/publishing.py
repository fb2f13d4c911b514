"""Looking at a publication from outside, for its tests."""

from conftest import PATIENCE_S
from published_weights import bits

MIB = 1 << 20


def newest(job, **how):
    """What a new follower gets."""
    with job.observe() as kv, kv.follow("policy", **how) as follower:
        return follower.update(PATIENCE_S), bits(follower.tensors)


def through(link):
    """Options for reaching a job by way of a link."""
    return {"servers": link, "shared_memory": "off"}


def followers(kv):
    return {one.name: one.version for each in kv.publications() for one in each.followers}
