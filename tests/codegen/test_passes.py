"""Passes over statements: what they merge, move and insert, and where memory order stops them."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxfuse
from jaxfuse.codegen import statements as s
from jaxfuse.codegen.guards import Guards
from jaxfuse.codegen.passes.addresses import spell_addresses
from jaxfuse.codegen.passes.barriers import insert_barriers
from jaxfuse.codegen.passes.branches import form_branches
from jaxfuse.codegen.passes.cse import eliminate_common_subexpressions
from jaxfuse.codegen.passes.pipeline import pipeline_loads
from jaxfuse.codegen.passes.vectorize import gather_stores, vectorize
from jaxfuse.ir.affine import Affine
from jaxfuse.ir.dtypes import BOOL, F32, U32
from jaxfuse.ir.hierarchy import Scope
from jaxfuse.ir.ops import OPS

ALWAYS = (Guards([]),)
COUNTER, OTHER = s.Symbol(U32, "i", 15), s.Symbol(U32, "j", 15)
AT = Affine.of(COUNTER) * 4
INPUT = s.Array(F32, 64, "in0")
CARRY = s.Array(F32, 64, "out0", is_rewritten=True)


def load(array, start):
    return s.Load(s.Register(F32), s.Access(array, start, ALWAYS))


def store(array, start, value=0):
    return s.Store(s.Access(array, start, ALWAYS), (s.Literal.of(np.float32(value)),))


def loop(*body, **options):
    start, stop, stride = (s.IndexOf((), Affine(n)) for n in (0, 16, 1))
    return s.For(COUNTER, start, stop, stride, body, **options)


def kinds(body):
    return " ".join(type(statement).__name__ for statement in s.walk(body))


def test_a_load_is_reused_until_its_array_is_written():
    body = [load(CARRY, AT), load(CARRY, AT), store(CARRY, Affine.of(OTHER)), load(CARRY, AT)]
    assert kinds(eliminate_common_subexpressions(body)) == "Load Store Load"


def test_a_load_before_a_loop_is_stale_inside_if_a_later_statement_there_writes():
    first = Affine(0)
    body = [load(CARRY, first), loop(load(CARRY, first), store(CARRY, AT))]
    assert kinds(eliminate_common_subexpressions(body)) == "Load For Load Store"


def test_a_load_in_a_branch_is_not_there_after_it():
    body = [s.If(s.TRUE, [load(INPUT, AT)]), load(INPUT, AT)]
    assert kinds(eliminate_common_subexpressions(body)) == "If Load Load"


def test_neighbouring_stores_merge_in_any_order():
    (merged,) = vectorize([store(CARRY, AT + k, k) for k in (2, 0, 3, 1)])
    assert merged.values == tuple(s.Literal.of(np.float32(k)) for k in range(4))


def test_the_later_of_two_stores_to_one_element_stays_the_later():
    body = [store(CARRY, AT + 1, -1), store(CARRY, AT, 0), store(CARRY, AT + 1, 1)]
    assert vectorize(body)[-1] == body[-1]


def test_stores_that_may_meet_do_not_change_places():
    body = [store(CARRY, AT), store(CARRY, Affine.of(OTHER)), store(CARRY, AT + 1)]
    assert vectorize(body) == body


@pytest.mark.parametrize(("offset", "order"), [(0, "Store Load Store"), (2, "Load Store Store")])
def test_a_store_sinks_past_a_load_only_of_another_element(offset, order):
    body = store(CARRY, AT), load(CARRY, AT + offset), store(CARRY, AT + 1)
    assert kinds(gather_stores([loop(*body, store_batch=2)])) == f"For {order}"


def test_only_what_a_loop_does_not_write_is_loaded_an_iteration_early():
    body = load(INPUT, AT), load(CARRY, AT), store(CARRY, AT + 4)
    *before, _ = pipeline_loads([loop(*body, pipelined=True)])
    assert [x.access.array for x in before if isinstance(x, s.Load)] == [INPUT]


@pytest.mark.parametrize("team", [Scope.WARP, Scope.BLOCK])
def test_a_team_waits_between_the_phases_that_share_an_array(team):
    shared = s.Array(F32, 64, "out0", is_rewritten=True, shared_by=team)
    phases = load(shared, AT), load(shared, AT + 1), store(shared, AT), store(CARRY, AT)
    (result,) = insert_barriers([loop(*phases)])
    assert kinds(result.body) == "Barrier Load Load Barrier Store Store"
    assert result.body[0] == s.Barrier(team)


def test_a_team_of_one_thread_never_waits():
    body = [loop(load(CARRY, AT), store(CARRY, AT + 1))]
    assert insert_barriers(body) == body


@pytest.mark.parametrize("pair", [(1000001.0, 1000002.0), (0.0, -0.0)])
def test_constants_that_print_or_compare_alike_get_a_kernel_each(backend, pair):
    with np.printoptions(legacy="1.13"):
        results = [jaxfuse.fuse(lambda x, c=c: x * c)(np.ones(4, np.float32))[0] for c in pair]
    assert np.array(results).tobytes() == np.float32(pair).tobytes()


GATHERED = Affine.of(s.Symbol(U32, "i", 15, is_data=True))


@pytest.mark.parametrize(
    ("array", "start", "is_hidden"),
    [
        (CARRY, 60 - AT, True),
        (CARRY, GATHERED * 4, True),
        (CARRY, divmod(GATHERED, 3)[0], True),
        (CARRY, AT, False),
        (INPUT, 60 - AT, False),
        (INPUT, GATHERED * 4, False),
    ],
)
def test_an_index_is_hidden_if_it_may_run_backwards_where_order_matters(array, start, is_hidden):
    body = spell_addresses([load(array, start)], U32)
    assert any(isinstance(statement.value, s.Opaque) for statement in body) == is_hidden


def costly_side(source, *between):
    """A load and a costly op, then `between`, then the select that alone needs them."""
    first, test, side = load(source, AT), load(INPUT, AT + 1), s.Register(F32)
    condition, chosen = s.Register(BOOL), s.Register(F32)
    zero, lazy = s.Literal.of(np.float32(0)), s.OnlyIf((side, condition))
    body = [
        first,
        s.Let(side, s.Call((first.target,), OPS["lgamma"], F32)),
        *between,
        test,
        s.Let(condition, s.Call((test.target, zero), OPS["gt"], BOOL)),
        s.Let(chosen, s.Call((condition, zero, lazy), OPS["select"], F32)),
        s.Store(s.Access(CARRY, AT + 2, ALWAYS), (chosen,)),
    ]
    return kinds(form_branches(body, 40))


def test_an_arm_sinks_below_its_condition_with_its_loads():
    assert costly_side(CARRY) == "Load Let Declare If Load Let Assign Let Store"


@pytest.mark.parametrize("source", [CARRY, INPUT], ids=["itself", "perhaps in place"])
def test_an_arm_leaves_a_load_above_a_store(source):
    assert (
        costly_side(source, store(CARRY, AT))
        == "Load Store Load Let Declare If Let Assign Let Store"
    )


def test_an_arm_does_not_cross_a_jump():
    assert costly_side(INPUT, s.Jump.BREAK) == "Load Let Jump Load Let Let Store"


def test_work_that_two_branches_share_stays_out_of_an_arm_inside_one(backend):
    def function(x, first, second, inner):
        shared = lax.lgamma(x)
        a, b = (jnp.where(inner, op(shared), 0) for op in (lax.lgamma, lax.digamma))
        return jnp.where(first, lax.lgamma(lax.lgamma(a + 3)), 0) + jnp.where(
            second, lax.lgamma(lax.lgamma(b + 3)), 0
        )

    args = np.full(64, 5, np.float32), *(np.arange(64) // 8 & bit > 0 for bit in (1, 2, 4))
    np.testing.assert_allclose(jaxfuse.fuse(function)(*args), function(*args), rtol=1e-4)
