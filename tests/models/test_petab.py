"""Small PEtab problems, written here, against closed forms."""

import json

import libsbml
import numpy as np
import pytest
import yaml
from matplotlib.figure import Figure
from scipy import stats
from scipy.optimize import least_squares
from typer.testing import CliRunner

import jid
from jid.cli import app
from jid.io.mathml import petab_text

T = np.array([0, 0.5, 1, 2, 4, 8])


def sbml(change=lambda model: None):
    """A species in a compartment of size 2, made at the rate `s` and lost at the rate `k`."""
    document = libsbml.SBMLDocument(3, 1)
    model = document.createModel()
    cell, species = model.createCompartment(), model.createSpecies()
    cell.setId("cell"), cell.setSize(2), species.setId("A"), species.setCompartment("cell")
    species.setInitialAmount(6)
    for name in ("k", "s"):
        parameter = model.createParameter()
        parameter.setId(name), parameter.setValue(1)
    for name, rate in (("made", "cell*s"), ("lost", "cell*k*A")):
        reaction = model.createReaction()
        reaction.setId(name), reaction.createKineticLaw().setMath(libsbml.parseL3Formula(rate))
        part = reaction.createProduct() if name == "made" else reaction.createReactant()
        part.setSpecies("A"), part.setStoichiometry(1)
    change(model)
    return libsbml.writeSBMLToString(document)


def written(folder, index, model, **tables):
    for name, rows in tables.items():
        (folder / f"{name}.tsv").write_text("\n".join(row.replace("|", "\t") for row in rows))
    (folder / "model.xml").write_text(model)
    (folder / "problem.yaml").write_text(yaml.safe_dump(index))
    return folder / "problem.yaml"


def course(k, gain, s):
    return gain * (s + (1 - s) * np.exp(-k * T)) / k


READINGS = [course(0.4, g, s) for g, s in ((300, 3), (0.02, 0.2))]
READINGS *= 10 ** (0.01 * np.random.default_rng(0).normal(size=(2, 6)))


def first_version(folder, model=None, formula="observableParameter1_y*A", **index):
    files = {
        f"{kind}_files": [f"{kind}.tsv"] for kind in ("condition", "measurement", "observable")
    }
    problem = files | {"sbml_files": ["model.xml"]}
    rows = zip(("high", "low"), ("g1", "g2"), READINGS, strict=True)
    return written(
        folder,
        {"format_version": 1, "parameter_file": "parameter.tsv", "problems": [problem], **index},
        model or sbml(),
        condition=["conditionId|s", "rest|1", "high|3", "low|0.2"],
        observable=[
            "observableId|observableFormula|noiseFormula|observableTransformation",
            f"y|{formula}|sd|log10",
        ],
        measurement=[
            "observableId|preequilibrationConditionId|simulationConditionId|time|measurement|observableParameters",
            *(f"y|rest|{c}|{t}|{y}|{g}" for c, g, ys in rows for t, y in zip(T, ys, strict=True)),
        ],
        parameter=[
            "parameterId|parameterScale|lowerBound|upperBound|nominalValue|estimate",
            *(
                f"{n}|log10|1e-6|1e6|{x}|1"
                for n, x in (("k", 0.5), ("g1", 310), ("g2", 0.03), ("sd", 0.1))
            ),
        ],
    )


def density(k, g1, g2, sd):
    means = [course(k, g1, 3), course(k, g2, 0.2)]
    return stats.lognorm(sd * np.log(10), scale=means).logpdf(READINGS).sum()


def test_a_likelihood_of_version_1(tmp_path):
    problem = jid.read_petab(first_version(tmp_path))
    assert problem.log_likelihood(problem.nominal) == pytest.approx(density(0.5, 310, 0.03, 0.1))
    assert problem.log_likelihood({"k": 2}) == pytest.approx(density(2, 310, 0.03, 0.1))


def test_a_fit_over_twelve_decades_needs_no_guess(tmp_path):
    def misses(p):
        return np.log10([course(p[0], p[1], 3), course(p[0], p[2], 0.2)] / READINGS).ravel()

    problem, best = (
        jid.read_petab(path := first_version(tmp_path)),
        least_squares(misses, [0.4, 300, 0.02], x_scale="jac"),
    )
    fit = jid.estimate(problem)
    assert fit.log_likelihood == pytest.approx(density(*best.x, best.fun.std()), abs=2e-3)
    assert fit.certified and abs(fit.values["k"] - 0.4) < fit.error_bounds["k"] < 0.4
    assert len(jid.plot_fit(fit, problem, figure=Figure()).axes) == 2
    printed = (
        CliRunner().invoke(app, ["estimate", str(path), "--known", "sd=0.01", "--json"]).stdout
    )
    assert json.loads(printed)["log_likelihood"] == pytest.approx(density(*best.x, 0.01), abs=2e-3)


def with_event(model, delay=None):
    event = model.createEvent()
    trigger, assignment = event.createTrigger(), event.createEventAssignment()
    trigger.setMath(libsbml.parseL3Formula("time >= 3")), trigger.setInitialValue(True)
    assignment.setVariable("cell"), assignment.setMath(libsbml.parseL3Formula("4*cell"))
    if delay:
        event.createDelay().setMath(libsbml.parseL3Formula(delay))


