import collections
import itertools
import queue
import threading

import numpy as np

from whynan.probe.core.replay.object_state import ObjectState

CALLS = 0


class Slotted:
    __slots__ = ("count", "unset")


class Model:
    made = 0

    def __init__(self):
        self.log, self.usage, self.steps = {"sizes": [1]}, np.zeros(2), itertools.count(5)
        self.order, self.seen = collections.OrderedDict(a=1, b=2), collections.Counter(a=3)
        self.slotted = Slotted()
        self.slotted.count, total = 0, 0

        def hook():
            nonlocal total
            total += 1
            return total

        self.hook = hook

    def forward(self):
        global CALLS
        CALLS += 1
        Model.made += 1
        self.log["sizes"].append(2)
        self.usage += 1
        self.order.pop("a")
        self.seen["b"] += 1
        self.slotted.count = self.slotted.unset = self.new = next(self.steps)
        self.hook()


def test_whatever_a_forward_pass_reaches_is_put_back():
    model = Model()
    with ObjectState([model]).preserved():
        model.forward()
        assert model.new == 5
    assert (CALLS, Model.made, model.log, list(model.usage)) == (0, 0, {"sizes": [1]}, [0, 0])
    assert (list(model.order.items()), model.seen) == ([("a", 1), ("b", 2)], {"a": 3})
    assert (model.slotted.count, next(model.steps), model.hook()) == (0, 5, 1)
    assert not hasattr(model, "new") and not hasattr(model.slotted, "unset")


def test_work_of_other_threads_is_left_alone():
    model, go, fetched = Model(), threading.Event(), []
    model.queue, model.fetched = queue.Queue(), fetched

    def prefetch(fetched, batches):
        go.wait()
        fetched.append(1)
        batches.put(1)

    thread = threading.Thread(target=prefetch, args=(fetched, model.queue))
    thread.start()
    while not go._cond._waiters:
        pass
    state = ObjectState([model], models=(Model,))
    with state.preserved():
        go.set()
        thread.join()
    assert (fetched, model.queue.qsize(), state.is_partial) == ([1], 1, True)


def test_an_iterator_cannot_be_put_back():
    model = Model()
    assert not ObjectState([model]).is_partial
    model.rows = iter([1, 2])
    assert ObjectState([model]).is_partial
