"""`jid estimate` and `jid identifiability`: equations with named parameters and hidden states."""

import json
from pathlib import Path
from typing import Annotated

import jax
import typer

from jid.cli.common import (
    AsJson,
    NoiseTexts,
    PlotFile,
    Seed,
    assignments,
    blank_figure,
    noise_of,
    one_line_errors,
    reads_files,
    require_distinct,
    save_figure,
)
from jid.fitting.estimate import columns_among
from jid.fitting.estimate import estimate as fit_mechanism
from jid.fitting.identifiability import identifiability as analyse
from jid.io.options import ReadOptions
from jid.io.read import read_series
from jid.models.estimate import Estimate
from jid.models.mechanism import Mechanism
from jid.models.petab import PetabProblem, read_petab
from jid.models.text import json_numbers, plus_minus
from jid.plots import plot_fit


def _many(flag: str, metavar: str, text: str) -> typer.models.OptionInfo:
    return typer.Option(*flag.split(), metavar=metavar, help=text)


Texts = list[str] | None
Pairs = dict[str, tuple[float, float]]
Equations = Annotated[
    Texts, _many("--equation -e", "EQUATION", "One for each state, such as 'dt(x) = -k*x'.")
]
Sensors = Annotated[
    Texts, _many("--observe", "NAME[=EXPRESSION]", "A sensor. By default each state is one.")
]
Inputs = Annotated[Texts, _many("--input", "NAME", "A variable that is set from outside.")]
Known = Annotated[Texts, _many("--known", "NAME=VALUE", "A parameter, or a start such as x(0).")]


def identifiability(
    equations: Equations = None,
    observe: Sensors = None,
    inputs: Inputs = None,
    known: Known = None,
    seed: Seed = 0,
    as_json: AsJson = False,
) -> None:
    """Say which parameters and starts the sensors can determine, before there are any data."""
    with one_line_errors():
        model = _mechanism(equations, observe, inputs)
        report = analyse(model, key=jax.random.key(seed), known=_values(known, "--known"))
        typer.echo(json.dumps(report.to_dict(), indent=1) if as_json else report)


@reads_files
def estimate(
    files: Annotated[list[Path], typer.Argument(help="The records, or a PEtab problem's YAML.")],
    equations: Equations = None,
    observe: Sensors = None,
    inputs: Inputs = None,
    known: Known = None,
    guess: Annotated[Texts, _many("--guess", "NAME=VALUE", "Search near this value.")] = None,
    limits: Annotated[Texts, _many("--limit", "NAME=LOW:HIGH", "Either end may be empty.")] = None,
    per_run: Annotated[Texts, _many("--per-run", "NAME", "A parameter of each run's own.")] = None,
    priors: Annotated[Texts, _many("--prior", "NAME=PRIOR", "Such as k=lognormal(0,1).")] = None,
    noise: NoiseTexts = None,
    doses: Annotated[Texts, _many("--dose", "STATE=COLUMN", "Add these amounts to it.")] = None,
    steady: Annotated[Texts, _many("--steady", "INPUT=VALUE", "Start at its steady state.")] = None,
    effort: Annotated[float, typer.Option(help="How many times as long to search.")] = 1.0,
    start_time: Annotated[
        float | None, typer.Option(help="When the starts hold, if not at the first row.")
    ] = None,
    derive: Annotated[Texts, _many("--derive", "EXPRESSION", "Also estimate this.")] = None,
    profile: Annotated[Texts, _many("--profile", "NAME", "Give its 95 % profile interval.")] = None,
    save: Annotated[Path | None, typer.Option(help="Save the estimate in this JSON file.")] = None,
    plot: PlotFile = None,
    seed: Seed = 0,
    as_json: AsJson = False,
    *,
    options: ReadOptions,
) -> None:
    """Fit named parameters and hidden states to measured records, with no guess."""
    with one_line_errors():
        require_distinct(files, [save, plot])
        model: Mechanism | PetabProblem
        stated, dosed = _values(known, "--known"), _texts(doses, "--dose") or None
        if files[0].suffix.lower() in (".yaml", ".yml"):
            if files[1:] or equations or observe or inputs or noise:
                raise ValueError("A PEtab problem comes alone: it has its own model and noise.")
            model, runs, noises = read_petab(files[0]), None, None
        else:
            model = _mechanism(equations, observe, inputs)
            noises = noise_of(noise, list(model.observe))
            texts = [*model.observe, *model.inputs, *columns_among(dosed, stated, noises)]
            runs = read_series(files, texts, options)
        fit = fit_mechanism(
            model,
            runs,
            known=stated,
            guess=_numbers(guess, "--guess"),
            limits=dict(map(_limit, limits or ())),
            priors=_texts(priors, "--prior"),
            per_run=per_run or (),
            noise=noises,
            doses=dosed,
            steady=_numbers(steady, "--steady") or None,
            start_time=start_time,
            effort=effort,
            progress=True if runs is None and not as_json else None,
            key=jax.random.key(seed),
        )
        derived = {text: fit.derive(text) for text in derive or ()}
        profiles = {name: fit.profile(name).interval for name in profile or ()}
        if plot is not None:
            save_figure(plot_fit(fit, runs or model, figure=blank_figure()), plot)
        if save is not None:
            fit.save(save)
        typer.echo((_json if as_json else _text)(fit, derived, profiles))


def _json(fit: Estimate, derived: Pairs, profiles: Pairs) -> str:
    content = fit.to_dict()
    for kind, found in (("derived", derived), ("profiles", profiles)):
        if found:
            content[kind] = {name: json_numbers(pair) for name, pair in found.items()}
    return json.dumps(content, indent=1)


def _text(fit: Estimate, derived: Pairs, profiles: Pairs) -> str:
    lines = [f"{text} = {plus_minus(*pair)}" for text, pair in derived.items()]
    lines += [f"{n} lies from {a:.4g} to {b:.4g} (95 %)" for n, (a, b) in profiles.items()]
    return "\n".join([str(fit), "", *lines]).rstrip()


def _mechanism(equations: Texts, observe: Texts, inputs: Texts) -> Mechanism:
    if not equations:
        raise ValueError("Give the model's equations with -e, as in -e 'dt(x) = -k*x'.")
    parts = (text.partition("=") for text in observe or ())
    sensors = {name.strip(): text.strip() or name.strip() for name, _, text in parts}
    return Mechanism(equations, sensors or None, inputs or ())


def _texts(options: Texts, flag: str) -> dict[str, str]:
    pairs = [option.replace(" ", "").partition("=") for option in options or ()]
    if wrong := ["".join(parts) for parts in pairs if not all(parts)]:
        raise ValueError(f"{flag} takes NAME=VALUE, not {wrong[0]!r}.")
    return {name: text for name, _, text in pairs}


def _values(options: Texts, flag: str) -> dict[str, float | str]:
    """Numbers, or else expressions."""
    found: dict[str, float | str] = {}
    for name, text in _texts(options, flag).items():
        try:
            found[name] = float(text)
        except ValueError:
            found[name] = text
    return found


def _numbers(options: Texts, flag: str) -> dict[str, float]:
    return {name: value for name, (value,) in assignments(options or (), flag, 1).items()}


def _limit(option: str) -> tuple[str, tuple[float | None, float | None]]:
    name, _, text = option.replace(" ", "").partition("=")
    try:
        low, high = (float(end) if end else None for end in text.split(":"))
    except ValueError:
        raise ValueError(f"--limit takes NAME=LOW:HIGH or NAME=LOW:, not {option!r}.") from None
    return name, (low, high)
