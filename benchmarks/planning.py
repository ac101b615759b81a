"""Planning time and memory at two sizes of program, which should grow about as the size does.

    python -m benchmarks.planning [--sizes 2000 20000] [--only NAME]

It needs no GPU. Tracing is left out, since `jax.jit` has to do that too.
"""

import argparse
import time
import tracemalloc

import jax
import numpy as np
from jax import lax

from jaxfuse.planner.program import plan_program
from jaxfuse.planner.setting import Setting, Target

MATRIX = jax.ShapeDtypeStruct((256, 256), np.float32)


def chain(equations):
    """One long elementwise chain."""

    def run(x, y):
        for _ in range(equations // 4):
            x = lax.add(lax.mul(lax.sin(x), y), lax.neg(x))
        return x

    return run, (MATRIX, MATRIX)


def chain_of_results(equations):
    """The same, with every link returned."""

    def run(x):
        results = [x]
        for _ in range(equations // 2):
            results.append(lax.add(lax.sin(results[-1]), x))
        return results

    return run, (MATRIX,)


def layers(equations):
    """Matrix products with a residual stream and a norm between them."""

    def run(x, w):
        for _ in range(equations // 8):
            scale = lax.rsqrt(lax.reduce_sum(lax.mul(x, x), (1,)))
            normed = lax.mul(x, lax.broadcast_in_dim(scale, x.shape, (0,)))
            x = lax.add(x, lax.tanh(lax.dot(normed, w)))
        return x

    return run, (MATRIX, MATRIX)


def stencil(equations):
    """A chain that reads each link at shifted positions."""

    def run(x):
        for _ in range(equations // 4):
            left, right = (lax.pad(x, np.float32(0), [(0, 0, 0), (n, -n, 0)]) for n in (1, -1))
            x = lax.sub(lax.add(left, right), x)
        return x

    return run, (MATRIX,)


def leaves(equations):
    """An update of many independent arrays."""

    def run(rate, arrays):
        return [lax.sub(x, lax.mul(rate, lax.div(x, lax.sqrt(lax.abs(x))))) for x in arrays]

    arrays = [jax.ShapeDtypeStruct((8 + n % 50, 64), np.float32) for n in range(equations // 5)]
    return run, (jax.ShapeDtypeStruct((), np.float32), arrays)


def global_norm(equations):
    """Many arrays, all scaled by one sum over all of them."""

    def run(arrays):
        total = np.float32(0)
        for x in arrays:
            total = lax.add(total, lax.reduce_sum(lax.mul(x, x), (0, 1)))
        return [lax.div(x, total) for x in arrays]

    return run, ([MATRIX] * (equations // 4),)


def fan(equations):
    """One value with very many users."""

    def run(x):
        shared = lax.exp(x)
        return [lax.sin(lax.add(shared, np.float32(n))) for n in range(equations // 2)]

    return run, (MATRIX,)


def unstacked(equations):
    """One equation with very many results."""
    count = equations // 2

    def run(x):
        total, *rows = lax.split(x, [1] * count)
        for row in rows:
            total = lax.add(lax.sin(total), row)
        return total

    return run, (jax.ShapeDtypeStruct((count, 256), np.float32),)


PROGRAMS = (chain, chain_of_results, layers, stencil, leaves, global_norm, fan, unstacked)


def traced(program, equations):
    function, arguments = program(equations)
    return jax.make_jaxpr(function)(*arguments)


def measure(jaxpr):
    """The CPU seconds that planning takes, its peak of memory in bytes, and the kernels made."""
    start = time.process_time()
    kernels = len(plan_program(jaxpr, "measured", Setting(), Target()).kernels)
    seconds = time.process_time() - start
    tracemalloc.start()  # in a run of its own, which it slows down
    plan_program(jaxpr, "measured", Setting(), Target())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds, peak, kernels


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sizes", type=int, nargs="+", default=[2000, 20000], help="equations")
    parser.add_argument("--only", choices=[program.__name__ for program in PROGRAMS])
    options = parser.parse_args()
    print(f"{'program':18}{'equations':>10}{'seconds':>9}{'MB':>8}{'kernels':>9}")
    for program in PROGRAMS:
        for size in options.sizes if options.only in (None, program.__name__) else ():
            jaxpr = traced(program, size)
            seconds, peak, kernels = measure(jaxpr)
            row = f"{len(jaxpr.eqns):10}{seconds:9.2f}{peak / 1e6:8.1f}{kernels:9}"
            print(f"{program.__name__:18}{row}", flush=True)


if __name__ == "__main__":
    main()
