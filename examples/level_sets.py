"""The zero sets of φ in Figure 2 of Boullé et al. (arXiv 2607.15832); writes level_sets.png."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jid

jax.config.update("jax_enable_x64", True)


def planar(f):
    G = [[jnp.cos(4 * f[0] ** 2), jnp.sin(2 * f[1] + 1)], [jnp.sin(2 * f[1]), jnp.cos(2 * f[0])]]
    return jid.LinearSystem(jnp.array(G))


def spatial(f):
    middle = jnp.sin(3 * f[0] ** 3) * jnp.cos(f[2] / 2) ** 2 * (3 - f[2])
    G = [[1 - 0.2 * f[2] ** 2, 2 * f[1], 0.0], [f[1], middle, 0.0], [0.0, 0.0, 1.0]]
    return jid.LinearSystem(jnp.array(G))


if __name__ == "__main__":
    figure, ends = plt.figure(figsize=(15, 4.5), layout="constrained"), (-2.0, 2.0)
    ax = jid.plot_phi(planar, ends, ends, resolution=301, ax=figure.add_subplot(1, 3, 1))
    ax.axvline(-0.3, color="black", linestyle=":")
    ax.set(title="A: a line meets the zero set in points", xlabel="$f_0$", ylabel="$f_1$")

    ax = figure.add_subplot(1, 3, 2, projection="3d")
    x, y = np.meshgrid(*[np.linspace(*ends, 201)] * 2)
    phi = jax.jit(jnp.vectorize(lambda *f: jid.phi(spatial(f))))
    for height in np.linspace(*ends, 41):
        colour = plt.get_cmap("viridis")((height + 2) / 4)
        ax.contour(x, y, phi(x, y, height), [0.0], offset=height, colors=[colour], linewidths=0.8)
    ax.set(title="B: the zero set", xlabel="$f_0$", ylabel="$f_1$", zlabel="$f_2$", zlim=ends)

    ax = figure.add_subplot(1, 3, 3)
    jid.plot_phi(spatial, ends, ends, lambda x, y: (x, y, 0.0), resolution=301, ax=ax)
    ax.set(title="B: the plane $f_2 = 0$ meets it in curves", xlabel="$f_0$", ylabel="$f_1$")
    figure.savefig("level_sets.png", dpi=110)
    print("Wrote level_sets.png")
