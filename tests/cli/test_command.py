"""`jid identify` and `jid design`, from files to files."""

import json
import os

import numpy as np
import pandas as pd
import pytest
from helpers import PREDATOR_PREY_TRUTH, coefficients, predator_prey, trajectory
from jax._src.lru_cache import LRUCache
from typer.testing import CliRunner

import jid
from jid.cli import app
from jid.cli.cache import drop_unfinished


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, start, headers in (("a.csv", [1, 1], "xy"), ("b.csv", [4, 2], "XY")):
        t, states = trajectory(predator_prey, start, 5, 500)
        states += 1e-4 * np.random.default_rng(0).normal(size=states.shape)
        states[0, 100:120] = np.nan
        columns = {"Time (s)": t, "tank": 3.0, **dict(zip(headers, states, strict=True))}
        pd.DataFrame(columns).to_csv(name, index=False)
    return tmp_path


def test_several_files_and_no_formula(folder):
    result = run("identify", "a.csv", "b.csv", "--json", "--save", "model.json")
    fit = jid.Fit.load("model.json")
    assert (
        json.loads(result.stdout)
        == fit.to_dict()
        == json.loads((folder / "model.json").read_text())
    )
    assert fit.certified
    np.testing.assert_allclose(coefficients(fit), PREDATOR_PREY_TRUTH, atol=2e-3)
    frames = [pd.read_csv(name).rename(columns=str.lower) for name in ("a.csv", "b.csv")]
    assert jid.identify(frames).to_dict() == fit.to_dict()


def test_the_report_shows_findings_only(folder):
    lines = run("identify", "a.csv").stdout.splitlines()
    assert lines[0] == "Read 500 samples of tank, x, y; t from 0 to 5"
    assert lines[2] == "dt(x) = 3*x - x*y"
    assert [line.split()[0] for line in lines[3:7]] == ["term", "x", "x*y", "certified:"]
    assert lines[7].startswith("    zero to within") and lines[7].endswith(": 1, y, x^2, y^2")
    assert len(lines) <= 24


def test_select_refine_and_plot(folder):
    result = run("identify", "b.csv", "--select", "--refine", "--plot", "fit.png", "--json")
    first = json.loads(result.stdout)["equations"][0]
    assert first["terms"] == ["X", "X*Y"]
    assert (
        np.abs(np.subtract(first["coefficients"], [3, -1])) < 5 * np.array(first["standard_errors"])
    ).all()
    assert (folder / "fit.png").read_bytes().startswith(b"\x89PNG")


def test_the_report_survives_a_record_that_the_model_cannot_run_on(folder):
    for name, step in (("c.csv", 1.0), ("d.csv", 0.4)):
        t = step * np.arange(60)
        pd.DataFrame({"t": t, "x": 0.9**t}).to_csv(name, index=False)
    result = run("identify", "c.csv", "-e", "x(t + 1) ~ x", "--validate", "d.csv")
    assert result.exit_code == 1 and "x(t + 1) = 0.9*x" in result.stdout
    assert "cannot run on the validation record" in result.stderr


