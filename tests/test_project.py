"""The package as a whole: its layers, its imports and its public names."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import jid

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


def test_importing_loads_only_what_every_program_needs():
    optional = "matplotlib pandas skfem sympy threadpoolctl"
    script = f"import sys, jid; print([name for name in {optional.split()} if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


def test_the_reference_lists_every_public_name():
    page = (PACKAGE.parent / "docs" / "reference.md").read_text()
    assert sorted(set(re.findall(r"`jid\.(\w+)", page))) == sorted(jid.__all__)
