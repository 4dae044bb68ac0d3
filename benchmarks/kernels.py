"""The kernels and memory traffic in each loop of a Lorenz chunk, as XLA compiles it for an H100.

This needs no GPU, only the compiler (Python 3.12 or later), and it times nothing:

pip install --no-deps jax-cuda12-plugin jax-cuda12-pjrt nvidia-cuda-nvcc-cu12
python benchmarks/kernels.py
"""

import math
import re
from types import SimpleNamespace
from unittest import mock

import equinox as eqx
import jax
import numpy as np
from jax.experimental import topologies
from tables import show

from jid.montecarlo.planning import in_lockstep
from jid.montecarlo.trials import solve_each
from jid.ode import lockstep
from jid.paper.odes import lorenz
from jid.runtime import devices

LANES = 131_072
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
_LAUNCHES = ("fusion", "custom-call", "copy", "sort", "triangular-solve")
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%?([\w.-]+) = (.*?) ([a-z-]+)\((.*?)\)(.*)$", re.M)


def compiled(function, shared, batch, device):
    def abstract(leaf):
        sharding = jax.sharding.SingleDeviceSharding(device)
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

    arrays, rest = eqx.partition(shared, eqx.is_array)
    jitted = jax.jit(lambda arrays, batch: function(eqx.combine(arrays, rest), batch))
    traced = jitted.trace(*jax.tree.map(abstract, (arrays, batch)))
    return traced.lower().compile({"xla_gpu_autotune_level": 0}), traced.out_info


def size(shapes: str) -> int:
    found = re.findall(r"[a-z](\d*)\[([\d,]*)\]", shapes)
    return sum(
        int(bits or 8) // 8 * math.prod(map(int, filter(None, d.split(",")))) for bits, d in found
    )


def loops(text: str) -> list[tuple[int, int, int]]:
    """For the program and each loop in it: its depth, and the kernels and bytes of one turn."""
    bodies = dict(re.findall(r"^(?:ENTRY )?%?([\w.-]+) \(.*?\{\n(.*?)^\}", text, re.M | re.S))

    def within(name: str, depth: int) -> list[tuple[int, int, int]]:
        instructions = _INSTRUCTION.findall(bodies[name])
        sizes = {own: size(shapes) for own, shapes, *_ in instructions}
        if depth > 1:
            # The loop over nodes fills in one row of the path.
            path = 8 * LANES * lockstep.NODES
            sizes = {own: n // lockstep.NODES if n >= path else n for own, n in sizes.items()}
        kernels, moved, inner = 0, 0, []
        for own, _, operation, operands, rest in instructions:
            if operation in _LAUNCHES:
                read = [sizes.get(each, 0) for each in re.findall(r"%([\w.-]+)", operands)]
                kernels, moved = kernels + 1, moved + sizes[own] + sum(read)
            elif operation.endswith("-done"):
                kernels, moved = kernels + 1, moved + 2 * sizes[own]
            elif operation == "while":
                inner += within(re.search(r"body=%?([\w.-]+)", rest)[1], depth + 1)
        return [(depth, kernels, moved), *inner]

    return within(re.search(r"^ENTRY %?([\w.-]+)", text, re.M)[1], 0)


def rows(device) -> list[dict]:
    shared = lorenz().experiment, np.asarray(50), np.zeros(())
    stepping, outcome = compiled(in_lockstep, shared, np.ones((LANES, 3)), device)
    solving, _ = compiled(solve_each, "qr", outcome.systems, device)
    outer, *inner = loops(stepping.as_text())
    parts = {
        f"{lockstep.STEPS_PER_NODE} steps": max(inner, key=lambda loop: loop[::2]),
        f"testing {lockstep.STEPS} steps": max(
            (loop for loop in inner if loop[0] == 1), key=lambda loop: loop[2]
        ),
        "before and after the steps": outer,
        "solver and certificate": loops(solving.as_text())[0],
    }
    memory = (
        stepping.memory_analysis().temp_size_in_bytes + solving.memory_analysis().temp_size_in_bytes
    )
    print(f"Working memory: {memory / LANES / 1e3:.0f} kB for each trial")
    return [
        {"part": name, "kernels": kernels, "bytes for each trial": f"{moved / LANES:,.0f}"}
        for name, (_, kernels, moved) in parts.items()
    ]


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_platforms", "cpu")
    topology = topologies.get_topology_desc("h100", "cuda", target_config=H100, topology="1x1x1")
    with mock.patch.object(devices, "default_device", lambda: SimpleNamespace(platform="gpu")):
        show(f"Lorenz on an H100, jax {jax.__version__}", rows(topology.devices[0]))
