"""Seeded runs that lose or change servers at random moments, and end with undisturbed bits.

REPLICA_SEEDS says how many, and REPLICA_FIRST_SEED the first.
"""

import os
import random
import time

import pytest
from cli_support import cli
from hosts import LOOPBACK
from mishaps import addresses
from replicated import Training, lossy_adam, table

FIRST_SEED = int(os.environ.get("REPLICA_FIRST_SEED", "1"))
SEEDS = range(FIRST_SEED, FIRST_SEED + int(os.environ.get("REPLICA_SEEDS", "3")))
LONGEST_WAIT_S = 0.05  # a few steps


@pytest.fixture(params=SEEDS)
def dice(request):
    return random.Random(request.param)


@pytest.fixture
def job(cluster, dice):
    return cluster(4, shared_memory=dice.choice(["auto", "off"])).start()


def start_training(job, dice):
    ranks = (LOOPBACK,) * dice.choice([2, 3])
    return Training(job, [lossy_adam, table], ranks, slots=dice.choice([4, 5, 8]))


def await_some_moment(dice):
    time.sleep(dice.uniform(0, LONGEST_WAIT_S))


def test_one_server_is_killed_and_then_another(job, dice, servers):
    with start_training(job, dice) as run:
        run.until(job.is_settled)
        dead = []
        for victim in dice.sample(job.daemons, 2):
            await_some_moment(dice)
            victim.kill()
            dead.append(victim)
            run.until(lambda: job.is_redundant_without(*dead))
        run.go_on(2)
        run.finish_as_on(servers)


def test_servers_are_added_and_removed(job, dice, servers):
    *first, newcomer = job.daemons
    job.options["servers"] = addresses(first)
    job.options["replicas"] = dice.choice([1, 2])
    leaver = dice.choice(first)
    with start_training(job, dice) as run:
        run.until(job.is_settled)
        for change in dice.sample([("add", newcomer), ("remove", leaver)], 2):
            await_some_moment(dice)
            cli("servers", *change, job=job)
        holders = {holder for slot in job.slots() for holder in (slot.primary, slot.backup)}
        assert newcomer.address in holders
        assert leaver.address not in holders
        leaver.kill()
        run.go_on(2)
        run.finish_as_on(servers)
