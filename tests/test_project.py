"""The package as a whole: its layers, its imports, and what it would run on a GPU."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jid
from jid.edges.paper.odes import lorenz

PACKAGE = Path(jid.__file__).parent
MAY_IMPORT = {
    "base": {"base"},
    "solver": {"base", "solver"},
    "frontends": {"base", "frontends"},
    "studies": {"base", "solver", "studies"},
}


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_imports_point_down(layer):
    trees = [ast.parse(path.read_text()) for path in (PACKAGE / layer).rglob("*.py")]
    nodes = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    used = {node.module.split(".")[1] for node in nodes if node.module.startswith("jid.")}
    assert used == MAY_IMPORT[layer]


def test_importing_changes_no_setting():
    script = (
        "import jax; before = dict(jax.config.values); import jid; "
        "print(all(jax.config.values[name] == value for name, value in before.items()))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "True"


@pytest.mark.parametrize("method", ["qr", "svd"])
def test_a_batch_of_trials_stays_on_a_gpu(method):
    experiment = lorenz().experiment
    batched = jax.jit(jax.vmap(lambda start: jid.recover(experiment(start), method)))
    text = batched.trace(np.ones((8, 3))).lower(lowering_platforms=("cuda",)).as_text()
    calls = set(re.findall(r"custom_call @(\w+)", text))
    assert "cusolver_geqrf_ffi" in calls
    assert not [name for name in calls if re.search("lapack|hybrid|callback", name)]
