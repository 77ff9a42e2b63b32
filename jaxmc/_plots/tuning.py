"""The validation loss, and the tuner's path over it."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike
from matplotlib import pyplot, ticker
from matplotlib.figure import Figure

from jaxmc._numerics.arrays import as_float
from jaxmc._numerics.checks import concrete_real
from jaxmc._observations import Observations
from jaxmc._plots.panels import given_axes
from jaxmc._tuning.history import History
from jaxmc._tuning.validation import Params, validation_loss


def validation_surface(
    train: Observations,
    held_out: Observations,
    lams: ArrayLike | Sequence[float],
    mixes: ArrayLike | Sequence[float] = (0, 0.2, 0.4, 0.6, 0.8, 1),
    *,
    history: History | None = None,
    offsets: Any = None,
    ax: Any = None,
    **options: Any,
) -> Figure:
    """`validation_loss` over λ and the mix, with the way downhill at each point.

    It takes one warm-started solve and one gradient for each point of the grid.
    Points where the solver did not converge are left blank. With ``history``, the
    tuner's path is drawn too. ``options`` go to `validation_loss`.

    Example:
        >>> from jaxmc import plots
        >>> noise = jax.random.normal(jax.random.key(1), (24, 16))
        >>> split = jaxmc.split(jax.random.key(0), jaxmc.observe(1 + noise), 0.2)
        >>> plots.validation_surface(*split, [2, 4, 8], [0, 1]).axes[0].get_xlabel()
        'λ'
    """
    concrete_real("lams", lams)
    concrete_real("mixes", mixes)
    xs, ys = (np.unique(np.asarray(x, float)) for x in (lams, mixes))
    if min(xs.size, ys.size) < 2 or xs[0] <= 0:
        raise ValueError(
            "A surface needs two or more mixes, and two or more positive λs."
        )
    loss_and_gradient = jax.value_and_grad(validation_loss, has_aux=True)
    losses, gradients = np.zeros((ys.size, xs.size)), np.zeros((2, ys.size, xs.size))
    for i, mix in enumerate(ys):
        sol = None
        for j, lam in reversed(list(enumerate(xs))):
            ridge = None if offsets is None else as_float(offsets)
            params, settings = Params(lam, mix, ridge), {"tol": 1e-4} | options
            # A point that does not converge has a gradient of NaN, and is left blank.
            with jax.debug_nans(False):
                (loss, sol), gradient = loss_and_gradient(
                    params, train, held_out, init=sol, **settings
                )
            losses[i, j] = loss if sol.converged else np.nan
            gradients[:, i, j] = float(gradient.lam) * lam, gradient.mix

    ax = ax or pyplot.subplots(figsize=(7, 4.2), layout="constrained")[1]
    # Levels at quantiles resolve the loss near its minimum as well as far from it.
    levels = np.unique(np.nanquantile(losses, np.linspace(0, 1, 13) ** 1.5))
    if levels.size > 1:
        colours = pyplot.get_cmap("Blues")(np.linspace(0.7, 0.05, levels.size - 1))
        filled = ax.contourf(xs, ys, losses, levels, colors=colours)
        ax.figure.colorbar(filled, ax=ax, label="held-out loss", format="%.4g")
    # Steepest descent with both axes taken as of length 1.
    descent = -gradients * np.array([np.ptp(np.log(xs)), np.ptp(ys)])[:, None, None]
    length = np.hypot(*descent)
    descent /= np.where(length > 0, length, np.nan)
    ax.quiver(xs, ys, *descent, color="0.25", pivot="mid", scale=30, width=0.003)
    if history is not None:
        best = np.nanargmin(np.where(history.status == 0, history.loss, np.inf))
        path = {"color": "tab:orange", "clip_on": False}
        ax.plot(history.lam, history.mix, "o-", markersize=4, label="tuner", **path)
        ax.plot(history.lam[0], history.mix[0], "s", label="start", **path)
        path |= {"color": "tab:red", "markersize": 14}
        ax.plot(history.lam[best], history.mix[best], "*", label="best", **path)
        ax.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3, frameon=False)
    ax.set(xscale="log", xlabel="λ", ylabel="mix")
    return ax.figure


def tuning_history(history: History, *, ax: Any = None) -> Figure:
    """The loss and each parameter, evaluation by evaluation.

    A cross marks a solve that did not converge. There are four panels, and a fifth if
    there are offsets.

    Example:
        >>> from jaxmc import plots
        >>> noise = jax.random.normal(jax.random.key(1), (24, 16))
        >>> tuned = jaxmc.tune(jax.random.key(0), jaxmc.observe(1 + noise))
        >>> len(plots.tuning_history(tuned.history).axes)
        4
    """
    panels = {
        "held-out loss": history.loss,
        "λ": history.lam,
        "mix": history.mix,
        "rank": history.rank,
    }
    if history.offsets is not None:
        panels["offsets' penalty"] = history.offsets
    if ax is None:
        size = (2.6 * len(panels), 2.6)
        ax = pyplot.subplots(1, len(panels), figsize=size, layout="constrained")[1]
    axes = given_axes(ax, len(panels))
    numbers, failed = np.arange(1, len(history.loss) + 1), history.status != 0
    for ax, (name, values) in zip(axes, panels.items(), strict=True):
        lines = ax.plot(numbers, values, "o-", markersize=4)
        ax.plot(numbers[failed], values[failed], "x", color="tab:red", markersize=9)
        ax.set(title=name, xlabel="evaluation")
        ax.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
        if len(lines) == 2:
            ax.legend(lines, ["rows", "columns"])
    axes[1].set_yscale("log")
    axes[2].set_ylim(-0.05, 1.05)
    axes[3].yaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    return axes[0].figure
