import asyncio
from functools import wraps

from hypothesis import given
from hypothesis import strategies as st

from stainops.engine.actors import Gate


def in_a_loop(test):
    @wraps(test)
    def run(*arguments, **options):
        asyncio.run(test(*arguments, **options))

    return run


@given(st.integers(1, 4), st.integers(0, 4), st.lists(st.none() | st.booleans()))
@in_a_loop
async def test_the_gate_is_never_overfull_and_never_idle(size, backlog, events):
    gate, tickets, left = Gate(), [], 0
    gate.resize(size, backlog)
    for queues in events:
        if queues is not None:
            tickets.append((gate.enter(queues=queues), queues))
        elif left < sum(ticket.done() for ticket, _ in tickets):
            gate.leave()
            left += 1
        inside = sum(ticket.done() for ticket, _ in tickets) - left
        assert inside <= size + (backlog if any(queues for _, queues in tickets) else 0)
        assert all(ticket.done() or inside >= size + queues * backlog for ticket, queues in tickets)


@in_a_loop
async def test_tasks_go_before_calls_and_each_in_the_order_of_arrival():
    gate = Gate()
    tickets = [gate.enter(queues=queues) for queues in (False, True, False, True)]
    gate.resize(1)
    order = [1, 3, 0, 2]
    for admitted in range(1, 5):
        assert {i for i, ticket in enumerate(tickets) if ticket.done()} == set(order[:admitted])
        gate.leave()


@in_a_loop
async def test_a_gate_that_shrinks_lets_none_in_until_enough_have_left():
    gate = Gate()
    gate.resize(2)
    *_, third = (gate.enter() for _ in range(3))
    gate.resize(1)
    gate.leave()
    assert not third.done()
    gate.leave()
    assert third.done()
