"""Write two runs of a driven spring as a logger might export them, for docs/tutorial.md."""

from pathlib import Path

import numpy as np
from scipy.integrate import solve_ivp


def write(name, slow, fast):
    def drive(t):
        return np.sin(slow * t) + 0.8 * np.sin(fast * t + 1)

    def spring(t, state):
        x, v = state
        return [v, 1.5 * drive(t) - 0.3 * v - 4 * x - 2 * x**3]

    t = 0.02 * np.arange(3_000) + random.uniform(0, 0.005, 3_000)
    t = t[(t < 21) | (t > 24)]
    x = solve_ivp(spring, (0, 60), [1, 0], t_eval=t, rtol=1e-9, atol=1e-9).y[0]
    x += 0.005 * random.normal(size=len(t))
    cells = [f"{value:.4f}" if random.random() > 0.03 else "" for value in x]
    rows = [f"{a:.5f};{b};{c:.5f};" for a, b, c in zip(t, cells, drive(t), strict=True)]
    lines = ["Spring rig, run 7", "", "Time (s);x (m);Drive (V);", *rows]
    Path(name).write_text("\n".join(lines).replace(".", ","))
    print(f"Wrote {name}, with {len(rows):,} rows")


random = np.random.default_rng(0)
write("bench.csv", 1.3, 2.9)
write("check.csv", 0.6, 2.1)
