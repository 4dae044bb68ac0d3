"""An estimate as text: what was fitted, what was found, and what to do next."""

from collections.abc import Callable

import numpy as np

from jid.models.mechanism import Mechanism
from jid.models.summary import EstimateSummary
from jid.models.text import left_out, listed, plus_minus, wrapped
from jid.solver.certificate import Status

_MOST_RIVALS = 3
# A second solution is said to differ in an unknown if it lies this many standard errors away.
APART = 3.0


def report(
    model: Mechanism, summary: EstimateSummary, derive: Callable[[str], tuple[float, float]]
) -> str:
    errors = summary.standard_errors
    rows = [("", "estimate", "bound")]
    for name, value, error, bound in zip(
        summary.unknowns, summary.point, errors, summary.bounds, strict=True
    ):
        rows.append((name, plus_minus(value, error), f"{bound:.2g}".replace("inf", "none")))
    rows += [(text, plus_minus(*derive(text)), "") for text in summary.combinations]
    widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)]
    known = [f"{name} = {value:g}" for name, value in summary.known.items()]
    lines = [str(model), wrapped(listed(known), "Known:      ")] if known else [str(model)]
    lines += ["", f"{summary.status}: rank {summary.rank} of {len(summary.point)}"]
    if summary.status == Status.MISFIT:
        lines.append(wrapped(_what_holds(summary), "  "))
    lines += ["  " + "".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    lines.append("")
    for name, sensor in summary.sensors.items():
        size = f"{sensor.residual:.3g}"
        size = f"{100 * sensor.residual:.3g} % of the value" if sensor.proportional else size
        lines.append(f"The {sensor.samples:,} samples of {name} leave an RMS residual of {size}.")
    if summary.outliers:
        lines.append(left_out(summary.outliers))
    if notes := advice(summary):
        lines += ["", "What to do next:", *(wrapped(text, "  - ") for text in notes)]
    return "\n".join(lines)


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
