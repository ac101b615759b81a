"""Edits of jaxprs that need no tracing: inlining calls, and marking donated inputs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from jax.extend.core import JaxprEqn, Literal, Var, jaxprs_in_params
from jax.extend.core.primitives import closed_call_p

from jaxfuse import compat
from jaxfuse.compat import Jaxpr
from jaxfuse.frontend.marker import is_marker, marking
from jaxfuse.planner.graph.kinds import DONATED, PLAIN_CALLS

Atom = Var | Literal


class Builder:
    """Collects the equations of one jaxpr from others, each copy on variables of its own."""

    def __init__(self, *, flatten: bool) -> None:
        self.eqns: list[JaxprEqn] = []
        self.consts: dict[Var, Any] = {}
        self._flatten = flatten

    def inline(self, jaxpr: Jaxpr, args: Sequence[Atom], caller: Any = None) -> list[Atom]:
        """Appends `jaxpr` applied to `args`, less its donation markers, and gives its outputs."""
        body, consts = compat.open_jaxpr(jaxpr)
        renamed: dict[Var, Atom] = dict(zip(body.invars, args, strict=True))
        for var, value in zip(body.constvars, consts, strict=True):
            renamed[var] = copy = Var(var.aval)
            self.consts[copy] = value

        def read(atoms: Iterable[Atom]) -> list[Atom]:
            return [atom if isinstance(atom, Literal) else renamed[atom] for atom in atoms]

        for eqn in body.eqns:
            operands, source = read(eqn.invars), eqn.source_info
            if caller is not None:  # a cached jaxpr remembers the line of its first caller only
                source = caller.replace(name_stack=caller.name_stack + source.name_stack)
            if is_marker(eqn, DONATED):
                results = operands
            elif self._flatten and (callee := _plain_callee(eqn)) is not None:
                results = self.inline(callee, operands, source)
            else:
                results = [type(var)(var.aval) for var in eqn.outvars]
                self.eqns.append(compat.rewire(eqn, operands, results, source_info=source))
            renamed.update(zip(eqn.outvars, results, strict=True))
        return read(body.outvars)

    def finish(self, invars: Sequence[Var], outvars: Sequence[Atom], like: Jaxpr) -> Jaxpr:
        return compat.new_jaxpr(invars, outvars, self.eqns, like, self.consts)


def _plain_callee(eqn: JaxprEqn) -> Jaxpr | None:
    """The body of a call that has no rules of its own, so that inlining it loses nothing."""
    name = compat.primitive_name(eqn)
    is_plain = compat.is_plain_jit(eqn) if name == "jit" else name in PLAIN_CALLS
    return eqn.params[PLAIN_CALLS[name]] if is_plain else None


def fresh_vars(avals: Iterable[Any]) -> list[Var]:
    return [Var(aval) for aval in avals]


def copy(jaxpr: Jaxpr, *, flatten: bool) -> Jaxpr:
    """A closed copy without donation markers, and if `flatten` also without plain calls."""
    builder = Builder(flatten=flatten)
    invars = fresh_vars(jaxpr.in_avals)
    return builder.finish(invars, builder.inline(jaxpr, invars), jaxpr)


def as_one_call(primitive: Any, jaxpr: Jaxpr, **params: Any) -> Jaxpr:
    """A jaxpr of the same type, signature and effects whose only equation calls `jaxpr`.

    Its constants become operands of the call, but for those that can be spread within it.
    """
    body, consts = compat.open_jaxpr(jaxpr)
    spread, _ = compat.open_jaxpr(compat.spread_uniform_constants(jaxpr))
    inputs = [*spread.constvars, *spread.invars]
    callee = compat.new_jaxpr(inputs, body.outvars, spread.eqns, body)
    results = fresh_vars(body.out_avals)
    call = compat.new_eqn(primitive, inputs, results, call_jaxpr=callee, **params)
    wrapped = body.replace(outvars=results, eqns=[call], debug_info=body.debug_info)
    return wrapped if body is jaxpr else type(jaxpr)(wrapped, consts)


def edit_equations(value: Any, primitive: Any, edit: Callable[[Any], Any]) -> Any:
    """A jaxpr or parameter with `edit` applied to each use of `primitive`, or itself if none."""
    if type(value) is tuple:
        items = tuple(edit_equations(item, primitive, edit) for item in value)
        return value if all(new is old for new, old in zip(items, value)) else items
    if not hasattr(value, "eqns"):
        return value
    body, consts = compat.open_jaxpr(value)
    eqns = []
    for eqn in body.eqns:
        old = tuple(eqn.params.values())
        if (new := edit_equations(old, primitive, edit)) is not old:
            eqn = eqn.replace(params=dict(zip(eqn.params, new)))
        eqns.append(edit(eqn) if eqn.primitive is primitive else eqn)
    if all(new is old for new, old in zip(eqns, body.eqns)):
        return value
    edited = body.replace(eqns=eqns)
    return edited if body is value else type(value)(edited, consts)


def as_call(eqn: JaxprEqn, body: Jaxpr) -> JaxprEqn:
    """A plain call of `body` in an equation's place."""
    return eqn.replace(primitive=closed_call_p, params={"call_jaxpr": body})


def all_equations(jaxpr: Jaxpr) -> Iterator[Any]:
    """Those of a jaxpr, and of the jaxprs inside it at any depth."""
    for eqn in jaxpr.eqns:
        yield eqn
        for body in jaxprs_in_params(eqn.params):
            yield from all_equations(body)


def holds(jaxpr: Jaxpr, primitive: Any) -> bool:
    return any(eqn.primitive is primitive for eqn in all_equations(jaxpr))


def donated_inputs(jaxpr: Jaxpr) -> set[int]:
    """The positions of the inputs that pass through a donation marker."""
    body, _ = compat.open_jaxpr(jaxpr)
    marked = {id(eqn.invars[0]) for eqn in body.eqns if is_marker(eqn, DONATED)}
    return {position for position, var in enumerate(body.invars) if id(var) in marked}


def mark_donated(jaxpr: Jaxpr, positions: Iterable[int]) -> Jaxpr:
    """Passes these inputs through markers, which stay right however JAX rearranges the inputs."""
    body, consts = compat.open_jaxpr(jaxpr)
    invars, markers = list(body.invars), []
    for position in sorted(positions):
        var = invars[position]
        invars[position] = Var(var.aval)
        markers.append(marking(invars[position], var, DONATED))
    if not markers:
        return jaxpr
    bound = dict(zip(body.constvars, consts, strict=True))
    return compat.new_jaxpr(invars, body.outvars, [*markers, *body.eqns], body, bound)


def without_donation(jaxpr: Jaxpr) -> Jaxpr:
    """The same jaxpr with no input marked as donated."""
    marked = any(is_marker(eqn, DONATED) for eqn in jaxpr.eqns)
    return _cached_copy(jaxpr) if marked else jaxpr


@compat.cache_while_alive
def _cached_copy(jaxpr: Jaxpr) -> Jaxpr:
    return copy(jaxpr, flatten=False)
