"""How the teams of a loop fit onto the multiprocessors, and where that leaves their weights.

A weight is any value that the steps read and never change. Registers take as many as they can, and
the rest are *stashed* in shared memory. The planner asks with estimates, the launch with a plan.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from jaxfuse.ir.gpu import MOST_REGISTERS, VECTOR_WORDS, WARP, WORD, Gpu
from jaxfuse.ir.hierarchy import Scope
from jaxfuse.ir.plan import TeamForm
from jaxfuse.ir.powers import ceil_div, power_below, round_up

_REGISTER_GRAIN = 8  # a thread gets registers in multiples of it
_RESERVED_BYTES = 1024  # of shared memory, that the driver keeps for each block
_IN_CLUSTERS = 0.9  # of the multiprocessors, as a cluster must lie within one group of them
_BANK_PADDING = 2  # times its size that a small array can take, where teams share a block
_PUBLISHED_SHARE = 1 / 4  # of the shared memory, past which a block takes no further teams
_LOADED_AHEAD = 8  # stashed words, for each register that is left free to load them early


class Stashed(NamedTuple):
    common: int  # these go first, as a block needs only one copy of them
    own: int


@dataclass(frozen=True)
class Residency:
    """Counts of words are those of one thread."""

    gpu: Gpu
    form: TeamForm
    problems: int
    threads: int  # of a team
    state: int  # words, for each problem
    streamed: int  # words that a step loads for each problem
    common_weights: int  # words that all problems have alike
    own_weights: int  # and those of each problem
    published_bytes: int  # of a team, for each problem

    @property
    def teams(self) -> int:
        return ceil_div(self.problems, self.form.problems)

    @property
    def fewest_teams(self) -> int:
        """A block is whole warps."""
        return max(WARP // self.threads, 1)

    @cached_property
    def teams_in_block(self) -> int:
        """Few enough that every multiprocessor gets a block."""
        gpu, tuning = self.gpu, self.gpu.tuning
        if self.form.scope(self.threads) > Scope.WARP:
            return 1
        threads = (
            tuning.stashing_block if self.common_weights > MOST_REGISTERS else tuning.team_block
        )
        room = (
            _PUBLISHED_SHARE * gpu.shared_bytes / max(self.published_bytes * self.form.problems, 1)
        )
        wanted = power_below(min(threads / self.threads, room, self.teams / gpu.filling_blocks))
        return max(wanted, self.fewest_teams)

    @property
    def block(self) -> int:
        return self.teams_in_block * self.form.threads_in_block(self.threads)

    @property
    def team_bytes(self) -> int:
        """The shared memory of a block, but for the stash."""
        return self.teams_in_block * self.form.problems * self.published_bytes

    # ---- Registers ----

    @cached_property
    def _wanted_registers(self) -> int:
        tuning = self.gpu.tuning
        common = tuning.team_registers + self.common_weights + self._load_registers
        own = tuning.problem_registers + self.state + self.own_weights
        return common + self.form.problems * own

    @property
    def _load_registers(self) -> int:
        """For this step's loads and the next one's, if those are few."""
        return min(2 * self.streamed * self.form.problems, self.gpu.tuning.load_registers[0])

    def _most_registers(self, blocks: int) -> int:
        """Warps are dealt out to the schedulers, each of which has registers of its own."""
        threads = round_up(blocks * self.block, self.gpu.small_block)
        most = self.gpu.registers // threads // _REGISTER_GRAIN * _REGISTER_GRAIN
        return min(most, MOST_REGISTERS)

    @cached_property
    def registers(self) -> int:
        return min(round_up(self._wanted_registers, _REGISTER_GRAIN), self._most_registers(1))

    @property
    def steps_ahead(self) -> int:
        """How many an unrolled iteration can have, if it is to load the next one's `xs` early."""
        tuning = self.gpu.tuning
        if not self.streamed:
            return tuning.team_unroll
        spare = self._most_registers(self.resident_blocks) - self.registers
        room = min(spare + self._load_registers, tuning.team_load_registers)
        return room // (2 * self.streamed * self.form.problems)

    @property
    def published_steps(self) -> float:
        """How many steps of an unrolled iteration can publish to arrays of their own."""
        room = self.gpu.shared_bytes / self.resident_blocks - self.stash_bytes
        return room / max(_BANK_PADDING * self.team_bytes, 1)

    @cached_property
    def stashed(self) -> Stashed:
        excess = max(self._wanted_registers - self.registers, 0)
        excess = round_up(excess + excess // _LOADED_AHEAD, VECTOR_WORDS)
        room = max(self.gpu.shared_bytes - _BANK_PADDING * self.team_bytes, 0) // WORD
        common = min(excess, self.common_weights, _whole_vectors(room // self._common_threads))
        room -= round_up(common, VECTOR_WORDS) * self._common_threads
        own = self.own_weights if self.form.problems == 1 else 0
        return Stashed(common, min(excess - common, own, _whole_vectors(room // self.block)))

    @property
    def spilled(self) -> int:
        """What neither holds, so that the compiler puts it into local memory."""
        return max(self._wanted_registers - self.registers - sum(self.stashed), 0)

    @property
    def _common_threads(self) -> int:
        return self.block // self.teams_in_block

    # ---- Occupancy ----

    @property
    def stash_bytes(self) -> int:
        common, own = (round_up(words, VECTOR_WORDS) for words in self.stashed)
        return WORD * (common * self._common_threads + own * self.block)

    @property
    def blocks(self) -> int:
        return ceil_div(self.teams, self.teams_in_block) * self.form.blocks

    @property
    def busiest(self) -> int:
        """The most blocks that one multiprocessor runs in all. Clusters leave some of them out."""
        size, usable = self.form.blocks, self.gpu.multiprocessors
        if self.form.scope(self.threads) is Scope.CLUSTER:
            usable = max(int(usable * _IN_CLUSTERS) // size, 1) * size
        return ceil_div(self.blocks, usable)

    @cached_property
    def resident_blocks(self) -> int:
        """On one multiprocessor: as many as it has room for, if there are that many."""
        gpu, shared = self.gpu, self.team_bytes + self.stash_bytes + _RESERVED_BYTES
        warps = gpu.registers // gpu.small_block // self.registers * gpu.warp_schedulers
        room = min(
            min(warps * WARP, gpu.resident_threads) // self.block,
            (gpu.shared_bytes + _RESERVED_BYTES) // shared,
            gpu.resident_blocks,
        )
        return max(min(room, self.busiest), 1)


def _whole_vectors(words: int) -> int:
    return words - words % VECTOR_WORDS
