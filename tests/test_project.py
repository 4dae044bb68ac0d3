"""The package as a whole: its layers, its imports and its public names."""

import ast
import graphlib
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import jid

PACKAGE = Path(jid.__file__).parent
LAYERS = [
    {"cli", "paper", "plots"},
    {"montecarlo", "experiment_design"},
    {"fitting"},
    {"models"},
    {"io"},
    {"ode", "samples", "shooting", "fem", "matrices"},
    {"integrate"},
    {"solver"},
    {"formula"},
    {"runtime"},
]


def imports():
    """The modules of jid that each one imports, also within functions and for type checking."""
    paths = {
        ".".join(p.relative_to(PACKAGE.parent).with_suffix("").parts): p
        for p in PACKAGE.rglob("*.py")
    }
    found = {}
    for module, path in paths.items():
        nodes = [n for n in ast.walk(ast.parse(path.read_text())) if isinstance(n, ast.ImportFrom)]
        names = {
            name for n in nodes for a in n.names for name in (n.module, f"{n.module}.{a.name}")
        }
        found[module] = names & set(paths)
    return found


def test_imports_point_down():
    depth = {name: place for place, names in enumerate(LAYERS) for name in names}
    depth |= {"__init__": 0, "__main__": 0}
    pairs = [(module, used) for module, uses in imports().items() for used in uses]
    assert len(pairs) > 100
    assert [p for p in pairs if depth[p[0].split(".")[1]] > depth[p[1].split(".")[1]]] == []


def test_no_imports_form_a_circle():
    graphlib.TopologicalSorter(imports()).prepare()


def test_no_two_classes_share_a_name():
    trees = (ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py"))
    names = Counter(n.name for tree in trees for n in tree.body if isinstance(n, ast.ClassDef))
    assert len(names) > 100 and [name for name, count in names.items() if count > 1] == []


def test_the_tests_mirror_the_package():
    folders = {path.parent.name for path in Path(__file__).parent.glob("*/test_*.py")}
    assert folders and folders <= {path.name for path in PACKAGE.iterdir()}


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
