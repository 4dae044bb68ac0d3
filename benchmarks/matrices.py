"""Time, memory and error of matrix recovery. Each case runs in a fresh process."""

import time

import jax
import numpy as np
import scipy.sparse
from processes import in_fresh_processes, peak_gigabytes
from tables import show

import jid

CASES = [
    ("circulant", (1_000_000,), 1),
    ("circulant", (1_000,), 1),
    ("hankel", (1_000,), 2),
    ("toeplitz", (1_000,), 2),
    ("banded", (1_000, 10), 21),
    ("banded", (100_000, 1), 3),
    ("symmetric", (1_000, 1), 2),
    ("symmetric", (1_000,), 1_000),
    ("dense", (1_000,), 1_000),
]


def measure(kind, arguments, probes):
    family, random = getattr(jid.families, kind)(*arguments), np.random.default_rng(0)
    c, X = random.normal(size=family.size), random.normal(size=(family.shape[1], probes))
    if kind == "circulant":
        products = np.fft.irfft(np.fft.rfft(c)[:, None] * np.fft.rfft(X, axis=0), axis=0)
    elif kind == "banded":
        reach = np.arange(-arguments[1], arguments[1] + 1)
        band = scipy.sparse.diags_array(reach * 0.0 + 1, offsets=reach, shape=family.shape).tocsr()
        band.data = c
        products = band @ X
    else:
        products = np.asarray(family.matrix(c)) @ X
    started = time.perf_counter()
    recovery = jax.device_get(jid.recover_matrix(family, (X, products)))
    return {
        "family": f"{kind}({', '.join(map(str, arguments))})",
        "probes": probes,
        "status": jid.Status(int(recovery.certificate.status)).name.lower(),
        "ℓ² error": f"{np.linalg.norm(recovery.coefficients - c):.1e}",
        "seconds": f"{time.perf_counter() - started:.1f}",
        "peak GB": peak_gigabytes(),
    }


if __name__ == "__main__":
    show("Matrix recovery, with compilation", in_fresh_processes(measure, CASES))