def second_version(folder, model, **tables):
    index = {f"{kind}_files": [f"{kind}.tsv"] for kind in tables} | {"format_version": "2.0.0"}
    index["model_files"] = {"m": {"language": "sbml", "location": "model.xml"}}
    return written(folder, index, model, **tables)


def test_periods_an_event_and_a_steady_state_of_version_2(tmp_path):
    path = second_version(
        tmp_path,
        sbml(with_event),
        condition=["conditionId|targetId|targetValue", "off|s|0", "on|s|rate", "on|A|A + 1"],
        experiment=["experimentId|time|conditionId", "e|1|off", "e|4|on"],
        observable=[
            "observableId|observableFormula|noiseFormula|noiseDistribution",
            "y|A|0.1*y|laplace",
        ],
        measurement=[
            "observableId|experimentId|time|measurement",
            *(f"y|e|{t}|1" for t in (2, 3, 4, "inf")),
        ],
        parameter=["parameterId|lowerBound|upperBound|nominalValue|estimate", "rate|0|9|5|true"],
    )
    means = np.array([3 / np.e, 0.75 / np.e**2, 0.75 / np.e**3 + 1, 5])
    expected = stats.laplace(means, 0.1 * means).logpdf(1).sum()
    assert jid.read_petab(path).log_likelihood({}) == pytest.approx(expected)


PLAIN = {
    "observable": ["observableId|observableFormula|noiseFormula", "y|s|1"],
    "measurement": ["observableId|time|measurement", "y|0.1|0", "y|9|0"],
    "parameter": ["parameterId|lowerBound|upperBound|nominalValue|estimate", "k|0|9|1|true"],
}


@pytest.mark.parametrize(
    ("trigger", "early", "persistent", "expected"),
    [
        ("time > 1", True, False, 1 + 2 / np.e),
        ("time > 1", False, True, 50),
        ("A < 2 && time < 1", True, True, 2),
        ("A < 2 && time < 1", False, True, 50),
        ("A < 2 && time < 1", True, False, 1),
    ],
)
def test_events_of_one_instant(tmp_path, trigger, early, persistent, expected):
    def with_events(model):
        for name, value in (("A", "50"), ("s", "A")):
            event = model.createEvent()
            condition, assignment = event.createTrigger(), event.createEventAssignment()
            condition.setMath(libsbml.parseL3Formula(trigger)), condition.setInitialValue(True)
            condition.setPersistent(persistent), event.setUseValuesFromTriggerTime(early)
            assignment.setVariable(name), assignment.setMath(libsbml.parseL3Formula(value))

    problem = jid.read_petab(second_version(tmp_path, sbml(with_events), **PLAIN))
    assert problem.log_likelihood({}) == pytest.approx(stats.norm.logpdf([1, expected]).sum())


@pytest.mark.parametrize(
    ("table", "column", "value"),
    [
        ("measurement", "preequilibrationConditionId", "rest"),
        ("measurement", "censoringType", "left-censored"),
        ("parameter", "objectivePriorType", "normal"),
    ],
)
def test_a_column_that_would_change_the_problem_is_refused(tmp_path, table, column, value):
    head, *rows = PLAIN[table]
    tables = PLAIN | {table: [f"{head}|{column}", *(f"{row}|{value}" for row in rows)]}
    with pytest.raises(ValueError, match=f"the column {column}"):
        jid.read_petab(second_version(tmp_path, sbml(), **tables))


def test_a_condition_must_set_something(tmp_path):
    path = first_version(tmp_path)
    (tmp_path / "condition.tsv").write_text("conditionId\tS\nrest\t1\nhigh\t3\nlow\t0.2")
    with pytest.raises(ValueError, match="A condition sets S,"):
        jid.read_petab(path)


def test_formulas_keep_their_meaning():
    formula = "log(8, 2) + log10(100) + sqrt(pi) - -2^2 + piecewise(1, !(t > 1) && true, 0) + ln(1)"
    model = jid.Mechanism("dt(x) = 0", {"y": petab_text(formula)})
    assert model.simulate({"x(0)": 0, "pi_": 9, "t_": 0}, [0, 1])["y"][1] == pytest.approx(13)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": sbml(lambda model: with_event(model, "1"))}, "delays of events"),
        ({"model": sbml(lambda model: model.createAlgebraicRule())}, "algebraic rules"),
        ({"model": "<html/>"}, "no SBML model"),
        ({"formula": "observableParameter1_y*factorial(A)"}, "the function 'factorial'"),
        ({"formula": "observableParameter1_y*B"}, "Nothing gives a value to B"),
        ({"formula": "observableParameter1_y*__import__('os')"}, "Cannot read the formula"),
        ({"extensions": {"sciml": {"version": "1.0.0"}}}, "extension 'sciml'"),
        ({"parameter_file": "file:///parameter.tsv"}, "files at a URL"),
        ({"format_version": 3}, "version 1 or 2"),
    ],
)
def test_what_jid_lacks_is_refused_by_name(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        jid.read_petab(first_version(tmp_path, **options))
