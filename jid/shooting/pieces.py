"""A record that no one run can follow, as under an unmodelled force, fitted in short pieces."""

import contextlib

import numpy as np

from jid.shooting.likelihood import FAILURES, MultipleShooting, Start

# A disturbance shows if segments of this many samples come this many times closer than one run.
# Noise would have to be correlated over a thousand samples to do the same.
_SHORTEST, _CLOSER = 16, 30.0


def in_pieces(start: Start) -> MultipleShooting | None:
    """The fit with open gaps, if short segments come far closer than the start's first noise.

    The error is then in the equations. One long run would add it up, and bend the unknowns to undo
    the drift. This needs every variable measured, and no likelihood stated.
    """
    field, track = start.field, start.track
    hidden = field.measured.any(axis=1).sum() < len(field.orders)
    if hidden or track.laws or track.stride < _SHORTEST:
        return None
    fit = MultipleShooting(start._replace(track=track._replace(stride=_SHORTEST)))
    with contextlib.suppress(*FAILURES):
        if fit.size == _SHORTEST and np.all(
            _CLOSER * fit.run_disturbed().noise < start.levels.first
        ):
            return fit
    return None
