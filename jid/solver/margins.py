"""The constants that decide a status, a bound or a standard error, each with its reason.

benchmarks/calibration.py measures how well they do. After changing one, run it on a new seed.
tests/solver/test_margins.py has a record for each, on which the answer goes wrong without it.
"""

# Chance, and how well an error is known.

# A statistic is taken to stay within this many of its standard deviations.
CHANCE = 3.0
# An error whose size was only estimated may be this many times as large.
SAFETY = 2.0
# Two sizes from the same few samples may differ by this factor.
ALIKE = 1.5
# A residual that is this many times another's rules out what left it, such as an input's timing.
CLEARLY_WORSE = 1.3
# However many the samples, the size of their noise is known only to this share.
NOISE_ERROR = 0.1
# The fewest independent values that say anything about a size.
FEWEST = 3
# So many draws of a random error measure its spread. One coefficient in 50,000 passes
# CHANCE × SAFETY times that.
DRAWS = 16
# An error keeps its character over each of this many stretches of a record. More would miss long
# correlations, and fewer would measure too little.
STRETCHES = 24
# A sum under a test function, or a small factorisation, rounds each entry about this many times.
ROUNDINGS = 8.0

# What a residual may hide.

# A smooth error may be this many times the part of it that shows, or the noise that hides it.
HIDDEN = 6.0
# A sensor may drift by this many times its noise, where the residual cannot rule that out.
DRIFT = 12.0
# A channel may be early or late by this many steps, where the residual cannot rule that out.
LATE = 1.2
# No sensor's noise is a smaller share of its range, so smoother samples were computed.
COMPUTED = 1e-5
# An error that is a function of the state, such as a missing term, may be the first of these times
# its residual where the terms are far from alike, and at most the second.
MIMICRY = 30.0
WELL_HIDDEN = 1e3
# An undetermined term is taken to contribute at most this many times what all others do.
UNDETERMINED_SIZE = 10.0
# An exact dependency shows as a drop in the spectrum this much steeper than any before it.
GAP = 30.0
# A relative error beyond this would show in a plot, so nobody would take it for none.
VISIBLE = 0.05
# A fit that leaves less than this share of its target explains its jumps and its rests too.
EXPLAINED = 0.01
# A fit that leaves this share of its target explains a tenth of it, and is of no use.
LOST = 0.95

# How the samples' differences are read. Sizes are shares of a variable's spread.

# Differences of this order pass under a ten-thousandth of a signal with nine samples to a cycle.
ORDER = 10
# Thinning the samples by two makes a signal's differences 2¹⁰ times as large. An integrator's
# ripple grows by less than the first factor, and correlated noise by less than the second.
RIPPLE_GROWTH = 16.0
SHELF_GROWTH = 3.0
# What is larger than these is signal, and no ripple or correlated noise.
LARGEST_RIPPLE = 3e-3
LARGEST_SHELF = 0.15
# A residual is no noise if it is a polynomial of this degree in a variable or, in discrete time,
# follows from the values of so many steps before.
RICHER_DEGREE = 8
RICHER_PAST = 3

# What the source of the samples may have done.

# No one integrates so loosely that each step errs by more. Rougher samples are a sensor's.
LOOSEST = 3e-4
# Past that, an integrator's share in the roughness falls as this power, so that no bound jumps.
FADE = 6
# Step-size control can give a bias any shape, so this share of it may always hide.
ALWAYS_HIDDEN = 0.25
# A PDE solver's error is smooth along every axis, so this much residual needs no other sign.
SOLVER_TOLERANCE = 1e-6

# Selection.

# The chance that noise alone adds a term to an equation.
FALSE_ALARM = 0.01
# The χ² that one more factor or derivative in a term must gain.
PENALTY = 4.0
# Spurious terms absorb this times r^⅔ of the target, where r is the residual that noise does not
# explain: 30 r for an accurate integrator, whose error is nearly a sum of terms, 3 r for a coarse
# one, and less than r for an approximate model of measured data.
ABSORBED = 0.3
# Enough terms make up anything, so a kept term's substitutes must be this few.
MOST_SUBSTITUTES = 3
# They may leave this share of a term that is the whole equation, since nothing else confirms it.
CLOSE_ALONE = 0.3
