"""The README, the manual, the examples and the demo run as they are written."""

import importlib.util
import re
import runpy
from pathlib import Path

import matplotlib
import numpy as np
import pytest
from typer.testing import CliRunner

from jid.cli import app

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RUN = "certificate design experiments files formulas jax matrices method models noise pdes pysindy"
RUN += " doses mechanisms records tutorial"
PRINTED = {
    "allen_cahn.py": ["dx(dy(u)) = dy(dx(u))", "Certified: 16 of 16", "Designed input: certified"],
    "bench_record.py": ["Wrote bench.csv"],
    "burgers.py": ["Certified: 32 of 32", "Designed input: certified"],
    "closed_loop.py": ["runs give every parameter to 0.15%"],
    "level_sets.py": ["Wrote level_sets.png"],
    "lorenz.py": ["dt(y) = 28*x - y - x*z", "Add x*z to the terms of dt(y)"],
    "duffing.py": ["Verdict: almost_every_input", "Certified: 500 of 500"],
    "noise_sweep.py": ["noise 1.0e-04: error", "100% certified", ", 0% certified"],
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
        assert names["needed"] <= 4
    if path.name == "noise_sweep.py":
        assert np.less(names["errors"], names["bounds"]).all()
    if path.name == "burgers.py":
        assert names["errors"]["designed"] < names["errors"]["typical"] / 1.3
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


def blocks(page):
    """The language and the text of each block of code."""
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("name", RUN.split())
def test_a_page_prints_what_it_shows(name, capsys, tmp_path, monkeypatch):
    """Each line of a `text` block starts a line that the code or the command above it printed."""
    monkeypatch.chdir(tmp_path)
    matplotlib.use("Agg")
    if name == "tutorial":
        runpy.run_path(str(ROOT / "examples" / "bench_record.py"))
    names, printed, checked = {}, "", 0
    for language, text in blocks(ROOT / "docs" / f"{name}.md"):
        if language == "python" and ("pysindy" not in text or importlib.util.find_spec("pysindy")):
            exec(text, names)
            printed = capsys.readouterr().out
        elif language == "sh":
            printed = CliRunner().invoke(app, text.removeprefix("jid ")).stdout
        elif language == "text":
            assert [line for line in text.splitlines() if f"\n{line}" not in f"\n{printed}"] == []
            checked += 1
    assert checked


def test_excerpts_are_those_of_the_examples():
    lines = {line for path in ROOT.glob("examples/*.py") for line in path.read_text().splitlines()}
    shown = [text for page in PAGES for language, text in blocks(page) if language == "py"]
    assert shown
    assert set("".join(shown).splitlines()) - lines == set()


def test_links_lead_somewhere():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    broken = []
    for page in PAGES:
        prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.DOTALL)
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken, "\n".join(broken)
