"""The search alone, on Rosenbrock's valley."""

import numpy as np
import pytest
from scipy.optimize import minimize, rosen, rosen_der

from jid.experiment_design.limits import Limits
from jid.experiment_design.search import Judged, Objective, Search


class Valley(Objective):
    """A projection keeps the first entry below a wall, and a penalty the second below a roof."""

    units, base, loose, firm = np.full(2, 2.0), np.zeros(2), (10.0, 100.0), 1e4

    def __init__(self, wall, roof):
        self.wall, self.limits = wall, Limits.of({"y": (-2.0, roof)})

    def project(self, vectors):
        return np.minimum(vectors, [self.wall, np.inf])

    def loss(self, vectors, limits, strength):
        beyond = np.maximum(vectors[:, 1] - limits.ends[:, 1, 0], 0.0)
        gradients = rosen_der(vectors.T).T + 2 * strength * beyond[:, None] * [0, 1]
        gradients[(vectors[:, 0] >= self.wall) & (gradients[:, 0] < 0), 0] = 0.0
        return rosen(vectors.T) + strength * beyond**2, gradients

    def judge(self, vectors):
        return Judged(vectors, rosen(vectors.T), self.limits.excess(vectors[:, [1, 1], None]))

    def renewed(self, vectors):
        return vectors


@pytest.mark.parametrize(("wall", "roof"), [(3.0, 3.0), (0.6, 3.0), (3.0, 0.25)])
def test_the_least_value_within_the_limits_is_found(wall, roof):
    random, valley = np.random.default_rng(0), Valley(wall, roof)
    search = Search(60, random, lambda count: None)
    best = search.settle(valley, search.explore(valley, valley.project(random.normal(size=(4, 2)))))
    expected = minimize(rosen, [0.1, 0.1], bounds=[(None, wall), (-2, roof)], tol=1e-12).x
    np.testing.assert_allclose(best.vectors[0], expected, atol=2e-3)
    assert best.vectors[0, 0] <= wall and best.vectors[0, 1] <= roof
