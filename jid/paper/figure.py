"""The panels of the paper's Figure 1. Each function draws on the axes that it is given last."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from jid.paper.cavity import CavityFlow, sampled
from jid.runtime.arrays import NumArray
from jid.samples.samples import Samples

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from skfem import Mesh

Picture = Callable[["Axes"], None]

_ACROSS = 3


def panels(pictures: Sequence[Picture], figure: "Figure") -> "Figure":
    across, down = min(len(pictures), _ACROSS), -(-len(pictures) // _ACROSS)
    figure.set_size_inches(4.2 * across, 3.6 * down)
    for place, picture in enumerate(pictures):
        ax = figure.add_subplot(down, across, place + 1)
        picture(ax)
        ax.set_title(chr(ord("A") + place), loc="left", fontweight="bold")
    return figure


def field(mesh: "Mesh", values: NumArray, title: str, ax: "Axes") -> None:
    reach = float(np.abs(values).max())
    image = ax.tripcolor(
        mesh.p[0],
        mesh.p[1],
        values,
        triangles=mesh.t.T,
        shading="gouraud",
        cmap="RdBu_r",
        vmin=-reach,
        vmax=reach,
    )
    ax.figure.colorbar(image, ax=ax)
    ax.set(title=title, aspect="equal", xlim=(0, 1), ylim=(0, 1))


def flow(solution: CavityFlow, ax: "Axes") -> None:
    x, y = np.meshgrid(*[np.linspace(0.002, 0.998, 80)] * 2)
    points = np.stack([x.ravel(), y.ravel()])
    u, v = (sampled(solution.velocity, part, points) for part in (solution.u, solution.v))
    u, v = u.reshape(x.shape), v.reshape(x.shape)
    ax.figure.colorbar(ax.pcolormesh(x, y, np.hypot(u, v), shading="gouraud"), ax=ax)
    ax.streamplot(x, y, u, v, color="white", linewidth=0.5, arrowsize=0.6)
    ax.set(title="Cavity: speed", aspect="equal", xlim=(0, 1), ylim=(0, 1))


def orbit(data: Samples, names: tuple[str, str], title: str, ax: "Axes") -> None:
    ax.plot(*(data.variables[name] for name in names), linewidth=0.5)
    ax.set(title=title, xlabel=names[0], ylabel=names[1])


def matrix(corner: np.ndarray, title: str, ax: "Axes") -> None:
    ax.figure.colorbar(ax.imshow(corner, cmap="RdBu_r"), ax=ax)
    ax.set(title=f"{title}: top left corner")
