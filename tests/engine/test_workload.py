"""The rule that cuts work into tasks, on a simulated cluster."""

import heapq

import numpy as np
import pytest

from stainops.engine.workload import Item, Workload


def simulate(sizes, cpus):
    """Return how long the items take if a block takes 1, and the number of tasks of each."""
    workload, free, tasks = Workload(sizes), [(0, 0, None, 0)] * cpus, []
    for size in sizes:
        workload.plan(item := Item(size), size)
        left, length = size, None
        tasks.append(0)
        while left:
            now, _, earlier, finished = heapq.heappop(free)
            if earlier:
                workload.advance(earlier, earlier.done + finished)
            length = length or workload.run_length(item, cpus)
            run = min(length, left)
            left, tasks[-1] = left - run, tasks[-1] + 1
            heapq.heappush(free, (now + run, (len(tasks), left), item, run))
    return max(entry[0] for entry in free), tasks


@pytest.mark.parametrize(("items", "cpus"), [(1, 8), (5, 100), (60, 2), (400, 30)])
@pytest.mark.parametrize("order", [1, -1, None])
def test_all_cpus_finish_together(items, cpus, order):
    sizes = (20 * np.random.default_rng(items).lognormal(2, 1, items)).astype(int).tolist()
    sizes = sorted(sizes)[::order] if order else sizes
    assert simulate(sizes, cpus)[0] <= 1.15 * sum(sizes) / cpus + 1


@pytest.mark.parametrize("blocks", [1, 60, 6000])
def test_a_deep_backlog_takes_one_task_for_each_item_of_any_size(blocks):
    assert set(simulate([blocks] * 100, 4)[1][:80]) == {1}


def test_a_task_is_late_once_many_cpus_have_joined():
    workload = Workload([1] * 10)
    workload.plan(item := Item(1), 500)
    assert workload.run_length(item, cpus=2) == 500
    assert not workload.is_late(item, tasks=1, cpus=2)
    assert workload.is_late(item, tasks=1, cpus=100)
    workload.advance(item, 495)
    assert not workload.is_late(item, tasks=1, cpus=100)
