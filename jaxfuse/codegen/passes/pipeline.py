"""Software pipelining: an iteration issues the next one's loads, and never waits for its own."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import takewhile

from jaxfuse.codegen import statements as s
from jaxfuse.codegen.guards import Guards
from jaxfuse.codegen.passes.dependence import written_in
from jaxfuse.ir.affine import Affine


def pipeline_loads(body: s.Body) -> s.Body:
    result: list[s.Statement] = []
    for statement in body:
        statement = s.with_bodies(statement, pipeline_loads)
        if isinstance(statement, s.For) and (statement.pipelined or statement.prefetch):
            result += _pipelined(statement)
        else:
            result.append(statement)
    return result


def _pipelined(loop: s.For) -> Iterator[s.Statement]:
    written = written_in(loop.body)
    leading = takewhile(
        lambda x: isinstance(x, s.Load) and x.access.array not in written, loop.body
    )
    loads = [load for load in leading if isinstance(load, s.Load)]
    if not loads:
        yield loop
        return
    counter, start, stride = Affine.of(loop.counter), _affine(loop.start), _affine(loop.stride)
    fetched = [s.Variable(load.target.type, "next") for load in loads]

    def fetch(accesses: Sequence[s.Access]) -> s.Body:
        arrived = [s.Register(access.type, "m") for access in accesses]
        issued = [s.Load(*pair) for pair in zip(arrived, accesses, strict=True)]
        return [*issued, *(s.Assign(*pair) for pair in zip(fetched, arrived, strict=True))]

    def for_iteration(iteration: Affine, issue: Callable[[list[s.Access]], s.Body]) -> s.Body:
        """Issues an iteration's loads if the loop has it."""
        if iteration.is_constant:
            return issue([load.access.substituted({loop.counter: iteration}) for load in loads])
        # As a branch, this also keeps ptxas from sinking the loads to the end of the iteration.
        exists = Guards([_affine(loop.stop) - 1 - iteration * loop.scale])
        within = replace(loop.counter, prefix="i")  # it has the counter's bounds
        accesses = [load.access.substituted({loop.counter: Affine.of(within)}) for load in loads]
        body = [s.Let(within, s.IndexOf((), iteration)), *issue(accesses)]
        return [s.If(s.Holds((), exists), body)]

    head: list[s.Statement] = []
    if loop.prefetch:
        head += for_iteration(counter + stride * loop.prefetch, lambda x: [*map(s.Prefetch, x)])
    if not loop.pipelined:
        yield replace(loop, body=[*head, *loop.body])
        return
    head += (s.Let(load.target, variable) for load, variable in zip(loads, fetched, strict=True))
    head += for_iteration(counter + stride, fetch)
    yield from (s.Declare(variable, s.Zero(variable.type)) for variable in fetched)
    yield from for_iteration(start, fetch)
    yield replace(loop, body=[*head, *loop.body[len(loads) :]])


def _affine(operand: s.Operand) -> Affine:
    assert isinstance(operand, s.IndexOf)
    return operand.affine
