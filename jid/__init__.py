"""Recover a governing equation from one experiment, and know whether the data determine it."""

from jid.experiment_design.design import design
from jid.experiment_design.projections import (
    at_rest,
    limit_all,
    limit_amplitude,
    limit_box,
    limit_rms,
    limit_slew,
)
from jid.experiment_design.result import Design
from jid.experiment_design.rig.design_run import design_run
from jid.experiment_design.rig.protocol import Protocol
from jid.experiment_design.rig.rig import Rig
from jid.experiment_design.signals import HeldLevels
from jid.fem.experiment import FiniteElementExperiment
from jid.fem.nodal import NodalFields
from jid.fitting.assemble import assemble, plan
from jid.fitting.estimate import estimate
from jid.fitting.identifiability import Identifiability, identifiability
from jid.fitting.identify import identify
from jid.fitting.refine import refine
from jid.io.read import read
from jid.matrices import families
from jid.matrices.experiment import MatrixExperiment
from jid.matrices.family import MatrixFamily
from jid.matrices.recovery import recover_matrix
from jid.models.equation import Equation
from jid.models.estimate import Estimate
from jid.models.fit import Fit
from jid.models.mechanism import Mechanism
from jid.models.model import Model, load
from jid.models.petab import PetabProblem, read_petab
from jid.montecarlo.monte_carlo import monte_carlo
from jid.montecarlo.noise import add_noise
from jid.montecarlo.samplers import FourierSeries, Gaussian, GaussianField, gaussian_process
from jid.montecarlo.shots import Shots, fewest_shots
from jid.montecarlo.study import Diagnosis, Study
from jid.montecarlo.verdict import Verdict
from jid.ode.experiment import ODEExperiment
from jid.plots import plot_design, plot_fit, plot_phi, plot_profile, plot_spectrum, plot_study
from jid.samples.plan import Plan
from jid.samples.samples import Samples
from jid.shooting.profile import Profile
from jid.solver.certificate import Certificate, Status
from jid.solver.compression import compress
from jid.solver.ensemble import Ensemble
from jid.solver.phi import log_phi, phi
from jid.solver.recover import Recovery, recover
from jid.solver.relations import relations
from jid.solver.system import LinearSystem, stack

__all__ = [
    "Certificate",
    "Design",
    "Diagnosis",
    "Ensemble",
    "Equation",
    "Estimate",
    "FiniteElementExperiment",
    "Fit",
    "FourierSeries",
    "Gaussian",
    "GaussianField",
    "HeldLevels",
    "Identifiability",
    "LinearSystem",
    "MatrixExperiment",
    "MatrixFamily",
    "Mechanism",
    "Model",
    "NodalFields",
    "ODEExperiment",
    "PetabProblem",
    "Plan",
    "Profile",
    "Protocol",
    "Recovery",
    "Rig",
    "Samples",
    "Shots",
    "Status",
    "Study",
    "Verdict",
    "add_noise",
    "assemble",
    "at_rest",
    "compress",
    "design",
    "design_run",
    "estimate",
    "families",
    "fewest_shots",
    "gaussian_process",
    "identifiability",
    "identify",
    "limit_all",
    "limit_amplitude",
    "limit_box",
    "limit_rms",
    "limit_slew",
    "load",
    "log_phi",
    "monte_carlo",
    "phi",
    "plan",
    "plot_design",
    "plot_fit",
    "plot_phi",
    "plot_profile",
    "plot_spectrum",
    "plot_study",
    "read",
    "read_petab",
    "recover",
    "recover_matrix",
    "refine",
    "relations",
    "stack",
]
