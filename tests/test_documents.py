"""The README, the manual, the examples and the demo run as they are written."""

import re
import runpy
from pathlib import Path

import matplotlib
import numpy as np
import pytest
from typer.testing import CliRunner

from jid.cli import app

ROOT = Path(__file__).parent.parent
PRINTED = {
    "allen_cahn.py": ["dx(dy(u)) = dy(dx(u))", "Certified: 16 of 16", "Designed input: certified"],
    "bench_record.py": ["Wrote bench.csv"],
    "closed_loop.py": ["Designed input: certified"],
    "level_sets.py": ["Wrote level_sets.png"],
    "lorenz.py": ["dt(y) = 28*x - y - x*z", "Add x*z to the terms of dt(y)"],
    "duffing.py": ["Verdict: almost_every_input", "Certified: 500 of 500"],
    "online.py": ["certified [-4.01 -0.2 ]", "The carry keeps its size: True"],
    "pipeline.py": ["from 0.1: certified [ 2. -1.]", "2.0: not_identifiable", "nan: invalid"],
}


@pytest.mark.parametrize(
    "path", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.name
)
def test_examples(path, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matplotlib.use("Agg")
    names = runpy.run_path(str(path), run_name="__main__")
    printed = capsys.readouterr().out
    assert [text for text in PRINTED[path.name] if text not in printed] == []
    if path.name == "closed_loop.py":
        assert names["by_design"] < names["by_chance"] / 2
    if path.name == "allen_cahn.py":
        assert names["best"].value < np.nanmin(names["best"].history[0]) - np.log(2)


def test_the_readme(capsys):
    code = "\n".join(
        re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    )
    exec(code, {})
    printed = capsys.readouterr().out
    assert "dt(y) = 28*x - y - x*z" in printed
    assert "Verdict: almost_every_input" in printed


def test_the_demo():
    result = CliRunner().invoke(app, ["demo", "--trials", "300"])
    assert result.exit_code == 0
    for text in ("dt(x) = -10*x + 10*y", "almost_every_input", "300 of 300", "trials/s on"):
        assert text in result.output


def test_the_tutorial(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "examples" / "bench_record.py"))
    text = (ROOT / "docs" / "tutorial.md").read_text()
    steps = re.findall(r"```sh\njid (.*?)\n```\n\n```\n(.*?)```", text, re.DOTALL)
    assert len(steps) == 3
    for command, shown in steps:
        assert shown in CliRunner().invoke(app, command).stdout
    names = {}
    exec(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1], names)
    assert "It settles at 1.00" in capsys.readouterr().out
    assert names["model"].score("bench.csv")["x"] < 0.05
