"""Sends small programs down the paths that only large ones take: odd schedules and low limits."""

import contextlib
import math
from dataclasses import replace
from random import Random
from unittest import mock

import numpy as np

from fuzz.families import family_of
from jaxfuse.codegen.kernel import generate
from jaxfuse.codegen.lowering import records
from jaxfuse.ir.gpu import Gpu
from jaxfuse.ir.hierarchy import Storage
from jaxfuse.ir.plan import TeamForm
from jaxfuse.ir.powers import ceil_div, power_above
from jaxfuse.ir.printer import format_kernel
from jaxfuse.ir.values import Published, extent_of
from jaxfuse.launch import traffic
from jaxfuse.launch.choose import choose_schedules
from jaxfuse.launch.grid import completed
from jaxfuse.launch.halos import halos_of
from jaxfuse.launch.schedule import Schedule, Spread
from jaxfuse.launch.teams import team_row, weights_of
from jaxfuse.launch.unrolling import unrolled_size
from jaxfuse.planner import limits, loops, program
from jaxfuse.planner.assemble.tasks import Kind
from jaxfuse.planner.chunks import split
from jaxfuse.planner.chunks.passes import Chunking
from jaxfuse.planner.graph import verifier
from jaxfuse.planner.mapping import candidates, problem, rank, search, team_sizes, teams, tiles
from jaxfuse.planner.partition import inlining, materialize
from jaxfuse.planner.partition.balance import Scales
from jaxfuse.planner.read import windows
from jaxfuse.planner.refusal import Cause, refusal
from jaxfuse.planner.regions.layouts import Sequences
from jaxfuse.planner.rewrite import marginals, products, versions
from jaxfuse.reference import interpreter

_LOW_LIMITS = (
    (limits, "CONE_COST", 6),
    (limits, "CONE_LEAVES", 2),
    (limits, "PLAN_VALUES", 12),
    (limits, "PLAN_BUFFERS", 4),
    (limits, "KERNEL_BUFFERS", 6),
    (limits, "SHORT_DOMAIN", 1),
    (limits, "LONG_SUM", 4),
    (limits, "ADDED_MEMORY", (math.inf,)),
    (limits, "FEW_VALUES", 2),
    (materialize, "CLEAR_GAIN", 0),
    (materialize, "_is_unrolled", lambda reduction, _: reduction.length <= 8),
)

# Sides, as (major, minor), that need not suit the arrays: with idle threads, or with three warps.
_WITHIN_A_WARP = ((2, 1), (4, 1), (8, 1), (2, 2), (4, 2), (2, 4), (32, 1))
_EVEN_WARPS = ((4, 16), (64, 1), (16, 4), (32, 4))
_SIDES = (*_WITHIN_A_WARP, (24, 4), *_EVEN_WARPS[:2])


