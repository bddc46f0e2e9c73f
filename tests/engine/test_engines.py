"""One contract for both engines, and what only Ray can do."""

import asyncio
import itertools
import shutil
import subprocess
import sys
import threading
from collections import defaultdict
from functools import partial

import pytest

from stainops.engine import Failure, open_engine
from stainops.engine.watchdog import block_done
from stainops.settings import Computing
from tests.engine.workloads import (
    Caller,
    Tally,
    crash,
    crowd,
    hang,
    meet,
    noted,
    refuse,
    runs_of,
    tree,
    wait_for,
)
from tests.support.commands import wait_until

LOST = Failure("its worker crashed, ran out of memory or hung, 3 times")


def results(engine, steps, items):
    return dict(itertools.chain.from_iterable(engine.map(steps, items)))


def summed(engine, leaves):
    return engine.compute(lambda _: tree(leaves), "top", len(leaves))


def each_summed(engine, leaves_by_item):
    async def steps(item):
        return await summed(engine, leaves_by_item[item])

    return engine.map(steps, leaves_by_item)


def sums(engine, leaves_by_item):
    return dict(itertools.chain.from_iterable(each_summed(engine, leaves_by_item)))


def count(folder):
    return len(list(folder.iterdir()))


def test_actors_keep_their_state(engine):
    answers, calls = results(engine, engine.actors(Tally, 3), range(8)), defaultdict(list)
    assert {item: answer["value"] for item, answer in answers.items()} == {n: 3 * n for n in range(8)}
    for answer in answers.values():
        calls[answer["name"]].append(answer["calls"])
    assert len(calls) <= 2
    assert all(sorted(own) == list(range(1, len(own) + 1)) for own in calls.values())


def test_each_graph_is_resolved_and_each_task_runs_once(engine, tmp_path):
    graphs = {size: [partial(noted, tmp_path, number) for number in range(size)] for size in [1, 7, 12]}
    assert sums(engine, graphs) == {1: 0, 7: 21, 12: 66}
    assert count(tmp_path) == 20


def test_a_plain_function_may_call_actors(engine):
    call = engine.actors(Tally, 2)
    assert results(engine, lambda number: call(number)["value"] + 1, range(3)) == {0: 1, 1: 3, 2: 5}


def test_an_error_fails_its_item_alone(engine):
    call = engine.actors(Caller)
    ways = {
        "actor": lambda: call.ask(refuse),
        "factory": lambda: engine.actors(refuse).ask(0),
        "task": lambda: summed(engine, [int, refuse]),
        "bug": lambda: summed(engine, [partial(divmod, 1, 0)]),
        "sound": lambda: call.ask(int),
    }

    async def steps(name):
        return await ways[name]()

    assert results(engine, steps, ways) == {
        **dict.fromkeys(["actor", "factory", "task"], Failure("a reason")),
        "bug": Failure("unexpected ZeroDivisionError: integer division or modulo by zero"),
        "sound": 0,
    }


def test_feeding_keeps_the_order_and_loads_only_a_little_ahead(engine, tmp_path):
    fed = engine.feed(engine.actors(Tally, 2), partial(noted, tmp_path), itertools.count())
    for number, (item, answer) in enumerate(itertools.islice(fed, 12)):
        assert (item, answer["value"]) == (number, 2 * number)
        assert count(tmp_path) <= number + 4


def test_an_item_that_cannot_be_loaded_fails_alone(engine):
    fed = [answer for _, answer in engine.feed(engine.actors(Tally), Caller(), [int, refuse, int])]
    assert (fed[0]["value"], fed[1], fed[2]["value"]) == (0, Failure("a reason"), 0)


def test_inline_a_closed_engine_starts_no_further_block(tmp_path):
    done = []

    def leaf():
        done.append(wait_for(tmp_path / "go"))
        block_done()
        return 1

    with open_engine(Computing(engine="inline")) as engine:
        assert next(each_summed(engine, {0: [leaf] * 5})) == []
        threading.Timer(0.2, (tmp_path / "go").touch).start()
    assert done == [1]


