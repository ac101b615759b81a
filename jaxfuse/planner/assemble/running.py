"""A thread's elements of a running result, from its own terms and the totals of those before."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate

from jaxfuse.ir.affine import ZERO, Position, bounds_checks
from jaxfuse.ir.values import Value
from jaxfuse.planner.assemble.sharing import team_total
from jaxfuse.planner.mapping.teams import Cyclic, Team
from jaxfuse.planner.rules.running import Running
from jaxfuse.planner.rules.values import Values


def running_results(
    values: Values,
    team: Team,
    running: Running,
    dealt: Cyclic | None,
    terms: Mapping[Position, Value],
) -> dict[Position, Value]:
    """`terms` are in order, and `dealt` says how the team has dealt out the running axis."""
    monoid, sequences = running.monoid(values), dict[Position, list[Position]]()
    combine, dtype = partial(values.apply, monoid.op), running.node.output.dtype
    for position in terms:
        sequences.setdefault(running.moved(position, ZERO), []).append(position)

    def within(stretch: Sequence[Position]) -> list[Value]:
        own = [values.cast(terms[position], monoid.identity.dtype) for position in stretch]
        if running.reverse:  # the slots past the end come first
            checks = (bounds_checks([at[running.axis]], [running.length]) for at in stretch)
            own = [values.select(values.holds(c), x, monoid.identity) for c, x in zip(checks, own)]
        return list(accumulate(own, combine))

    results: dict[Position, Value] = {}
    for sequence in sequences.values():
        width, order = dealt.width if dealt else len(sequence), -1 if running.reverse else 1
        stretches = [sequence[n : n + width][::order] for n in range(0, len(sequence), width)]
        earlier: Value | None = None  # the total of the cycles so far
        for stretch in stretches[::order]:
            own = within(stretch)
            if dealt:
                before = values.prefix(monoid, own[-1], dealt.axes, running.reverse)
                total = team_total(values, team, monoid, own[-1], [dealt.side])
                if earlier:
                    before, total = combine(earlier, before), combine(earlier, total)
                own, earlier = [combine(before, x) for x in own], total
            results |= {at: values.cast(x, dtype) for at, x in zip(stretch, own, strict=True)}
    return results
