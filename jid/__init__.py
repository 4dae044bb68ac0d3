"""Recover a governing equation from one experiment, and know whether the data determine it."""

from jid.base.measures import FourierSeries, Gaussian, gaussian_process
from jid.base.system import LinearSystem, stack
from jid.frontends.grid.samples import Samples, assemble
from jid.frontends.ode.experiment import ODEExperiment
from jid.solver.certificate import Certificate, Status
from jid.solver.recover import Recovery, recover
from jid.solver.relations import relations
from jid.studies.fit import Equation, Fit
from jid.studies.identify import identify
from jid.studies.monte_carlo import monte_carlo
from jid.studies.noise import add_noise
from jid.studies.shots import Shots, fewest_shots
from jid.studies.study import Diagnosis, Study
from jid.studies.verdict import Verdict

__all__ = [
    "Certificate",
    "Diagnosis",
    "Equation",
    "Fit",
    "FourierSeries",
    "Gaussian",
    "LinearSystem",
    "ODEExperiment",
    "Recovery",
    "Samples",
    "Shots",
    "Status",
    "Study",
    "Verdict",
    "add_noise",
    "assemble",
    "fewest_shots",
    "gaussian_process",
    "identify",
    "monte_carlo",
    "recover",
    "relations",
    "stack",
]
