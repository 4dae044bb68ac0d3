from jid.base.system import LinearSystem, stack
from jid.frontends.grid.samples import Samples, assemble
from jid.solver.recover import recover
from jid.solver.certificate import Status
from jid.frontends.ode.experiment import ODEExperiment
from jid.base.measures import Gaussian, gaussian_process
