"""Reverse if-conversion: costly work that is needed under one condition goes behind one branch.

The selects stay, and what a thread has skipped reads as zero. Work that is too cheap for a branch
may so run on made-up values. That does no harm, as indices are clamped, except to a loop that might
then never end: such a loop is behind every condition of its demand.

What others can see is always demanded, so no branch holds a store to a result, a shuffle or a
barrier.
"""

import heapq
import math
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from jaxfuse.codegen import statements as s
from jaxfuse.codegen.passes.demand import (
    MEMORY,
    UNCONDITIONAL,
    Demand,
    Implications,
    Location,
    Summary,
    both,
    demands_in,
    registers_in,
)
from jaxfuse.ir.ops import OPS


def form_branches(body: s.Body, worth: int) -> s.Body:
    """`worth` is the fewest instructions that a branch must skip, for each point that shares it."""
    return _Converter(Implications(body), worth).converted(body, Summary(s.Jump.RETURN))


class _Converter:
    def __init__(self, implied: Implications, worth: int) -> None:
        self.implied, self.worth = implied, worth

    def converted(self, body: s.Body, whole: Summary) -> s.Body:
        """Also adds what the body does to `whole`, the summary of the statement around it."""
        summaries = [self._summary(statement) for statement in body]
        demands = demands_in(summaries)
        scheduler = _Scheduler(demands, self.implied, self.worth)
        result = scheduler.body()
        own = {each.defines for each in summaries}
        outside = {
            condition
            for each, demand in demands.items()
            for condition in demand.union(*each.reads.values())
        }
        outside = {condition for condition in outside if own.isdisjoint(registers_in(condition))}
        for each, demand in demands.items():
            for location, when in each.reads.items():
                if location not in own:
                    whole.read(location, both(demand, when) & outside)
            whole.writes |= each.writes - own
            whole.cost += each.cost
            whole.jumps |= each.jumps
        for register in scheduler.tested - own:
            whole.read(register)
        return result

    def _summary(self, statement: s.Statement) -> Summary:
        summary = Summary(statement)
        match statement:
            case s.Let(target, value) | s.Declare(target, value):
                summary.defines, summary.writes = target, {target}
                self._add_reads(summary, value)
                summary.statement = type(statement)(target, s.unmarked(value))
            case s.Assign(s.Register() as target, value):
                summary.writes = {target}
                summary.read(target)  # which keeps its declaration
                self._add_reads(summary, value)
            case s.Allocate(array) | s.Discard(array):
                summary.defines, summary.writes = array, {array}
            case s.Load(target, access):
                summary.defines, summary.writes = target, {target}
                summary.read(_accessed(summary, access))
            case s.Store(access, values):
                summary.writes = {_accessed(summary, access)}
                self._add_reads(summary, *values)
            case s.Prefetch(access):
                summary.writes = {_accessed(summary, access)}
            case s.Barrier() | s.GhostBarrier():
                summary.writes = {MEMORY}
            case s.Jump():
                summary.jumps = True
            case _:
                self._add_bodies(summary)
        return summary

    def _add_bodies(self, summary: Summary) -> None:
        statement = s.with_bodies(summary.statement, lambda body: self.converted(body, summary))
        summary.statement = statement
        if isinstance(statement, s.If):
            self._add_reads(summary, statement.condition)
            return
        summary.jumps = False
        if isinstance(statement, s.For):
            counter = statement.counter
            self._add_reads(summary, statement.start, statement.stop, statement.stride)
            summary.reads.pop(counter, None)
            summary.cost *= counter.limit + 1
        else:
            assert isinstance(statement, s.Forever), "addresses have been spelled too early"
            summary.cost = math.inf

    def _add_reads(
        self, summary: Summary, *operands: s.Operand, when: Demand = UNCONDITIONAL
    ) -> None:
        for operand in operands:
            if isinstance(operand, s.OnlyIf):
                value, condition = operand.operands
                self._add_reads(summary, condition)
                self._add_reads(summary, value, when=self.implied.of(condition))
            elif isinstance(operand, s.Call):
                # A user's op may hold a loop of its own.
                summary.cost += math.inf if operand.op.preamble else operand.op.cost
                self._add_reads(summary, *operand.operands)
            else:
                if isinstance(operand, s.Exchange):
                    summary.writes.add(MEMORY)
                for register in registers_in(operand):
                    summary.read(register, when)


