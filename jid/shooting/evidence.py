"""The log-likelihood of a finished fit, with all its constants, by which to compare models."""

import numpy as np

from jid.shooting.laws import log_densities
from jid.shooting.optimum import Optimum
from jid.solver.margins import CHANCE, SAFETY


def log_likelihood(optimum: Optimum) -> tuple[float, int]:
    """That of all the readings, and how many numbers were fitted for it. Priors do not count.

    A level of noise that was not stated takes its likeliest value. A reading that was left out
    counts as if it lay just far enough off for that, so that no model gains by disowning it.
    """
    fit, problem = optimum.best, optimum.problem
    track, levels, lawful = fit.track, fit.levels, fit.track.lawful
    stated, squares = problem.stated, np.nansum(fit.residuals**2, axis=0)
    found = np.sqrt((levels.together @ squares) / (levels.together @ fit.counts))
    sizes = np.where(stated > 0, stated, np.maximum(found, levels.least))
    deviations, families = sizes + 0 * track.observed, np.array([""] * len(sizes))
    if track.laws and fit.solution.weighed:
        stated_in_full = fit.segments.by_sample(fit.solution.weighed.deviations)
        deviations = np.where(lawful, stated_in_full, deviations)
        families = np.array(track.laws.families)
    each = log_densities(families, track.observed, fit.fitted, deviations)
    logged = np.isin(np.arange(len(sizes)), track.logarithmic)
    each -= np.where(logged, track.observed, 0.0)
    wild = [sum(x.variable == name for x in optimum.outliers) for name in fit.field.sensors]
    charges = -((CHANCE * SAFETY) ** 2 + np.log(2 * np.pi * sizes**2)) / 2
    charges -= logged * np.nanmean(track.observed, axis=0)
    total = np.sum(each, where=~np.isnan(track.observed)) + charges @ wild
    count = len(set(levels.groups[~lawful & (stated == 0)])) + np.count_nonzero(track.lateness)
    # Pieces that are left apart are no run of the model.
    return np.nan if fit.disturbed else float(total), int(fit.fitted_count + count)
