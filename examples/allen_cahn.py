"""A steady PDE on a finite-element mesh: one forcing, many random ones, then a designed one."""

import jax
import numpy as np
import skfem

import jid

jax.config.update("jax_enable_x64", True)

mesh = skfem.MeshTri.init_tensor(*[np.linspace(0, 1, 17)] * 2)
basis = skfem.Basis(mesh, skfem.ElementTriP1())
equation = "0.25*dx(u, 2) + 0.25*dy(u, 2) - 5*u - u^3 + u^5 = f"
formula = "f ~ dx(u, 2) + dy(u, 2) + poly(u, degree=5)"
experiment = jid.FiniteElementExperiment(basis, equation, formula, inputs={"f": basis.zeros()})
forcing = jid.GaussianField(basis.doflocs, length_scale=0.2, std=4.0)
key = jax.random.key(0)

# Your own solution would be jid.NodalFields(basis, {"u": u, "f": f}).
data = experiment.simulate(forcing(key))
print(jid.identify(data, formula + " + dx(dy(u)) + dy(dx(u))"), end="\n\n")

print(jid.monte_carlo(experiment, forcing, trials=16, key=key, chunk_size=8), end="\n\n")

# The gradient passes through the root of Newton's method, not through its steps.
limit = jid.limit_rms(4.0)
best = jid.design(experiment, forcing(key), project=limit, criterion="A", starts=2, key=key)
print(best)