@pytest.mark.slow
@pytest.mark.usefixtures("cluster")
class TestOnRay:
    def test_little_is_in_flight_however_much_there_is_to_do(self, tmp_path, monkeypatch):
        from ray.util.dask import scheduler

        submitted, taken, options = [], [], scheduler.dask_task_wrapper.options
        monkeypatch.setattr(
            scheduler.dask_task_wrapper, "options", lambda **o: submitted.append(o["name"]) or options(**o)
        )
        with open_engine(Computing()) as engine:

            async def steps(item):
                taken.append(item)
                return await summed(engine, [partial(wait_for, tmp_path / "go")] * 15)

            ended = engine.map(steps, range(6))
            wait_until(lambda: next(ended) == [] and len(submitted) >= 4)
            assert next(ended) == []
            assert sum("leaf" in name for name in submitted) == len(taken) == 4  # twice the CPUs
            (tmp_path / "go").touch()
            assert [total for _, total in itertools.chain.from_iterable(ended)] == [15] * 6

    def test_calls_and_tasks_together_keep_to_the_workers_asked_for(self, tmp_path):
        look = partial(crowd, tmp_path)
        with open_engine(Computing(workers=1)) as engine:
            call = engine.actors(Caller)

            async def steps(_):
                return await call.ask(look) + await summed(engine, [look] * 3)

            seen = results(engine, steps, range(3))
        assert set(seen.values()) == {4}

    def test_the_rest_of_a_failed_graph_is_not_run(self, tmp_path):
        def leaf():
            noted(tmp_path)
            refuse()

        with open_engine(Computing()) as engine:
            ended = sums(engine, {0: [leaf] * 50})
        assert ended == {0: Failure("a reason")}
        assert count(tmp_path) <= 4

    @pytest.mark.parametrize(
        ("place", "fault", "times", "result"),
        [("actor", hang, 1, 1), ("task", crash, 1, 1), ("actor", crash, 9, LOST), ("task", hang, 9, LOST)],
    )
    def test_a_worker_that_crashes_or_hangs_gets_three_tries(self, place, fault, times, result, tmp_path):
        with open_engine(Computing()) as engine:
            faulty = partial(fault, tmp_path, times)
            if place == "actor":
                ended = results(engine, engine.actors(Caller), [faulty, int])
            else:
                ended = sums(engine, {faulty: [faulty], int: [int]})
        assert ended == {faulty: result, int: 0}
        assert count(tmp_path) == min(times + 1, 3)

    def test_the_timeout_ends_work_that_never_asks_for_time(self, tmp_path):
        def hang_once():
            if noted(tmp_path) == count(tmp_path):
                wait_for(tmp_path / "never")
            return 1

        with open_engine(Computing(task_timeout=1)) as engine:
            assert sums(engine, {0: [hang_once]}) == {0: 1}
        assert count(tmp_path) == 2

    def test_a_long_task_shows_progress_outlasts_the_timeout_and_is_cut_again_when_late(
        self, tmp_path, tmp_path_factory
    ):
        """The other items look heavy and prove empty, so the first is begun as one task."""
        lengths, counts, blocks = [], [], 80

        def cut(length):
            lengths.append(length)
            return runs_of(tmp_path, blocks, 0.1, length)

        async def steps(item):
            if item == 0:
                return await engine.compute(cut, "top", blocks, counts.append)
            while sum(counts) < 25:
                await asyncio.sleep(0.05)
            return 0

        with open_engine(Computing()) as engine:  # On a busy machine, a second worker would start too late.
            sums(engine, {0: [partial(meet, tmp_path_factory.mktemp("meeting"), 2)] * 2})
        with open_engine(Computing(task_timeout=2)) as engine:
            assert results(engine, steps, range(20))[0] == blocks
        assert lengths[0] == blocks > 4 * lengths[1]
        assert sum(counts) == count(tmp_path) == blocks
        assert len({file.read_text() for file in tmp_path.iterdir()}) > 1

    def test_a_task_that_has_run_for_long_is_submitted_anew(self, tmp_path, monkeypatch):
        monkeypatch.setattr("stainops.engine.graphs._LONGEST_SECONDS", 0)
        cuts = []

        async def steps(blocks):
            graph = runs_of(tmp_path, blocks, 0.1, blocks)
            return await engine.compute(lambda _: cuts.append(1) or graph, "top", blocks)

        with open_engine(Computing(workers=1)) as engine:
            assert results(engine, steps, [40]) == {40: 40}
        assert len(cuts) > 1

    def test_an_actor_that_was_given_no_gpu_sees_none(self):
        with open_engine(Computing()) as engine:
            assert engine.actors(Tally)(0)["gpu"] == ""

    def test_each_gpu_gets_one_actor_and_is_given_back(self):
        import ray

        with open_engine(Computing(workers=1), gpus=True) as engine:
            homes = set()
            for _, answer in engine.feed(engine.actors(Tally), abs, range(400)):
                homes.add((answer["name"], answer["gpu"]))
                if len(homes) > 1:
                    break
        assert sorted(gpu for _, gpu in homes) == ["0", "1"]
        wait_until(lambda: ray.available_resources().get("GPU") == 2, 30)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("uv"), reason="needs uv")
def test_a_program_that_imported_ray_under_uv_run_uploads_nothing(tmp_path):
    program = """
import ray
from stainops.engine.cluster import connect
with connect(None, cpus=1, gpus=0):
    print(ray.get_runtime_context().runtime_env.get("working_dir"))
    print(ray.get(ray.remote(lambda: 1).remote(), timeout=90))
"""
    command = ["uv", "run", "--offline", "--no-project", "--python", sys.executable, "python", "-c", program]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.stdout.split() == ["None", "1"], done.stderr
