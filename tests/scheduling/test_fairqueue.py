from collections import Counter

from hypothesis import given
from hypothesis import strategies as st
from twisted.trial.unittest import SynchronousTestCase

from hairproxy.scheduling.fairqueue import FairQueue
from hairproxy.scheduling.ticket import Ticket
from tests.support.properties import SEEDED

HISTORIES = st.lists(
    st.sampled_from(list("aaabbc") + ["serve"] * 3) | st.integers(0, 99), max_size=60
)
SECONDS = {"a": 0.01, "b": 18}


def ticket(client, priority=0, is_job=False):
    made = Ticket("r", "/", client, is_job, lambda: None)
    made.priority, made.weight = priority, 50 if client == "c" else 1
    return made


def filled(*tickets):
    queue = FairQueue()
    for one in tickets:
        queue.push(one, 0)
    return queue


def serve(queue, now=0):
    contest = queue.contest(lambda _: True, now, 10)
    first = contest.first
    queue.serve(first, contest, 1, now)(SECONDS.get(first.client, 1))
    return first


def drain(queue):
    return [serve(queue) for _ in range(len(queue))]


def after(steps):
    queue = FairQueue()
    for step in steps:
        if step in list("abc"):
            queue.push(ticket(step), 0)
        elif queue:
            serve(queue) if step == "serve" else queue.remove(list(queue)[step % len(queue)])
    return queue


class Order(SynchronousTestCase):
    @SEEDED
    @given(HISTORIES)
    def test_a_newcomer_waits_behind_one_request_of_each_other_client_at_most(self, steps):
        queue = after(steps)
        queue.push(newcomer := ticket("new"), 0)
        promised, served = queue.position(newcomer), drain(queue)
        ahead = Counter(one.client for one in served[: served.index(newcomer)])
        self.assertLessEqual(max(ahead.values(), default=0), 1)
        self.assertEqual(promised, served.index(newcomer) + 1)

    @SEEDED
    @given(HISTORIES)
    def test_a_clients_own_requests_keep_their_order(self, steps):
        queue = after(steps)
        arrived, served = list(queue), drain(queue)
        for client in "abc":
            own = [
                [one for one in tickets if one.client == client] for tickets in (served, arrived)
            ]
            self.assertEqual(*own)

    def test_positions_count_as_if_clients_took_turns(self):
        tickets = [ticket(client) for client in "xxxyy"]
        self.assertEqual(list(map(filled(*tickets).position, tickets)), [1, 3, 5, 2, 4])

    def test_the_queue_is_seen_in_the_order_in_which_it_will_be_served(self):
        queue = filled(*map(ticket, "xxxyyz"))
        self.assertEqual(list(queue.contest(bool, 0, 10).in_order()), drain(queue))

    def test_neither_newcomers_nor_quick_returners_starve_a_backlog(self):
        for name in (lambda number: "same", str):
            queue, served = filled(*(ticket("backlog") for _ in range(50)), ticket(name(-1))), []
            for number in range(60):
                served.append(serve(queue).client)
                if served[-1] != "backlog":
                    queue.push(ticket(name(number)), 0)
            self.assertGreaterEqual(served.count("backlog"), 29 if name(0) == "same" else 14)

    def test_a_low_priority_ages(self):
        queue = filled(ticket("low"), ticket("low"), *(ticket("high", 100) for _ in range(30)))
        served = [serve(queue, now).client for now in range(25)]
        self.assertEqual([now for now, client in enumerate(served) if client == "low"], [10, 20])

    def test_eviction_takes_the_largest_clients_newest_but_never_a_job(self):
        tickets = [ticket("a"), ticket("a"), ticket("a", is_job=True), ticket("b"), ticket("b")]
        queue = filled(*tickets, *(ticket("jobs", is_job=True) for _ in range(9)))
        self.assertEqual([queue.to_evict_for(one) for one in "abc"], [None, None, tickets[1]])
