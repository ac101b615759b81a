"""From a seed to a program, its inputs, and the transformations to run it under."""

import functools
from dataclasses import dataclass, replace
from random import Random

import jax
import numpy as np

from fuzz import algorithms, ambient, control, movement  # noqa: F401  (the last two add moves)
from fuzz.families import FAMILIES, family_of
from fuzz.scope import GLOBALS, NAMES, Draft, Scope, capacity, grow, tuple_of
from jaxfuse.ir.dtypes import BF16, C64, C_TYPES, F32, F64, I32, kind

EXTENTS = (1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 8, 9, 12, 16, 17, 24, 32, 33, 64, 70, 129)
LONG_EXTENTS = (128, 256, 300, 512, 769, 1024, 2050, 4096, 8193, 20_000, 50_257, 140_000)
DERIVATIVES = ("vjp", "grad", "jvp")


@dataclass(frozen=True)
class Program:
    seed: int
    source: str
    inputs: tuple[np.ndarray, ...]
    x64: bool
    layers: tuple[str, ...]  # "fuse" and the transformations, the innermost first
    donated: tuple[int, ...]
    family: str | None
    settings: tuple[str, ...]  # of `ambient.SETTINGS`, which hold while it is traced and lowered
    spelled_out: bool = False  # whether plain ops stand for the algorithms of its products

    @property
    def differentiated(self):
        return any(layer in DERIVATIVES for layer in self.layers)

    @functools.cached_property
    def function(self):
        """Under a `jit`, so that the three ways to run it share one trace."""
        namespace = GLOBALS | algorithms.names(self.spelled_out)
        exec(self.source, namespace)
        return jax.jit(ambient.shielded(namespace["program"]))

    @property
    def referee(self):
        """The same program in a form that plain JAX can run on any CPU."""
        return replace(self, spelled_out=True) if algorithms.occur_in(self.source) else self

    def transformed(self, fuse):
        function = self.function
        for layer in self.layers:
            function = fuse(function) if layer == "fuse" else _TRANSFORMATIONS[layer](function)
        return function

    def __str__(self):
        inputs = ", ".join(f"{NAMES[x.dtype]}{list(x.shape)}" for x in self.inputs)
        setting = f"layers {self.layers}, donated {self.donated}, x64 {self.x64}"
        if self.family:
            setting += f", family {self.family}, settings {self.settings}"
        return f"# seed {self.seed}: {setting}\n# inputs: {inputs}\n{self.source}"


def generate(seed):
    rng = Random(seed)
    x64, layers = rng.random() < 0.25, ["fuse"]
    for names, probability in ((["vjp", "vjp", "jvp"], 0.15), (["vmap", "checkpoint"], 0.12)):
        if rng.random() < probability:
            layers.append(rng.choice(names))
    rng.shuffle(layers)
    if family := family_of(seed):
        layers = [layer for layer in layers if layer in ("fuse", *FAMILIES[family].layers)]
    if Random(f"grad {seed}").random() < 0.4:
        layers = ["grad" if layer == "vjp" else layer for layer in layers]
    differentiated = any(layer in DERIVATIVES for layer in layers)
    dtypes = _dtypes(rng, x64, differentiated)
    finite = differentiated or any(kind(d) == "complex" for d in dtypes) or rng.random() < 0.7
    extents = [rng.choice(EXTENTS) for _ in range(3)] * 3 + [0] * (rng.random() < 0.1)
    largest = 2500
    # Long arrays get the schedules that jaxfuse itself chooses.
    if rng.random() < 0.04 and not differentiated and not family:
        extents, largest = [*rng.sample(LONG_EXTENTS, 2), extents[0]], 300_000
    draft = Draft(rng, extents, dtypes, differentiated, finite or bool(family), largest, x64)
    draft.stand_ins |= algorithms.names(spelled_out=True)
    lines = []
    with jax.enable_x64(x64):
        jax.eval_shape(lambda: lines.extend(_write(draft, family)))
    inputs = tuple(draft.inputs.values())
    if "vmap" in layers:
        inputs = tuple(_batch_of(x, name in draft.ordered) for name, x in draft.inputs.items())
    donated = tuple(n for n in range(len(inputs)) if rng.random() < 0.4)
    settings = ambient.choose(rng, FAMILIES[family].settings, layers) if family else ()
    source = "\n".join(lines)
    return Program(seed, source, inputs, x64, tuple(layers), donated, family, settings)


def _batch_of(x, is_ordered):
    return np.stack([x] * 3 if is_ordered else [x, np.flip(x), np.roll(x, 1)], -1)


def _dtypes(rng, x64, differentiated):
    if differentiated:
        return [F32, F32, F64 if x64 else F32, I32]
    possible = [dtype for dtype in C_TYPES if x64 or dtype.itemsize < 8 or dtype == C64]
    return [rng.choice([F32, F32, I32, BF16]), *rng.sample(possible, 2)]


def _write(draft, family):
    scope = Scope(draft)
    scope.arrays.append(scope.input(scope.shape(draft.largest), draft.dtypes[0]))
    if family:
        return scope.source("program", draft.inputs, tuple_of(_around(scope, FAMILIES[family])))
    grow(scope, draft.rng.randint(1, 4 if draft.differentiated else 9))
    loose = [x for x in scope.arrays[1:] if x not in scope.used or scope.chance(0.15)]
    return scope.source("program", draft.inputs, tuple_of(loose[-6:] or scope.arrays[-1:]))


def _around(scope, family):
    """The family's results, and those of a few ordinary moves that may join its kernels."""
    grow(scope, scope.rng.choice([0, 0, 1]))
    results = family.write(scope)
    scope.arrays += [y for y in results if y.size <= scope.largest and y.bound <= capacity(y.dtype)]
    count = len(scope.arrays)
    grow(scope, scope.rng.choice([0, 0, 1, 2]))
    return [*results, *scope.arrays[count:]]


def _direction(x):
    return (np.arange(x.size) % 5 - 2).reshape(x.shape).astype(x.dtype)


def _is_float(x):
    return kind(x.dtype) == "float"


def _of_floats(function, args):
    """`function` from its float arguments to its float results, and those arguments."""

    def restricted(*floats):
        given = iter(floats)
        results = function(*(next(given) if _is_float(x) else x for x in args))
        return [y for y in results if _is_float(y)], results

    return restricted, [x for x in args if _is_float(x)]


def _vjp(function, has_results=True):
    """Without them, the forward pass has only residuals to compute."""

    def run(*args):
        restricted, floats = _of_floats(function, args)
        primals, pull_back, results = jax.vjp(restricted, *floats, has_aux=True)
        return (
            *results[: None if has_results else 0],
            *pull_back([_direction(y) for y in primals]),
        )

    return run


def _jvp(function):
    def run(*args):
        restricted, floats = _of_floats(function, args)
        _, tangents, results = jax.jvp(restricted, floats, [*map(_direction, floats)], has_aux=True)
        return (*results, *tangents)

    return run


_TRANSFORMATIONS = {
    "vjp": _vjp,
    "grad": functools.partial(_vjp, has_results=False),
    "jvp": _jvp,
    "vmap": lambda function: jax.vmap(function, in_axes=-1),
    "checkpoint": jax.checkpoint,
}
