"""What further steps do to a lane that is done, while a loop goes on for the others.

The rules compute one step for a generic lane. Its flag is assumed to say "done", and the step is
simplified. What cannot be shown that way counts as changing.
"""

from collections.abc import Callable, Container, Iterator, Mapping
from functools import partial
from itertools import islice, product

from jaxfuse.ir.affine import Axis, Position, along
from jaxfuse.ir.dtypes import BOOL
from jaxfuse.ir.values import Value
from jaxfuse.planner import limits
from jaxfuse.planner.analyse.assuming import Assuming
from jaxfuse.planner.analyse.axes import Dimensions
from jaxfuse.planner.analyse.predicates import Poll
from jaxfuse.planner.graph.loops import Carried, LoopNode
from jaxfuse.planner.graph.nodes import Var, unspread
from jaxfuse.planner.rules import Family, family_of
from jaxfuse.planner.rules.evaluator import Evaluator, Misfit
from jaxfuse.planner.rules.probe import Unknown
from jaxfuse.planner.rules.reductions import terms_of
from jaxfuse.planner.rules.values import Values

_MOST_GUESSES = 6  # at which dimensions of a carry are the lanes


def stays_done(loop: LoopNode, poll: Poll) -> bool:
    try:
        return _DoneLane(loop, poll).stays_done()
    except Misfit:  # the step is too large to look into
        return False


def is_masked(loop: LoopNode, poll: Poll, dimensions: Dimensions) -> bool:
    """Whether such a lane also keeps all its results. `dimensions` are those of the whole nest."""
    if loop.has_traps:  # a lane that is done may still come to one, which changes the others
        return False
    try:
        lane = _DoneLane(loop, poll)
        used = (carry for carry in loop.carries if carry.is_used)
        return lane.stays_done() and all(lane.is_frozen(carry, dimensions) for carry in used)
    except Misfit:
        return False


def looks_masked(
    loop: LoopNode, poll: Poll, dimensions: Dimensions, exempt: Container[Carried]
) -> bool:
    """Less is asked of a vote: that its flags come from the state, and keep a lane's numbers."""
    if len(dimensions.get(poll.flags, ())) < sum(extent > 1 for extent in poll.flags.shape):
        return False
    carried, lanes = {carry.current for carry in loop.carries}, set(poll.flags.shape)

    def may_be_kept(carry: Carried) -> bool:
        select = carry.next.node
        if not (select and select.kind == "select_n" and carry.current in select.inputs):
            return False
        mask = unspread(select.inputs[0])
        return mask in carried or _are_equal(mask, unspread(poll.flags))

    own = (c for c in loop.carries if c.is_used and lanes.issubset(c.current.shape))
    return all(may_be_kept(c) for c in own if c not in exempt and c.current.dtype != BOOL)


def _are_equal(first: Var, second: Var) -> bool:
    """A predicate and a body each compute the flags for themselves."""
    if first.shape != second.shape:
        return False
    evaluator = Evaluator(_is_opaque, limits.PROVED_VALUES)
    lane = tuple(along(Axis(n)) for n in first.shape)
    try:
        return evaluator.value(first, lane) is evaluator.value(second, lane)
    except Misfit:
        return False


class _DoneLane:
    def __init__(self, loop: LoopNode, poll: Poll) -> None:
        self.loop, self.poll, self.values = loop, poll, Values()
        self.lane = tuple(along(Axis(n)) for n in poll.flags.shape)
        self.step = self._evaluator({})
        self.first_flag = self._flag_with(lambda carry: carry.init)
        self.next_flag = self._flag_with(lambda carry: carry.next)
        masks = (c.current for c in loop.carries if self._implies_active(c))
        tests = {self.step.value(mask, self.lane): False for mask in masks}
        flag = self.step.value(poll.flags, self.lane)
        tests[flag] = not poll.when_active
        self.done = Assuming(self.values, tests, elsewhere={flag: poll.when_active})

    def stays_done(self) -> bool:
        return self.done.decides(self.next_flag, not self.poll.when_active)

    def is_frozen(self, carry: Carried, dimensions: Dimensions) -> bool:
        """A wrong guess at which of its dimensions are the lanes only makes the proof fail."""
        for at in islice(self._places_in(carry.current, dimensions), _MOST_GUESSES):
            old, new = (self.step.value(var, at) for var in (carry.current, carry.next))
            if self.done.simplified(old) is self.done.simplified(new):
                return True
        return False

    def _places_in(self, var: Var, dimensions: Dimensions) -> Iterator[Position]:
        """Where the lane may be. Only along the flags' own classes does one thread have both."""
        classes, own = dimensions.get(self.poll.flags, {}), dimensions[var]

        def matches(d: int, extent: int) -> list[int]:
            alike = (e for e, n in enumerate(var.shape) if n == extent)
            return [e for e in alike if d not in classes or own[e] is classes[d]]

        lanes = {d: n for d, n in enumerate(self.poll.flags.shape) if n > 1}
        for chosen in product(*map(matches, lanes, lanes.values())):
            at = {e: self.lane[d] for d, e in zip(lanes, chosen, strict=True)}
            if len(at) == len(lanes):
                yield tuple(at.get(e, along(Axis(n))) for e, n in enumerate(var.shape))

    # ---- One step, in values ----

    def _evaluator(self, held: Mapping[Var, Callable[[Position], Value]]) -> Evaluator:
        evaluator = Evaluator(_is_opaque, limits.PROVED_VALUES)
        evaluator.values = self.values
        evaluator.held |= held
        return evaluator

    def _flag_with(self, state: Callable[[Carried], Var]) -> Value:
        """The lane's flag at another time, of which nothing is known but the carries."""
        held: dict[Var, Callable[[Position], Value]] = {
            var: partial(_anything, var) for var in self.loop.defined if _is_opaque(var)
        }
        held |= {c.current: partial(self.step.value, state(c)) for c in self.loop.carries}
        return self._evaluator(held).value(self.poll.flags, self.lane)

    def _implies_active(self, carry: Carried) -> bool:
        """Whether it is a mask that holds only in an active lane, at first and after each step."""
        if (carry.current.shape, carry.current.dtype) != (self.poll.flags.shape, BOOL):
            return False
        for mask, flag in ((carry.init, self.first_flag), (carry.next, self.next_flag)):
            holds = Assuming(self.values, {self.step.value(mask, self.lane): True})
            if not holds.decides(flag, self.poll.when_active):
                return False
        return True


def _is_opaque(var: Var) -> bool:
    node = var.node
    if node is None or family_of(node) in (None, Family.RUNNING):
        return True
    return terms_of(node) > limits.INLINED_TERMS


def _anything(var: Var, _: Position) -> Value:
    return Unknown(var.dtype, frozenset())