@contextlib.contextmanager
def forced_planning(seed):
    """Each choice depends on the seed and on shapes alone, so all back ends get the same plans."""
    rng = Random(f"planning {seed}")
    patches = [patch for patch in _LOW_LIMITS if rng.random() < 0.12]
    judge = program.left_to_xla
    wants_teams = family_of(seed) in ("teams", "fields") and rng.random() < 0.9
    wants_grids = Random(f"grids {seed}").random() < (0.8 if family_of(seed) == "fields" else 0.2)

    def partials_for(reduction, *_):
        choose = Random(f"{seed} {reduction.operand.shape} {reduction.dims}").choice
        return choose([1, 2, 3, 5]) if reduction.has_one_pass and reduction.length > 1 else 1

    def refuse_some(graph, partition, setting, target):
        forced = refusal(Cause.DEVICES, why="forced")
        refused = judge(graph, partition, setting, replace(target, refusal=forced))
        size = lambda unit: unit.tasks[0].node.inputs[0].size if unit.tasks[0].node.inputs else 0
        is_split = lambda unit: unit.has(Kind.PARTIAL, Kind.FINISH)  # both halves go one way
        chosen = {u: why for u, why in refused.items() if not is_split(u) and size(u) % 3 == 0}
        return chosen | judge(graph, partition, setting, target)

    def any_mapping(options, xla_us):
        """Also a slow one, as long as the emulator will get through it."""
        options = list(options)
        possible = [o for o in options if o.estimate.us < math.inf and _is_quick(o.phased)]
        chooser = Random(f"{seed} {len(possible)} {xla_us}")
        if wants_teams:
            possible = _with_teams(possible, chooser)
        return chooser.choice(possible) if possible else rank.choose(options, xla_us)

    if rng.random() < (0.85 if wants_teams else 0.5):  # teams even for short dimensions
        patches += [(limits, "LONG_DIMENSION", 3), (teams, "SHORTEST_DEALT", rng.choice([2, 3, 5]))]
        patches += [(limits, "TEAM_DOMAIN", rng.choice([1, 4])), (products, "FEWEST_TERMS", 2)]
        patches.append((search, "may_gain_by_inner_loops", lambda *_: True))
        patches.append((versions, "LARGE_PRODUCT", rng.choice([8, versions.LARGE_PRODUCT])))
        patches.append((versions, "SHORTEST_SUNK", rng.choice([2, 2, versions.SHORTEST_SUNK])))
        if wants_grids:
            patches += _grid_patches(seed)
        elif rng.random() < 0.2:
            patches.append((team_sizes, "_shapes", _odd_shapes(seed, _EVEN_WARPS)))
            patches.append((candidates, "teams_for", _clusters_for))
        else:
            patches.append((team_sizes, "_shapes", _odd_shapes(seed, _SIDES)))
    if rng.random() < 0.4:
        patches.append((materialize, "partials_for", partials_for))
    if rng.random() < 0.6 or wants_teams:
        patches.append((loops, "choose", any_mapping))
    if family_of(seed) == "running" and rng.random() < 0.7:  # columns, chunks and parts of trees
        patches += [(limits, "ROW_VALUES", rng.choice([16, 64]))]
        chunk = rng.choice([5, 16, 32, 70])
        patches += [(Sequences, "chunk", lambda self, _: min(chunk, self.length // 2))]
        patches += [(limits, "COLUMN_TERMS", rng.choice([32, limits.COLUMN_TERMS]))]
    patches += [*_time_splits(seed), (verifier, "is_on", True)]
    if Random(f"inlining {seed}").random() < 0.4:  # as for short reductions with many results
        patches.append((inlining, "_suits_threads", lambda *_: True))
    if Random(f"views {seed}").random() < 0.7:  # as for large arrays, and for many windows
        patches += [(marginals, "_saves_a_pass", lambda *_: True), (windows, "FEWEST_WINDOWS", 2)]
    if Random(f"estimates {seed}").random() < 0.5:  # as for programs that keep the GPU busy
        patches.append((Scales, "program_us", lambda _: math.inf))
    verdict = rng.choice([judge, judge, refuse_some, *[lambda *_: {}] * 5])
    with contextlib.ExitStack() as stack:
        for module, name, value in [*patches, (program, "left_to_xla", verdict)]:
            stack.enter_context(mock.patch.object(module, name, value))
        yield


def _time_splits(seed):
    """Chunks of a few steps, for any loop that can be split over time."""
    rng = Random(f"chunks {seed}")
    chunking = Chunking(length=rng.choice([2, 3, 4]), fan_in=rng.choice([2, 3, 16]))
    chunking_for = lambda loop, *_: chunking if loop.control.length > chunking.length else None
    is_forced = rng.random() < (0.9 if family_of(seed) == "recurrences" else 0.1)
    return [(split, "pays", lambda *_: True), (split, "chunking_for", chunking_for)] * is_forced


def _with_teams(options, rng):
    """Those with a team, if any. Forms that few of them have are favoured."""
    options = [o for o in options if o.phased.mapping.team.sides] or options
    if rng.random() < 0.7:
        most = max(map(_products_outside, options), default=0)
        options = [o for o in options if _products_outside(o) == most]
    if rng.random() < 0.5:
        options = [o for o in options if _fills_shared_memory_in_a_loop(o)] or options
    return options


def _products_outside(option):
    return sum(node.kind == "dot_general" for node in option.version.nodes)


def _fills_shared_memory_in_a_loop(option):
    mapping = option.phased.mapping
    shared = (x for x in mapping.phases.values() if x.storage is Storage.SHARED)
    return not all(mapping.is_unrolled(placement.extents) for placement in shared)


def _clusters_for(loop, facts, lanes, extents, gpu):
    """The usual teams as two blocks each, which takes major sides with even numbers of warps."""
    form = TeamForm(blocks=min(2, gpu.largest_cluster))
    usual = team_sizes.teams_for(loop, facts, lanes, extents, gpu)
    return [replace(team, form=form) for team in usual]


def _grid_patches(seed):
    """Teams of a few small blocks: in tiles with any patch and ghosts, and plain ones."""
    chooser = lambda *keys: Random(f"{seed} {keys}")

    def teams_for(loop, facts, lanes, extents, gpu):
        found, rng = problem.problem_of(loop, facts, lanes, extents), chooser(extents)
        major, minor = rng.choice(_EVEN_WARPS)
        plain = replace(team_sizes._team(found, major, minor, 2), form=TeamForm(2, is_grid=True))
        tiled = list(tiles.tiled_teams(replace(found, has_products=False), rng.choice([2, 4, 9])))
        return tiled[:1] if tiled and rng.random() < 0.8 else [plain]

    def patch(extents, _):
        return tuple(chooser(extents, d).choice([1, 1, 2, 2, 3, 4]) for d in range(len(extents)))

    def tilings(team, reach):
        threads, rng = [side.threads for side in team.sides], chooser(team.threads)
        splits = list(tiles._splits(threads, team.form.blocks))
        forms = (tiles._form(threads, [rng.randint(1, 4) for _ in threads], x) for x in splits)
        small = [form for form in forms if form.threads_in_block(0) <= 512]
        return rng.sample(small, min(len(small), 1))

    patches = [(candidates, "teams_for", teams_for), (limits, "FIELD_SIDE", 4)]
    return [*patches, (tiles, "_patch", patch), (search, "tilings", tilings)]


def _odd_shapes(seed, sides):
    def shapes(_, threads, blocks):
        return [Random(f"{seed} {threads}").choice(sides)] if blocks == 1 else []

    return shapes


def _is_quick(phased):
    return phased.work.code_size < 2000 and phased.work.instructions * phased.mapping.size < 1e8


def several_blocks():
    """The NumPy path cuts any domain into three blocks: more would make loops slow."""
    blocks = interpreter._blocks
    thirds = lambda extent, size: blocks(extent, max(size, ceil_div(extent, 3)))
    return mock.patch.multiple(interpreter, BLOCK_ELEMENTS=0, FEWEST_POINTS=0, _blocks=thirds)


def forced_code(kernel, seed, gpu: Gpu):
    """The CUDA of a kernel, mostly with random schedules."""
    rng = Random(f"{seed} {format_kernel(kernel)}")
    if rng.random() < 0.2 or any(plan.size > 10_000 for plan in kernel.plans):
        return generate(kernel, choose_schedules(kernel, gpu))
    block = rng.choice([32, 32, 64, 128])
    clusters = len(kernel.plans) == 1 and gpu.arch >= 90
    schedules = []
    for plan in kernel.plans:
        lanes, row = traffic.runs_of(plan, plan.lanes), traffic.runs_of(plan, plan.row)
        if plan.team:
            schedule = _team(rng, plan, lanes)
        elif plan.loops:
            schedule = _loop(rng, plan, Spread(lanes, threads=block), plan.overruns)
        elif row:
            schedule = _rows(rng, plan, lanes, row, block, clusters)
        else:
            schedule = _elementwise(rng, lanes, block)
        backward = kernel.has_any_order and schedule.cluster == 1 and plan.size % 3 == 0
        schedule = replace(schedule, branches=rng.choice([0, 1, 1, 1, 4]), backward=backward)
        schedules.append(completed(plan, replace(schedule, index_bits=rng.choice([32, 32, 64]))))
    with mock.patch.object(records, "MERGED_SPAN", 0):
        return generate(kernel, schedules)


def _spread(rng, runs, threads, most_points):
    if not runs:
        return Spread(threads=threads)
    shapes = [(1, 1), (1, 1), (2, 1), (2, 1), (1, 2), (4, 1), (4, 1), (2, 2), (1, 3), (8, 1)]
    width, unroll = rng.choice([(w, u) for w, u in shapes if w * u <= most_points])
    return Spread(runs, width=width, unroll=unroll, threads=threads)


def _threads(rng, most):
    return 1 << rng.randrange(most.bit_length())


def _whole(row, most_threads):
    """Widened so that its threads hold all of the row at once."""
    while row.chunks > 2 and row.threads < most_threads:
        row = replace(row, threads=2 * row.threads)
    return replace(row, unroll=ceil_div(row.extent, row.width * row.threads))


def _elementwise(rng, runs, block):
    if runs and rng.random() < 0.15:
        return Schedule(Spread(runs, threads=block), staged=True)
    if len(runs) < 2 or rng.random() < 0.6:
        return Schedule(_spread(rng, runs, block, 8))
    row = _spread(rng, runs[-1:], _threads(rng, block), 4)
    others = tuple(rng.sample(runs[:-1], len(runs) - 1))
    return Schedule(_spread(rng, others, block // row.threads, 2), row)


def _rows(rng, plan, runs, row_runs, block, clusters):
    row = _spread(rng, row_runs, _threads(rng, block), 4)
    if plan.split and plan.split != plan.row:
        row = _whole(row, block)
        lanes = _spread(rng, runs, block // row.threads, 1)
        return Schedule(lanes, row, pipelined=rng.random() < 0.5)
    style = rng.choice(["plain", "plain", "columns", "realigned", "cluster"])
    if style == "realigned" and runs and len(row_runs) == 1:
        lanes = Spread(runs, threads=block // row.threads)
        return Schedule(lanes, replace(row, realigned=True))
    few_rows = Spread(runs).extent <= 40  # the emulator takes long over many blocks
    if style == "cluster" and clusters and plan.reductions and few_rows:
        row = replace(row, threads=block, realigned=bool(runs) and len(row_runs) == 1)
        return Schedule(Spread(runs), row, cluster=rng.randint(2, 3))
    lanes = _spread(rng, runs, block // row.threads, 8 // power_above(row.points))
    if len(runs) > 1 and rng.random() < 0.5:
        lanes = _with_patch(rng, replace(lanes, unroll=rng.choice([1, 1, 2])))
    return Schedule(lanes, row, lanes_adjacent=style == "columns" and bool(runs))


def _with_patch(rng, lanes):
    sides = []
    for run in lanes.runs:
        fitting = range(1, 6 // math.prod(sides) + 1)
        sides.append(rng.choice([n for n in fitting if extent_of(run) % n == 0][-2:]))
    return lanes.with_patch(sides)


def _team(rng, plan, runs):
    row = team_row(plan, plan.team)
    teams = 1 if row.threads > 32 or row.blocks > 1 else rng.choice([32, 64]) // row.threads
    weights = [x for some in weights_of(plan) for x in some if x.dtype == np.float32]
    stashed = set(rng.sample(weights, rng.choice([0, len(weights) // 2, len(weights)])))
    schedule = _loop(rng, plan, Spread(runs, threads=teams), must_divide=False)
    if schedule.lanes.width > 1:
        stashed = {x for x in stashed if x.axes.isdisjoint(plan.lanes)}
    numbers = tuple(n for n, value in enumerate(plan.values) if value in stashed)
    schedule = replace(schedule, row=row, stashed=numbers)
    if not plan.team.is_grid:
        return replace(schedule, cluster=row.blocks)
    halos = halos_of(plan)
    published = {x.buffer for x in plan.values if isinstance(x, Published) and not plan.tiles}
    mirrored = (
        n for n, x in enumerate(plan.shared_buffers) if x in published and rng.random() < 0.5
    )
    return replace(
        schedule,
        steps=min(schedule.steps, halos.period),
        unrolled=schedule.unrolled.difference(loop.step for loop in halos.stale),
        mirrored=tuple(mirrored),
    )


def _loop(rng, plan, lanes, must_divide):
    if lanes.runs and not plan.diverges and not (must_divide and lanes.extent % 2):
        lanes = replace(lanes, width=rng.choice([1, 1, 2]))
    steps, ahead = rng.choice([1, 2, 2, 4]), rng.choice([0, 0, 2])
    return Schedule(
        lanes,
        steps=steps,
        unrolled=_some_loops(rng, plan),
        scratch=tuple(n for n in range(len(plan.local_buffers)) if rng.random() < 0.4),
        prefetch_iterations=ahead,
        loads_ahead=rng.random() < 0.8,
    )


def _some_loops(rng, plan):
    """To unroll wholly, whether that folds anything or not."""
    chosen, share = frozenset(), rng.choice([0, 0.5, 1])
    for loop in plan.loops:
        more = chosen | {loop.step}
        if not loop.condition and rng.random() < share and unrolled_size(plan, more) < 1500:
            chosen = more
    return chosen
