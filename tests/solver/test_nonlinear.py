"""The certificate of a nonlinear fit, on a straight line whose profiles are made up."""

import numpy as np
import pytest

from jid.solver.certificate import Status
from jid.solver.nonlinear import Linearised, Refinement, ResidualEvidence, certify, separated

ERROR = 0.1


def linearised(residual=None, size=1.0, value=50.0):
    rows = np.diag([1 / ERROR, 1.0])
    root, ties = separated(rows[:1, :1])
    return Linearised(
        point=np.array([value]),
        rows=rows,
        left=np.zeros(2),
        possible=np.eye(2),
        root=root,
        ties=ties,
        likeliest=np.eye(1),
        sizes=np.array([size]),
        low=np.array([-np.inf]),
        high=np.array([np.inf]),
        freedom=np.inf,
        residual=residual or ResidualEvidence(1.0, 1.0),
    )


def parabola(place, value):
    return ((value - 50.0) / ERROR) ** 2


def test_a_bound_stretches_as_far_as_the_profile_stays_low():
    plain = certify(linearised(), parabola)
    shallow = certify(linearised(), lambda place, value: parabola(place, value) / 25)
    assert plain.status == shallow.status == "certified" and 5 * ERROR < plain.bounds < 20 * ERROR
    assert shallow.bounds == pytest.approx(4 * plain.bounds)


@pytest.mark.parametrize(
    ("size", "rise"),
    [(1.0, lambda place, value: 0.0), (1.0, lambda place, value: np.nan), (1e-3, parabola)],
    ids=["flat", "not known", "far off"],
)
def test_a_profile_that_does_not_close_nearby_gives_no_bound(size, rise):
    ruling = certify(linearised(size=size), rise)
    assert ruling.status == "not_identifiable" and np.isinf(ruling.bounds).all()


@pytest.mark.parametrize(
    ("residual", "value", "status"),
    [
        (ResidualEvidence(1e-9, 1e-9), 50.0, "misfit"),
        (ResidualEvidence(1.0, 1.0, too_loud=True), 50.0, "misfit"),
        (ResidualEvidence(1.0, 1.0, disturbed=True), 50.0, "misfit"),
        (ResidualEvidence(1e-9, 0.5, 5.0, 5.0, loudness=1.0), 50.0, "certified"),
        (ResidualEvidence(1e-9, 0.5, 5.0, 5.0, loudness=20.0), 50.0, "misfit"),
        (ResidualEvidence(1e-9, 0.5, 5.0, 5.0, loudness=1.0), 5.0, "misfit"),
        (ResidualEvidence(1e-3, 0.5, 5.0, 5.0, loudness=1.0), 5.0, "certified"),
    ],
)
def test_a_slow_residual_passes_only_while_it_is_faint_and_harmless(residual, value, status):
    ruling = certify(linearised(residual, size=1e3, value=value), parabola)
    assert ruling.status == status and ruling.bounds >= 20 * residual.slow * ERROR


@pytest.mark.parametrize(
    ("evidence", "earlier", "own", "status", "bound"),
    [
        ({}, (51.0, 2.0), True, "certified", "own"),
        ({}, (51.0, 2.0), False, "selected", 3.0),
        ({}, (60.0, 2.0), True, "certified", 12.0),
        ({}, (60.0, 2.0), False, "misfit", np.inf),
        ({"too_loud": True}, (51.0, 2.0), False, "misfit", np.inf),
        ({"disturbed": True}, (51.0, 2.0), False, "selected", 3.0),
        ({"exact": True}, (51.0, 2.0), True, "certified", 3.0),
        ({"exact": True}, (51.0, np.inf), True, "certified", "own"),
        ({"slow": 2.0}, (51.0, 2.0), True, "certified", 3.0),
    ],
)
def test_a_refinement_weighs_its_bound_against_an_earlier_one(
    evidence, earlier, own, status, bound
):
    fit = linearised(ResidualEvidence(1.0, 1.0, **evidence))
    ruling = certify(fit, parabola)
    both = Refinement(fit.point - earlier[0], np.array(earlier[1:]), ruling.linear_bounds)
    expected = status, pytest.approx(ruling.bounds if bound == "own" else bound)
    if own:
        assert both.own(slice(1), ruling, fit.residual) == expected
    else:
        assert both.inherited(slice(1), Status.SELECTED, fit.residual.too_loud) == expected
