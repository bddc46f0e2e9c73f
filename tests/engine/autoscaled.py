"""A driver for a cluster that scales from no nodes. It prints what it saw, for test_clusters.py."""

import itertools
import json
import sys
import time

import ray
from ray.autoscaler.v2.sdk import get_cluster_status

from stainops.engine import open_engine
from stainops.engine.cluster import connect
from stainops.settings import Computing
from tests.engine.workloads import Tally


def request(address):
    constraints = get_cluster_status(address).resource_demands.cluster_constraint_demand
    groups = [group for constraint in constraints for group in constraint.bundles_by_count]
    return {name: group.count for group in groups for name in group.bundle}


def observe(address):
    seen = {}
    assert "CPU" not in ray.cluster_resources()
    with open_engine(Computing(workers=1)) as engine:
        next(filter(None, engine.map(engine.actors(Tally), range(50))))
        seen["backlog of 50, one worker"] = request(address)
    seen["afterwards"] = request(address)

    assert "GPU" not in ray.cluster_resources()
    with open_engine(Computing(), gpus=True) as engine:
        engine.expect(6)
        gpus, deadline = {}, time.monotonic() + 200
        for _, answer in engine.feed(engine.actors(Tally), abs, itertools.count()):
            gpus[answer["name"]] = answer["gpu"]
            if {"0", "1"} <= set(gpus.values()) or time.monotonic() > deadline:
                break
        seen["last request"] = request(address)
    seen["gpus of the actors"] = sorted(filter(None, gpus.values()))
    seen["at the end"] = request(address)
    return seen


if __name__ == "__main__":
    with connect(sys.argv[1], None, None):
        print(json.dumps(observe(sys.argv[1])))
