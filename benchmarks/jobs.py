"""Trials in several processes: all compile at once, and then one at a time measures.

Tracing holds the GIL, so threads do little for programs that take long to trace. And only a process
can be stopped when its program hangs.
"""

import collections
import contextlib
import multiprocessing
import os
import time
from concurrent.futures import ThreadPoolExecutor

import jax

from benchmarks import compile_times, trial


class Jobs:
    """Compiles `workloads` in `count` processes, and then gives their rows.

    `prepare(name)` makes a workload's Trial, and is pickled. To compile a workload, or to measure
    it, may take `timeout` seconds. What a lost process had compiled is compiled again.
    """

    def __init__(self, workloads, prepare, count, timeout):
        # Each process would take most of the GPU's memory, and so would this one.
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        self._prepare, self._count, self._timeout = prepare, count, timeout
        self._waiting = collections.deque(trial.slowest_first(workloads))
        self._processes, self._failures, self._is_closed = [], [], False

    def compile(self):
        """Returns once no process has work left, so that no compiler disturbs the timing."""
        start, count = time.perf_counter(), min(self._count, len(self._waiting))
        print(f"compiling {len(self._waiting)} workloads in {count} processes", flush=True)
        pool = ThreadPoolExecutor(count)
        feeders = [pool.submit(self._feed_a_process) for _ in range(count)]
        pool.shutdown(wait=False)  # or an interrupt would wait for all to compile
        for feeder in feeders:
            feeder.result()
        print(f"compiled in {time.perf_counter() - start:.0f} s", flush=True)

    def rows(self, *how):
        """(name, row) for each workload, measured with the arguments of `Trial.measure`."""
        while self._processes or self._waiting or self._failures:
            if self._failures:
                yield self._failures.pop(0)
            elif self._processes:
                yield from self._measure(self._processes[0], how)
                # Only its end frees the device memory that a process has used.
                self._stop(self._processes[0])
            else:
                self.compile()

    def close(self):
        self._is_closed = True
        for process in list(self._processes):
            process.stop()

    def _feed_a_process(self):
        process = None
        while not self._is_closed and (workload := self._next_waiting()):
            if process is None:
                process = _Process(self._prepare, self._timeout)
                self._processes.append(process)
            try:
                seconds = process.ask("compile", workload.name)
            except (TimeoutError, ChildProcessError) as failure:
                print(f"{workload.name}: {failure}", flush=True)
                self._failures.append((workload.name, trial.failed(workload, failure)))
                self._stop(process)
                process = None
            else:
                process.compiled.append(workload)
                times = ", ".join(f"{variant} {s:.1f} s" for variant, s in seconds.items())
                print(f"{workload.name}: {times or 'does not compile'}", flush=True)

    def _next_waiting(self):
        with contextlib.suppress(IndexError):  # another thread may take the last one
            return self._waiting.popleft()

    def _measure(self, process, how):
        device_works = True
        while process.compiled and device_works:
            workload = process.compiled.pop(0)
            try:
                row, device_works = process.ask("measure", workload.name, *how)
            except (TimeoutError, ChildProcessError) as failure:
                row, device_works = trial.failed(workload, failure), False
            yield workload.name, row

    def _stop(self, process):
        process.stop()
        self._processes.remove(process)
        self._waiting.extend(process.compiled)


class _Process:
    """Calls the methods of a `_Share` in a fresh process."""

    def __init__(self, prepare, timeout):
        spawn = multiprocessing.get_context("spawn")
        self._pipe, far_end = spawn.Pipe()
        self._process = spawn.Process(target=_serve, args=(far_end, prepare))
        self._process.start()
        far_end.close()  # or the pipe would outlive the process
        self._timeout = timeout
        self.compiled = []  # the workloads that it has yet to measure

    def ask(self, method, *args):
        try:
            self._pipe.send((method, args))
            if self._pipe.poll(self._timeout):
                return self._pipe.recv()
        except (EOFError, ConnectionError):
            self.stop()
            code = self._process.exitcode
            raise ChildProcessError(f"its process ended with {code}, asked to {method}") from None
        raise TimeoutError(f"it took over {self._timeout:g} s to {method}")

    def stop(self):
        self._process.kill()
        self._process.join()


class _Share:
    """The trials of one process."""

    def __init__(self, prepare):
        compile_times.warm_up()
        self._prepare, self._trials, self._has_grown = prepare, {}, False

    def compile(self, name):
        self._trials[name] = self._prepare(name)
        return self._trials[name].build_seconds

    def measure(self, name, *how):
        if not self._has_grown:
            self._has_grown = True
            trial.attempt(_grow_memory_pool)
        row = trial.measure(self._trials.pop(name), *how)
        return row, "failure" not in row or trial.device_works()


def _serve(pipe, prepare):
    share = _Share(prepare)
    with contextlib.suppress(EOFError, ConnectionError):  # the run was cut short
        while True:
            method, args = pipe.recv()
            pipe.send(getattr(share, method)(*args))


def _grow_memory_pool():
    """Else XLA's pool grows while calls are queued, which can double the time of a batch."""
    if limit := (jax.devices()[0].memory_stats() or {}).get("bytes_limit"):
        megabytes = limit // 4 >> 20
        jax.numpy.zeros((megabytes, 1 << 18), "float32").block_until_ready().delete()
