"""The kernels, factorisations and memory traffic of a trial, as XLA compiles it for an H100.

This needs no GPU, only the compiler (Python 3.12 or later), and it times nothing:

pip install --no-deps jax-cuda12-plugin jax-cuda12-pjrt nvidia-cuda-nvcc-cu12
python benchmarks/kernels.py
"""

import argparse
import dataclasses
import math
import re
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import equinox as eqx
import jax
import numpy as np
from jax.experimental import topologies
from studies import duffing_design, first_attempt
from systems import NOISE, NOISY, SAMPLES
from tables import show

from jid.experiment_design.lanes import Lanes
from jid.ode.grid import block_steps, grid_of
from jid.paper.odes import lorenz
from jid.runtime import devices
from jid.runtime.batched import chunk_size, each

# The published limits of an H100 SXM, in the form that XLA reads.
H100 = """
platform_name: "CUDA"
gpu_device_info {
  cuda_compute_capability { major: 9 }
  thread_dim_limit_x: 1024  thread_dim_limit_y: 1024  thread_dim_limit_z: 64
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472  l2_cache_size: 52428800
  device_memory_size: 85000000000  memory_bandwidth: 3350000000000
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
}
"""
CARD = SimpleNamespace(
    platform="gpu", process_index=0, memory_stats=lambda: {"bytes_limit": 60 << 30}
)
_LAUNCHES = ("fusion", "custom-call", "copy", "sort", "triangular-solve")
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%?([\w.-]+) = (.*?) ([a-z-]+)\((.*?)\)(.*)$", re.M)


def compiled(function, shared, batch, device):
    def abstract(leaf):
        sharding = jax.sharding.SingleDeviceSharding(device)
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

    arrays, rest = eqx.partition(shared, eqx.is_array)
    jitted = jax.jit(lambda arrays, batch: function(eqx.combine(arrays, rest), batch))
    traced = jitted.trace(*jax.tree.map(abstract, (arrays, batch)))
    # Tuning needs a device, and Triton's matrix products need tuning.
    return traced.lower().compile(
        {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
    )


def size(shapes: str) -> int:
    found = re.findall(r"[a-z](\d*)\[([\d,]*)\]", shapes)
    return sum(
        int(bits or 8) // 8 * math.prod(map(int, filter(None, d.split(",")))) for bits, d in found
    )


def counts(text: str, turns: int, sources: Counter) -> Counter:
    """Kernels, bytes and factorisations, where a loop of unknown length takes so many `turns`.

    A branch counts as its cheaper side, since the other is for trials that lack rank.
    """
    bodies = dict(re.findall(r"^(?:ENTRY )?%?([\w.-]+) \(.*?\{\n(.*?)^\}", text, re.M | re.S))

    def within(name: str, times: int, length: int = 1) -> Counter:
        instructions = _INSTRUCTION.findall(bodies[name])
        sizes, total = {own: size(shapes) for own, shapes, *_ in instructions}, Counter()
        for own, shapes, operation, operands, rest in instructions:
            if operation in _LAUNCHES or operation.endswith("-done"):
                read = [sizes.get(each, 0) for each in re.findall(r"%([\w.-]+)", operands)]
                moved = sizes[own] + sum(read)
                if "dynamic_update_" in re.sub(r"control-predecessors=\{.*?\}", "", rest):
                    # Each turn of the loop writes one row of its longest array, in place.
                    whole = max(map(size, re.findall(r"\w+\[[\d,]*\]", shapes)))
                    moved = sizes[own] + sum(n for n in read if n < whole) - whole + whole // length
                elif operation.endswith("-done") or own.startswith("wrapped_slice"):
                    moved = 2 * sizes[own]
                solves = bool(
                    re.search(r"cusolver|triangular.?solve|trsm", operation + rest[:80], re.I)
                )
                total += Counter(kernels=times, bytes=times * moved, factorisations=times * solves)
                sources[
                    own, operation, times, "".join(re.findall(r'op_name="(.*?)"', rest))[-70:]
                ] += times * moved
            elif operation == "while":
                known = re.search(r'known_trip_count.*?"n":"(\d+)"', rest)
                body = re.search(r"body=%?([\w.-]+)", rest)[1]
                count = int(known[1]) if known else turns
                total += within(body, times * count, count)
            elif operation == "conditional":
                total += within(
                    re.search(r"(?:false_computation=|computations=\{)%?([\w.-]+)", rest)[1], times
                )
        return total

    return within(re.search(r"^ENTRY %?([\w.-]+)", text, re.M)[1], 1)


def study(experiment, sampler, noise=None):
    """The first attempt of a real study, planned on the CPU."""
    attempt, runner = first_attempt(experiment, sampler, noise)
    turns = int(attempt.steps.substeps if experiment.samples else attempt.steps.blocks)
    if not experiment.samples:
        with mock.patch.object(devices, "default_device", lambda: CARD):
            steps = block_steps()
        turns = math.ceil(turns * block_steps() / steps)
        grid = grid_of(float(np.ptp(experiment.span)), experiment.rows, 1, turns, steps, 0.0)
        attempt = dataclasses.replace(attempt, steps=grid)
    return each, attempt, jax.tree.map(lambda leaf: leaf[0], runner.pilot), turns


def design_step():
    class Seen(Exception):
        pass

    def seen(self, batch):
        raise Seen(self.function, jax.tree.map(lambda leaf: leaf[0], batch))

    with mock.patch.object(Lanes, "__call__", seen):
        try:
            duffing_design(starts=1, steps=1)
        except Seen as step:
            return each, *step.args, 1


def row(name: str, case: tuple, device, listed: int) -> dict:
    function, shared, member, turns = case

    def footprint(_, function, shared, part) -> int:
        found = compiled(function, shared, part, device).memory_analysis()
        return found.temp_size_in_bytes + found.output_size_in_bytes

    with (
        mock.patch.object(devices, "default_device", lambda: CARD),
        mock.patch.object(devices.Devices, "footprint", footprint),
    ):
        jax.clear_caches()
        lanes = chunk_size(function, shared, member, devices.Devices((CARD,)), 10**6)
        batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct((lanes, *x.shape), x.dtype), member)
        program, sources = compiled(function, shared, batch, device), Counter()
    total = counts(program.as_text(), turns, sources)
    for source, moved in sources.most_common(listed):
        print(f"{moved / lanes / 1e3:9,.1f} kB", *source)
    return {
        "trial": name,
        "chunk": f"{lanes:,}",
        "kernels": f"{total['kernels']:,}",
        "factorisations and solves": total["factorisations"],
        "kB moved": f"{total['bytes'] / lanes / 1e3:,.0f}",
        "kB held": f"{program.memory_analysis().temp_size_in_bytes / lanes / 1e3:,.0f}",
    }


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_platforms", "cpu")
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("trials", nargs="*", default=["exact", "noisy", "design"])
    parser.add_argument("--list", type=int, default=0, help="so many kernels that move the most")
    arguments = parser.parse_args()
    makers = {
        "exact": lambda: study(*lorenz()[:2]),
        "noisy": lambda: study(NOISY.experiment(samples=SAMPLES), NOISY.sampler, NOISE),
        "design": design_step,
    }
    cases = {name: makers[name]() for name in arguments.trials}
    topology = topologies.get_topology_desc("h100", "cuda", target_config=H100, topology="1x1x1")
    rows = [row(*case, topology.devices[0], arguments.list) for case in cases.items()]
    show(f"Compiled for an H100, jax {jax.__version__}", rows)
