from hypothesis import given
from hypothesis import strategies as st

from stainops.engine.on_ray import Gate


@given(
    st.integers(1, 4), st.integers(0, 4), st.lists(st.none() | st.tuples(st.integers(0, 5), st.booleans()))
)
def test_the_gate_is_never_overfull_and_never_idle(size, backlog, events):
    gate, tickets, left = Gate(), [], 0
    gate.resize(size, backlog)
    for event in events:
        if event:
            tickets.append((gate.enter(event[0], queues=event[1]), event[1]))
        elif left < sum(ticket.done() for ticket, _ in tickets):
            gate.leave()
            left += 1
        inside = sum(ticket.done() for ticket, _ in tickets) - left
        assert inside <= size + (backlog if any(queues for _, queues in tickets) else 0)
        assert all(ticket.done() or inside >= size + queues * backlog for ticket, queues in tickets)


def test_tasks_go_before_calls_and_the_oldest_item_first():
    gate, order = Gate(), []
    for rank, queues in [(0, False), (3, True), (2, False), (1, True)]:
        gate.enter(rank, queues=queues).add_done_callback(lambda _, rank=rank: order.append(rank))
    gate.resize(1)
    for _ in range(3):
        gate.leave()
    assert order == [1, 3, 0, 2]


def test_a_gate_that_shrinks_lets_none_in_until_enough_have_left():
    gate = Gate()
    gate.resize(2)
    *_, third = (gate.enter(rank) for rank in range(3))
    gate.resize(1)
    gate.leave()
    assert not third.done()
    gate.leave()
    assert third.done()
