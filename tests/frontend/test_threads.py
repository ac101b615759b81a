"""What another thread writes during a fused call is never lost."""

import dataclasses
import threading
import types

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxfuse

pytestmark = pytest.mark.jax_facing

X = np.arange(3, dtype=np.float32)


def meanwhile(action, *args):
    """Lets another thread act at this very point."""
    thread = threading.Thread(target=action, args=args)
    thread.start()
    thread.join()


def fused(function):
    return jaxfuse.fuse(function, fallback="xla")


@pytest.fixture
def server():
    return types.SimpleNamespace(jobs=["first"], table={}, last=None)


def test_a_change_to_a_static_object_stays_and_the_next_call_works(server):
    waiting = ["second"]

    @fused
    def double(server, x):
        while waiting:
            meanwhile(server.jobs.append, waiting.pop())
        return x * 2

    with pytest.raises(TypeError, match=r"was not undone.*another thread"):
        double(server, X)
    assert server.jobs == ["first", "second"]
    assert_array_equal(double(server, X), 2 * X)


@pytest.mark.parametrize(
    ("action", "jobs"),
    [
        (lambda server: server.jobs.append("second"), ["first", "second"]),
        (lambda server: server.jobs.insert(0, "urgent"), ["urgent", "first"]),
        (lambda server: server.jobs.pop(0), []),
        (lambda server: setattr(server, "jobs", [*server.jobs, "second"]), ["first", "second"]),
    ],
    ids=["append", "insert", "pop", "copy"],
)
def test_only_the_tracers_are_taken_back(server, action, jobs):
    def leak(server, x):
        server.jobs.append(x)
        server.table["x"] = server.last = x
        meanwhile(action, server)
        meanwhile(server.table.update, {"job": types.SimpleNamespace(server=server)})

    with pytest.raises(TypeError, match="leak changes"):
        fused(leak)(server, X)
    assert (server.jobs, list(server.table), server.last) == (jobs, ["job"], None)


def test_a_tracer_that_another_thread_is_using_stays(server):
    stored, refused = threading.Event(), threading.Event()

    def theirs(y):
        server.last = y
        stored.set()
        refused.wait(10)

    thread = threading.Thread(target=jax.make_jaxpr(theirs), args=[X])
    with pytest.raises(TypeError, match="was not undone"):
        fused(lambda server: thread.start() or stored.wait(10))(server)
    refused.set()
    thread.join()
    assert server.last is not None


def test_only_the_entries_that_the_function_changed_are_delivered():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Pair:
        mine: jax.Array
        theirs: jax.Array

    state = {"mine": X, "old": X, "theirs": X, "gone": X, "log": [X], "pair": Pair(X, X)}

    def theirs():
        state.update(added=X, theirs=-X)  # "added" sorts first, and so moves all the nodes
        del state["gone"]
        state["log"].append("theirs")
        state["pair"].theirs, state["pair"].note = -X, "theirs"

    def mine(copy):
        copy["mine"] = copy["pair"].mine = copy.pop("old") + 1
        copy["log"][0] *= 2
        copy["log"].append("mine")
        meanwhile(theirs)

    fused(mine)(state)
    pair = vars(state.pop("pair"))
    expected = {"mine": X + 1, "theirs": -X, "log": [2 * X, "theirs", "mine"], "added": X}
    np.testing.assert_equal(jax.device_get(state), expected)
    np.testing.assert_equal(jax.device_get(pair), {"mine": X + 1, "theirs": -X, "note": "theirs"})


def test_items_that_another_thread_has_moved_are_not_overwritten():
    items, counts = [X, X + 1], {"calls": 0}

    def drop_first(own_counts, own_items):
        own_counts["calls"] += 1
        del own_items[0]
        meanwhile(items.insert, 0, "theirs")

    with pytest.raises(RuntimeError, match="moved or replaced during the call"):
        fused(drop_first)(counts, items)
    np.testing.assert_equal((items, counts), (["theirs", X, X + 1], {"calls": 0}))
