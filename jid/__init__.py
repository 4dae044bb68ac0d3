"""Recover a governing equation from one experiment, and know whether the data determine it."""

from jid.base.measures import FourierSeries, Gaussian, GaussianField, gaussian_process
from jid.base.projections import limit_amplitude, limit_box, limit_rms
from jid.base.records import assemble
from jid.base.system import LinearSystem, stack
from jid.edges.data import identify, read, refine
from jid.edges.matrices import recover_matrix
from jid.edges.models.model import Model
from jid.edges.plots import plot_design, plot_fit, plot_phi, plot_spectrum, plot_study
from jid.frontends.fem.experiment import FiniteElementExperiment
from jid.frontends.fem.nodal import NodalFields
from jid.frontends.matrices import families
from jid.frontends.matrices.experiment import MatrixExperiment
from jid.frontends.matrices.family import MatrixFamily
from jid.frontends.ode.experiment import ODEExperiment
from jid.frontends.samples import Samples
from jid.solver.certificate import Certificate, Status
from jid.solver.phi import log_phi, phi
from jid.solver.recover import Recovery, recover
from jid.solver.relations import relations
from jid.studies.design.design import design
from jid.studies.design.ensemble import Ensemble
from jid.studies.design.result import Design
from jid.studies.fit import Equation, Fit
from jid.studies.monte_carlo import monte_carlo
from jid.studies.noise import add_noise
from jid.studies.shots import Shots, fewest_shots
from jid.studies.study import Diagnosis, Study
from jid.studies.verdict import Verdict

__all__ = [
    "Certificate",
    "Design",
    "Diagnosis",
    "Ensemble",
    "Equation",
    "FiniteElementExperiment",
    "Fit",
    "FourierSeries",
    "Gaussian",
    "GaussianField",
    "LinearSystem",
    "MatrixExperiment",
    "MatrixFamily",
    "Model",
    "NodalFields",
    "ODEExperiment",
    "Recovery",
    "Samples",
    "Shots",
    "Status",
    "Study",
    "Verdict",
    "add_noise",
    "assemble",
    "design",
    "families",
    "fewest_shots",
    "gaussian_process",
    "identify",
    "limit_amplitude",
    "limit_box",
    "limit_rms",
    "log_phi",
    "monte_carlo",
    "phi",
    "plot_design",
    "plot_fit",
    "plot_phi",
    "plot_spectrum",
    "plot_study",
    "read",
    "recover",
    "recover_matrix",
    "refine",
    "relations",
    "stack",
]
