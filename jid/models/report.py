"""An estimate as text: what was fitted, what was found, and what to do next."""

from collections import Counter
from collections.abc import Callable

import numpy as np

from jid.models.band import intervals_of
from jid.models.mechanism import Mechanism
from jid.models.summary import EstimateSummary
from jid.models.text import left_out, listed, plus_minus, wrapped
from jid.shooting.conditions import stem
from jid.shooting.unknowns import spans_decades
from jid.solver.certificate import Status

_MOST_RIVALS, _MOST_OWN = 3, 6
# A second solution is said to differ in an unknown if it lies this many standard errors away.
APART = 3.0


def report(
    model: Mechanism, summary: EstimateSummary, derive: Callable[[str], tuple[float, float]]
) -> str:
    errors, wide = summary.standard_errors, spans_decades(summary.low, summary.high)
    rows = [("", "estimate", "bound", "95 %" if wide.any() else "")]
    hidden = max(summary.own - _MOST_OWN, 0)
    for place, (low, high) in enumerate(intervals_of(summary, 0.95)[: len(errors) - hidden]):
        value, bound = summary.point[place], f"{summary.bounds[place]:.2g}".replace("inf", "none")
        # On a logarithmic scale, a large error is no distance.
        vague = wide[place] and errors[place] > value
        text = f"{value:.3g}" if vague else plus_minus(value, errors[place])
        interval = f"{low:.3g} to {high:.3g}" if wide.any() else ""
        rows.append((summary.unknowns[place], text, bound, interval))
    rows += [(text, plus_minus(*derive(text)), "", "") for text in summary.combinations]
    widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)]
    lines = [str(model), *_conditions(summary)]
    lines += ["", f"{summary.status}: rank {summary.rank} of {len(summary.point)}"]
    if summary.status == Status.MISFIT:
        lines.append(wrapped(_what_holds(summary), "  "))
    lines += ["  " + "".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    lines += [f"  and {hidden:,} more of the runs' own", ""] if hidden else [""]
    for name, sensor in summary.sensors.items():
        size = f"{sensor.residual:.3g}"
        size = f"{100 * sensor.residual:.3g} % of the value" if sensor.proportional else size
        lines.append(f"The {sensor.samples:,} samples of {name} leave an RMS residual of {size}.")
    if summary.outliers:
        lines.append(left_out(summary.outliers))
    if np.isfinite(summary.log_likelihood):
        likelihood, aic = summary.log_likelihood, summary.aic
        lines.append(f"The log-likelihood is {likelihood:.2f}, and the AIC {aic:.2f}.")
    if summary.starts[1]:
        lines.append("{:,} of {:,} starts reached the best fit.".format(*summary.starts))
    if notes := advice(summary):
        lines += ["", "What to do next:", *(wrapped(text, "  - ") for text in notes)]
    return "\n".join(lines)


def _conditions(summary: EstimateSummary) -> list[str]:
    setting = summary.setting
    stated = {name: f"{value:g}" for name, value in summary.known.items()} | {**setting.formulas}
    alike = Counter((stem(label), text) for label, text in stated.items())
    # What holds in every run is said once.
    known = [
        f"{stem(n) if alike[stem(n), x] == summary.runs else n} = {x}" for n, x in stated.items()
    ]
    steady = ({**inputs} for inputs in setting.steady if inputs is not None)
    levels = (
        " and ".join(f"{n} = {v:g}" for n, v in x.items()) or "the first inputs" for x in steady
    )
    kinds = {
        "Known": list(dict.fromkeys(known)),
        "Steady": [f"under {text}" for text in dict.fromkeys(levels)],
        "Doses": [f"{text} into {state}" for state, text in setting.doses.items()],
        "Noise": [f"{name}: {law}" for name, law in summary.laws.items()],
    }
    return [wrapped(listed(texts), f"{kind}:".ljust(12)) for kind, texts in kinds.items() if texts]


def _what_holds(summary: EstimateSummary) -> str:
    """A model that is not exact may still be of use."""
    shares = [
        f"{percent(sensor.explained)} of the variance of {name}"
        for name, sensor in summary.sensors.items()
        if sensor.explained is not None
    ]
    names, errors = np.array(summary.unknowns), summary.standard_errors
    gaps = abs(summary.rivals - summary.point).max(axis=0, initial=0.0)
    clear = (abs(summary.point) > APART * errors) & (gaps <= APART * errors)
    text = f"The model explains {listed(shares)}. " if shares else ""
    if not clear.any():
        return f"{text}No unknown stands clear of its error."
    worst = np.max(errors[clear] / abs(summary.point[clear]))
    return (
        f"{text}As far as the model holds, the data determine {listed(names[clear].tolist())}, "
        f"with standard errors of up to {100 * worst:.2g} %."
    )


def percent(share: float) -> str:
    """With digits enough to tell it from the whole."""
    decimals = int(np.clip(-np.log10(max(1 - share, 1e-9)) - 0.5, 0, 6))
    return f"{100 * max(share, 0.0):.{decimals}f} %"


def advice(summary: EstimateSummary) -> list[str]:
    names, errors, notes = np.array(summary.unknowns), summary.standard_errors, [*summary.notes]
    explained = np.isinf(errors)
    if explained.any():
        only = ""
        if summary.combinations:
            only = f" Of those, they determine {listed(summary.combinations)}."
        notes.append(
            f"These data cannot separate {listed(names[explained].tolist())}.{only} Give "
            f"{len(summary.ties.changes)} of them in known, or ask jid.identifiability which "
            "sensor would help."
        )
    for place, rival in enumerate(summary.rivals):
        explained = explained | (apart := abs(rival - summary.point) > APART * errors)
        values = [f"{n} = {v:.4g}" for n, v in zip(names[apart], rival[apart], strict=True)]
        if values and place < _MOST_RIVALS:
            notes.append(
                f"Another solution fits as well, with {listed(values)}. If you know which is "
                "right, rule the other out with limits."
            )
    if summary.starts[0] == 1 < summary.starts[1]:
        notes.append("Only one start reached this fit, so a better one may exist. Raise effort.")
    if summary.own:
        explained[-summary.own :] = True
        notes.append(
            "So many runs' own unknowns get standard errors but no bounds. The status is that of "
            "the unknowns that runs share."
        )
    if summary.coarse:
        notes.append(
            "The fit oscillates with few, evenly spaced samples to a cycle, and a faster "
            "oscillation can pass through the same samples. Any bounds assume that the samples "
            "resolve the motion. Give limits that rule out other rates, or sample at uneven times."
        )
    if summary.disturbed:
        notes.append(
            "No single run follows the record, so it was fitted in short pieces, as if a "
            "disturbance acted on the equations."
        )
    if summary.status == Status.MISFIT:
        notes.append(
            "There are no bounds, since the residuals do not pass for noise. The standard errors "
            "allow for correlated noise and a disturbance, but not for a wrong model. Look at "
            "jid.plot_fit, and score the model on another record."
        )
    elif (weak := np.isinf(summary.bounds) & ~explained).any():
        notes.append(
            f"The data do not bound {listed(names[weak].tolist())}, and the standard errors may "
            "mislead. Look at the profile, give limits, or measure more."
        )
    if (held := (summary.point <= summary.low) | (summary.point >= summary.high)).any():
        notes.append(f"The fit stopped at a limit of {listed(names[held].tolist())}: check it.")
    return notes
