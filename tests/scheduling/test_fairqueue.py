from collections import Counter

from hypothesis import given
from hypothesis import strategies as st
from twisted.trial.unittest import SynchronousTestCase

from hairproxy.scheduling.fairqueue import FairQueue
from tests.support.properties import SEEDED


class Item:
    def __init__(self, client, priority=0, evictable=True):
        self.client, self.priority, self.evictable = client, priority, evictable


def filled(*items):
    queue = FairQueue()
    for item in items:
        queue.push(item, 0)
    return queue


def drain(queue):
    return [queue.pop(0, 10) for _ in range(len(queue))]


class Order(SynchronousTestCase):
    @SEEDED
    @given(
        st.lists(st.sampled_from(list("aaabbc") + ["pop"] * 3) | st.integers(0, 99), max_size=60)
    )
    def test_after_any_history(self, steps):
        queue = FairQueue()
        for step in steps:
            if step == "pop" or isinstance(step, int):
                if queue:
                    queue.pop(0, 10) if step == "pop" else queue.remove(
                        list(queue)[step % len(queue)]
                    )
            else:
                queue.push(Item(step), 0)
        queue.push(newcomer := Item("new"), 0)
        arrived, promised = list(queue), sorted(queue, key=queue.position)
        served = drain(queue)
        self.assertEqual(served, promised)
        ahead = Counter(item.client for item in served[: served.index(newcomer)])
        self.assertLessEqual(max(ahead.values(), default=0), 1)
        for client in "abc":
            own = [[item for item in items if item.client == client] for items in (served, arrived)]
            self.assertEqual(*own)

    def test_neither_newcomers_nor_quick_returners_starve_a_backlog(self):
        for name in (lambda number: "same", str):
            queue, served = filled(*(Item("backlog") for _ in range(50)), Item(name(-1))), []
            for number in range(60):
                served.append(queue.pop(0, 10).client)
                if served[-1] != "backlog":
                    queue.push(Item(name(number)), 0)
            self.assertGreaterEqual(served.count("backlog"), 29 if name(0) == "same" else 19)

    def test_a_low_priority_ages(self):
        queue = filled(Item("low"), Item("low"), *(Item("high", 100) for _ in range(30)))
        served = [queue.pop(now, 10).client for now in range(25)]
        self.assertEqual([now for now, client in enumerate(served) if client == "low"], [10, 20])

    def test_eviction_takes_the_largest_clients_newest_but_never_a_job(self):
        items = [Item("a"), Item("a"), Item("a", evictable=False), Item("b"), Item("b")]
        queue = filled(*items, *(Item("jobs", evictable=False) for _ in range(9)))
        self.assertEqual([queue.to_evict_for(one) for one in "abc"], [None, None, items[1]])
