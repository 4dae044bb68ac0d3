"""`jid demo`: the product in a few seconds."""

from typing import Annotated

import jax
import numpy as np
import typer

from jid.cli.common import Seed
from jid.fitting.identify import identify
from jid.montecarlo.monte_carlo import monte_carlo
from jid.montecarlo.summary import Histogram
from jid.paper.odes import LORENZ_START, lorenz

_PAPER_SAMPLES = 40_001


def demo(
    trials: Annotated[int, typer.Option(min=1, max=1_000_000, help="Monte Carlo trials.")] = 5_000,
    seed: Seed = 0,
) -> None:
    """Identify Lorenz from one trajectory, then from thousands of random ones."""
    say = typer.echo
    experiment, sampler, truth = lorenz()
    say(f"1. Lorenz from one trajectory\n   {experiment.formula}\n")
    fit = identify(experiment.simulate(LORENZ_START, _PAPER_SAMPLES), experiment.formula)
    found = np.column_stack([equation.coefficients for equation in fit.equations])
    say(f"{fit}\nLargest true error: {np.abs(found - truth).max():.1e}")

    say(f"\n2. The same from {trials:,} Gaussian initial states\n")
    key = jax.random.key(seed)
    # The same study first, so that the speed shown is not that of the compiler on any device.
    warm_up = monte_carlo(experiment, sampler, trials, key=key)
    study = monte_carlo(experiment, sampler, trials, key=key, progress=True)
    errors = np.abs(study.coefficients - truth).max(axis=(1, 2))
    say(f"{study}, after {max(warm_up.seconds - study.seconds, 0):.1f} s of compilation")
    say(f"Largest true error: {Histogram.of(errors, ~study.failed)}")
