"""How the teams of a loop fit onto the multiprocessors, and where that leaves their weights.

A weight is any value that the steps read and never change. Registers take as many as they can, and
the rest are *stashed* in shared memory. The planner asks with estimates, the launch with a plan.
"""

from dataclasses import dataclass
from functools import cached_property

from jaxfuse.ir.gpu import MOST_REGISTERS, VECTOR_WORDS, WARP, WORD, Gpu
from jaxfuse.ir.plan import TeamForm
from jaxfuse.ir.powers import ceil_div, power_below

_REGISTER_GRAIN = 8  # a thread gets registers in multiples of it
_IN_CLUSTERS = 0.9  # of the multiprocessors, as a cluster must lie within one group of them
_LOADED_AHEAD = 8  # stashed words, for each register that is left free to load them early
_ANY = 1 << 10  # steps
_RESERVED_BYTES = 1024  # of shared memory, that the driver keeps for each block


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

    @cached_property
    def teams_in_block(self) -> int:
        """Whole warps, and few enough that every multiprocessor gets a block."""
        if self.threads > WARP:
            return 1
        most = self.gpu.tuning.team_blocks[self.common_weights > MOST_REGISTERS] // self.threads
        room = self.gpu.shared_bytes / 4 / max(self.published_bytes * self.form.problems, 1)
        wanted = power_below(min(most, room, self.teams / self.gpu.filling_blocks))
        return max(wanted, WARP // self.threads)

    @property
    def block(self) -> int:
        return self.teams_in_block * self.threads // self.form.blocks

    @property
    def team_bytes(self) -> int:
        """The shared memory of a block, but for the stash."""
        return self.teams_in_block * self.form.problems * self.published_bytes

    # ---- Registers ----

    @cached_property
    def _wanted_registers(self) -> int:
        base, each = self.gpu.tuning.team_working_registers
        own = each + self.state + self.own_weights
        return base + self.common_weights + self.form.problems * own + self._load_registers

    @property
    def _load_registers(self) -> int:
        """For this step's loads and the next one's, if those are few."""
        return min(2 * self.streamed * self.form.problems, self.gpu.tuning.load_registers[0])

    def _most_registers(self, blocks: int) -> int:
        """Warps are dealt out to the schedulers, each of which has registers of its own."""
        threads = _rounded_up(blocks * self.block, self.gpu.small_block)
        most = self.gpu.registers // threads // _REGISTER_GRAIN * _REGISTER_GRAIN
        return min(most, MOST_REGISTERS)

    @cached_property
    def registers(self) -> int:
        return min(_rounded_up(self._wanted_registers, _REGISTER_GRAIN), self._most_registers(1))

    @property
    def steps_ahead(self) -> int:
        """Of how many a thread can hold the loads twice over, with as many blocks resident."""
        spare = self._most_registers(self.resident_blocks) - self.registers
        room = min(spare + self._load_registers, 3 * self.gpu.tuning.load_registers[1] // 2)
        return room // (2 * self.streamed * self.form.problems) if self.streamed else _ANY

    @cached_property
    def stashed(self) -> tuple[int, int]:
        """Of the common weights, which go first as a block needs one copy, and of the own ones."""
        excess = max(self._wanted_registers - self.registers, 0)
        excess = _rounded_up(excess + excess // _LOADED_AHEAD, VECTOR_WORDS)
        room = max(self.gpu.shared_bytes - 2 * self.team_bytes, 0) // WORD
        common = min(excess, self.common_weights, _whole_vectors(room // self._common_threads))
        room -= _rounded_up(common, VECTOR_WORDS) * self._common_threads
        own = self.own_weights if self.form.problems == 1 else 0
        return common, min(excess - common, own, _whole_vectors(room // self.block))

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
        common, own = (_rounded_up(words, VECTOR_WORDS) for words in self.stashed)
        return WORD * (common * self._common_threads + own * self.block)

    @property
    def blocks(self) -> int:
        return ceil_div(self.teams, self.teams_in_block) * self.form.blocks

    @property
    def busiest(self) -> int:
        """The most blocks that one multiprocessor runs in all. Clusters leave some of them out."""
        size, usable = self.form.blocks, self.gpu.multiprocessors
        if size > 1:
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


def _rounded_up(count: int, grain: int) -> int:
    return ceil_div(count, grain) * grain


def _whole_vectors(words: int) -> int:
    return words - words % VECTOR_WORDS