def test_part_of_a_file_and_another_to_validate(folder):
    t = np.linspace(0, 12, 241)
    decay = np.exp(-0.5 * t) + 1e-3 * np.random.default_rng(0).normal(size=len(t))
    spoilt = np.where((t >= 1) & (t <= 9), decay, np.cos(3 * t))
    pd.DataFrame({"t": t, "x": spoilt, "other": np.sin(t)}).to_csv("c.csv", index=False)
    pd.DataFrame({"t": t, "X": 2 * np.exp(-0.6 * t)}).to_csv("d.csv", index=False)
    part = ["identify", "c.csv", "--from", 1, "--to", 9, "--columns", "t,X", "--validate", "d.csv"]
    content = json.loads(run(*part, "--json", "--plot", "both.png").stdout)
    (equation,) = content["equations"]
    assert (equation["target"], equation["terms"]) == ("dt(x)", ["x"])
    assert equation["coefficients"] == pytest.approx([-0.5], abs=2e-3)
    faster = np.exp(-0.6 * t)
    error = np.sqrt(np.mean((np.exp(-0.5 * t) - faster) ** 2)) / faster.std()
    assert content["validation"]["x"] == pytest.approx(error, rel=0.25)
    assert (folder / "both.png").read_bytes().startswith(b"\x89PNG")
    assert 'again: -e "dt(x) ~ x" --from 1 --to 9 --columns t,X\n' in run(*part).stdout
    lines = run(*part, "-e", "dt(x) ~ x").stdout.splitlines()
    assert lines[0] == "Read 161 samples of x; t from 1 to 9" and lines[-1].startswith("  x: 0.")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere.csv"], "no such file"),
        (["a.csv", "model.json"], "model.json: There is no table"),
        (["a.csv", "-e", "dt(x) ~ w"], "Unknown name 'w'"),
        (["a.csv", "-e", "dt(x) ~ log(-x)"], "Check log(-x)"),
        (["a.csv", "--time", "age"], "no column 'age'"),
        (["a.csv", "--noise", "x=much"], "leaves the size to a fit"),
        (["a.csv", "--noise", "x=-1"], "noise must not be negative"),
        (["a.csv", "--plot", "a.csv"], "already in use"),
        (["a.csv", "--from", 4, "--to", 3], "t runs from 0 to 5"),
        (["a.csv", "--columns", "x,w"], "no column 'w'"),
        (["a.csv", "--validate", "nowhere.csv"], "no such file"),
    ],
)
def test_bad_input_gets_one_line_and_keeps_the_saved_model(folder, arguments, message):
    (folder / "model.json").write_text("saved")
    result = run(
        "identify", *arguments, *["--save", "model.json"] * ("model.json" not in arguments)
    )
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert message in result.stderr
    assert (folder / "model.json").read_text() == "saved"


def test_a_design_from_a_saved_model_keeps_its_limits(folder):
    t = np.linspace(0, 5, 30)
    pd.DataFrame({"t": t, "x": np.sin(t), "f": np.cos(t) + 2 * np.sin(t)}).to_csv(
        "c.csv", index=False
    )
    run("identify", "c.csv", "-e", "dt(x) ~ x + f", "--save", "model.json")
    common = ["design", "model.json", "--duration", 5, "--start", "x=0", "--limit", "x=-0.3:0.6"]
    assert "--limit f=LOW:HIGH" in run(*common).stderr
    result = run(
        *common,
        "--limit",
        "f=-1:2",
        "--steps",
        20,
        "--samples",
        101,
        "--output",
        "next.csv",
        "--json",
    )
    assert json.loads(result.stdout)["status"] == "certified"
    t, f, x = np.loadtxt("next.csv", delimiter=",", skiprows=1).T
    _, (expected,) = trajectory(lambda s, x: np.interp(s, t, f) - 2 * x, [0], 5, 101, rtol=1e-8)
    np.testing.assert_allclose(x, expected, atol=0.01)
    assert f.min() >= -1 and f.max() <= 2 and x.min() >= -0.3 and x.max() <= 0.6
    assert np.ptp(x) > 0.5


def test_the_cache_recovers_from_an_interrupted_write(tmp_path):
    cache = LRUCache(str(tmp_path), max_size=1_000)
    cache.put("whole", b"program")
    (tmp_path / "broken-cache").write_bytes(b"prog")
    drop_unfinished(tmp_path)
    cache.put("later", b"another")
    assert [cache.get(key) for key in ("whole", "broken", "later")] == [
        b"program",
        None,
        b"another",
    ]


def test_the_command_does_not_reserve_a_gpu(folder, monkeypatch):
    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE")
    run("identify", "nowhere.csv")
    assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"