def _accessed(summary: Summary, access: s.Access) -> Location:
    checks = (check for guards in access.guards for check in guards or ())
    for symbol in s.symbols_in([access.start, *checks]):
        summary.read(symbol)
    summary.cost += access.width
    return access.array if access.array.is_private else MEMORY


class _Phi(NamedTuple):
    """Takes a value out of a branch."""

    variable: s.Variable
    taken: s.Operand
    skipped: s.Operand


class _Scheduler:
    """List scheduling, from the last statement of a body up.

    A statement keeps its place, or if it is in an arm goes just above the first select that needs
    the arm. All of the arm that is ready by then joins it.
    """

    def __init__(self, demands: dict[Summary, Demand], implied: Implications, worth: int) -> None:
        self.implied, self.worth = implied, worth
        self.summaries, self.demands = list(demands), list(demands.values())
        self.tested: set[s.Register] = set()  # by the branches that were formed
        self._saved: dict[s.Operand, float] = {}  # instructions, if a condition fails
        self._first_use: dict[s.Operand, int] = {}
        for number, (each, demand) in enumerate(demands.items()):
            for condition in demand:
                cost = self._price(condition) if each.cost == math.inf else each.cost
                self._saved[condition] = self._saved.get(condition, 0) + cost
            for condition in UNCONDITIONAL.union(*each.reads.values()):
                self._first_use.setdefault(condition, number)
        self._scheduled: list[Summary] = []
        self._placed: set[Location | None] = set()  # what those define
        self._readers: dict[Location, list[Summary]] = {}  # and what they read

    def body(self) -> s.Body:
        if all(saved < self._price(condition) for condition, saved in self._saved.items()):
            return _statements(self.summaries)
        self._before = list(_dependences(self.summaries))
        self._waiting = Counter(number for numbers in self._before for number in numbers)
        ready = [n for n in range(len(self.summaries)) if not self._waiting[n]]
        return _statements(self._block(ready, UNCONDITIONAL, UNCONDITIONAL))

    def _block(self, ready: list[int], entered: Demand, known: Demand) -> list[Summary]:
        """Takes from `ready` all that demands `entered`, and leaves the rest of what gets ready.

        `entered` has the conditions of all branches around the block, and `known` what they imply.
        """
        below: dict[Summary, None] = {}  # from the last one up
        queue: list[tuple[float, int]] = []
        others: list[int] = []
        while True:
            for number in ready:
                if entered <= self.demands[number]:
                    arm = self._arm(number, known)
                    rank = number if arm is None else self._first_use.get(arm, number) - 0.5
                    heapq.heappush(queue, (-rank, -number))
                else:
                    others.append(number)
            ready.clear()
            if not queue:
                ready += others
                return list(reversed(below))
            if (arm := self._arm(-queue[0][1], known)) is None:
                number = -heapq.heappop(queue)[1]
                ready += self._place(number)
                below[self.summaries[number]] = None
                continue
            ready += (-number for _, number in queue if arm in self.demands[-number])
            queue = [entry for entry in queue if arm not in self.demands[-entry[1]]]
            heapq.heapify(queue)
            below |= dict.fromkeys(reversed(self._branch(ready, arm, entered, known, below)))

    def _arm(self, number: int, known: Demand) -> s.Operand | None:
        """The condition that saves the most, of those that can be tested above a statement."""
        candidates = (
            condition
            for condition in self.demands[number] - known
            if self._saved[condition] >= self._price(condition)
            and self._placed.isdisjoint(registers_in(condition))
        )
        return max(candidates, key=self._merit, default=None)

    def _price(self, condition: s.Operand) -> int:
        return self.worth * (len(condition.operands) if isinstance(condition, s.Logical) else 1)

    def _merit(self, condition: s.Operand) -> tuple[float, int, int]:
        strength = len(self.implied.of(condition))
        return self._saved[condition], strength, -self.implied.order[condition]

    def _place(self, number: int) -> Iterator[int]:
        """Gives the statements that were waiting only for this one."""
        self._record(self.summaries[number])
        for earlier in self._before[number]:
            self._waiting[earlier] -= 1
            if not self._waiting[earlier]:
                yield earlier

    def _record(self, summary: Summary) -> None:
        self._scheduled.append(summary)
        self._placed.add(summary.defines)
        for location in summary.reads:
            self._readers.setdefault(location, []).append(summary)

    def _branch(
        self,
        ready: list[int],
        condition: s.Operand,
        entered: Demand,
        known: Demand,
        below: Container[Summary],
    ) -> list[Summary]:
        """`below` is what follows the branch in its own block."""
        start = len(self._scheduled)
        arm = self._block(ready, entered | {condition}, known | self.implied.of(condition))
        cost = sum(each.cost for each in arm)
        if cost < self._price(condition):
            return arm
        inside = set(self._scheduled[start:])
        phis: list[_Phi] = []
        after: list[Summary] = []
        for result in (each.defines for each in arm if isinstance(each.defines, s.Register)):
            readers = [each for each in self._readers.get(result, ()) if each not in inside]
            near = (each for each in readers if each in below)
            merged = [phi for each in near if (phi := self._as_phi(each, condition, result))]
            phis += merged
            if len(merged) < len(readers):
                phis.append(_Phi(s.Variable(result.type, "arm"), result, s.Zero(result.type)))
                define = s.Declare if isinstance(result, s.Variable) else s.Let
                after.append(Summary(define(result, phis[-1].variable), defines=result))
        body = [*_statements(arm), *(s.Assign(phi.variable, phi.taken) for phi in phis)]
        branch = Summary(s.If(condition, body), cost=cost)
        for register in registers_in(condition):
            self.tested.add(register)
            branch.read(register)
        before = [Summary(s.Declare(phi.variable, phi.skipped)) for phi in phis]
        self._record(branch)
        return [*before, branch, *after]

    def _as_phi(self, reader: Summary, condition: s.Operand, result: s.Register) -> _Phi | None:
        """A select on the branch's own condition costs nothing, if its other side is at hand."""
        match reader.statement:
            case s.Let(target, s.Call((test, skipped, taken), op)) if op is OPS["select"]:
                if skipped is result:
                    test, skipped, taken = s.Logical((test,), s.Logical.Kind.NOT), taken, skipped
                is_same = taken is result and self.implied.of(test) == self.implied.of(condition)
                if is_same and self._placed.isdisjoint(registers_in(skipped)):
                    phi = _Phi(s.Variable(target.type, "arm"), result, skipped)
                    reader.statement = s.Let(target, phi.variable)
                    return phi
        return None


def _statements(summaries: Sequence[Summary]) -> list[s.Statement]:
    return [each.statement for each in summaries]


def _dependences(body: Sequence[Summary]) -> Iterator[set[int]]:
    """For each statement, the earlier ones that it must follow. Nothing crosses a jump."""
    writer: dict[Location, int] = {}
    readers: dict[Location, list[int]] = {}
    last_jump = -1
    for number, each in enumerate(body):
        before = {
            writer[location] for location in (*each.reads, *each.writes) if location in writer
        }
        before.update(range(last_jump, number) if each.jumps else [last_jump])
        for location in each.writes:
            before.update(readers.pop(location, ()))
            writer[location] = number
        for location in each.reads.keys() - each.writes:
            readers.setdefault(location, []).append(number)
        last_jump = number if each.jumps else last_jump
        yield before - {-1}
