"""The constants that decide the status and the bounds of a fit to samples, each with its reason.

benchmarks/calibration.py measures how well they do. After changing one, run it on a new seed.
"""

# The solver's margins.

# A statistic is taken to stay within this many of its standard deviations.
CHANCE = 3.0
# An error whose size was only estimated may be this many times as large.
SAFETY = 2.0
# A smooth error may be this many times the part of it that shows, or the noise that hides it.
HIDDEN = 6.0
# A sensor may drift by this many times its noise, where the residual cannot rule that out.
DRIFT = 9.0
# A missing term may be the first of these times its residual, where the terms are far from alike,
# and at most the second.
MIMICRY = 30.0
WELL_HIDDEN = 1e3
# An undetermined term is taken to contribute at most this many times what all others do.
UNDETERMINED_SIZE = 10.0
# The fewest draws of its random error that a system carries. One coefficient in 50,000 passes
# CHANCE × SAFETY times the spread of so many.
DRAWS = 16
# So many rows of draws for each term give the error's size in every direction to about a sixth.
POOLED_ROWS = 36
# The noise itself is known to a few per cent, which is the scatter of this many rows.
MOST_ROWS = 1_024
# A sum under a test function, or a small factorisation, rounds each entry about this many times.
ROUNDINGS = 8.0

# How the samples' differences are read. Sizes are shares of a variable's spread.

# Differences of this order pass under a ten-thousandth of a signal with nine samples to a cycle.
ORDER = 10
# A term with a jump is uncertain by its own differences of this order, which span few samples.
KINK_ORDER = 6
# Differences say something about a size once this many of them fit end to end.
FEWEST_STENCILS = 3
# Two sizes from the same few samples may differ by this factor.
ALIKE = 1.5
# Thinning the samples by two makes a signal's differences 2¹⁰ times as large. An integrator's
# ripple grows by less than the first factor, and correlated noise by less than the second.
RIPPLE_GROWTH = 16.0
SHELF_GROWTH = 3.0
# What is larger than these is signal, and no ripple or correlated noise.
LARGEST_RIPPLE = 3e-3
LARGEST_SHELF = 0.15

# What the source of the samples may have done.

# No one integrates so loosely that each step errs by more. Rougher samples are a sensor's.
LOOSEST = 3e-4
# Past that, an integrator's share in the roughness falls as this power, so that no bound jumps.
FADE = 6
# Step-size control can give a bias any shape, so this share of it may always hide.
ALWAYS_HIDDEN = 0.25
# An integrator or a filter leaves at most this relative residual. More would show in a plot.
LARGEST_ALLOWANCE = 5e-2
# A PDE solver's error is smooth along every axis, so this much residual needs no other sign.
FIELD_ALLOWANCE = 1e-6
# A drift is a polynomial in time with this many terms.
TRENDS = 4
