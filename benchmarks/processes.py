"""Measurements that need a process of their own: peak memory, and time with compilation."""

import multiprocessing
import resource
import sys
from collections.abc import Callable, Iterable

import jax


def in_fresh_processes(measure: Callable[..., dict], cases: Iterable[tuple]) -> list[dict]:
    with multiprocessing.get_context("spawn").Pool(1, _enable_x64, maxtasksperchild=1) as pool:
        return pool.starmap(measure, cases, chunksize=1)


def peak_gigabytes() -> str:
    unit = 1 if sys.platform == "darwin" else 1024
    return f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9:.2f}"


def _enable_x64() -> None:
    jax.config.update("jax_enable_x64", True)
