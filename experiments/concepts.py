"""The pictures of docs/concepts.md: low rank, weights, and λ with the gap.

The matrices are 60 x 40 of rank 2.
"""

import jax
import numpy as np
from matplotlib import pyplot
from output import publish, save

import jaxmc
from jaxmc import sampling

SHAPE, NOISE, EXPONENT, DRAWS = (60, 40), 1.0, 1.0, 2400
COLOURS = pyplot.get_cmap("RdBu_r").with_extremes(bad="0.35")


def panels(count):
    return pyplot.subplots(1, count, figsize=(10, 3.3), layout="constrained")


def show(ax, matrix, title, limit):
    image = ax.imshow(matrix, COLOURS, vmin=-limit, vmax=limit, aspect="auto")
    ax.set(title=title, xticks=[], yticks=[])
    return image


def planted(rng):
    return rng.normal(size=(SHAPE[0], 2)) @ rng.normal(size=(2, SHAPE[1]))


def relative_error(sol, truth):
    assert sol.converged, sol.message
    return np.linalg.norm(sol.to_dense() - truth) / np.linalg.norm(truth)


def low_rank(rng):
    # Smooth factors only let the eye see the structure. The solver ignores the order.
    i, j = (np.linspace(0, 1, n) for n in SHAPE)
    truth = np.outer(np.sin(7 * i), np.cos(5 * j)) + np.outer(np.cos(11 * i), 1 - 2 * j)
    seen = rng.random(SHAPE) < 0.35
    sol = jaxmc.solve_exact(jaxmc.observe(truth, seen))
    figure, axes = panels(4)
    show(axes[0], truth, "a matrix of rank 2", 2)
    show(axes[1], np.where(seen, truth, np.nan), f"{seen.mean():.0%} observed", 2)
    show(axes[2], sol.to_dense(), "completed", 2)
    fills = {"zeros in the holes": truth * seen, "completed": sol.to_dense()}
    for name, matrix in fills.items():
        values = np.linalg.svd(matrix, compute_uv=False)
        label = f"{name}\n(sum {values.sum():.0f})"
        axes[3].plot(np.arange(len(values)) + 1, values, ".-", label=label)
    axes[3].set(title="singular values", xlabel="largest to smallest")
    axes[3].legend()
    save("concepts_low_rank", figure)
    return {"low rank: relative error": relative_error(sol, truth)}


def weights(rng):
    truth, p = planted(rng), sampling.power_law(SHAPE, EXPONENT)
    counts = sampling.draw_counts(jax.random.key(0), p, DRAWS)
    seen = np.asarray(counts) > 0
    figure, axes = panels(3)
    show(axes[0], np.where(seen, truth, np.nan), f"{seen.mean():.0%} observed", 4)
    errors = {}
    for ax, mix in zip(axes[1:], (0, 1), strict=True):
        weighting = jaxmc.smoothed_weights(jaxmc.marginals(counts), mix)
        sol = jaxmc.solve_exact(jaxmc.observe(truth, seen), weights=weighting)
        error = errors[f"mix {mix}: relative error"] = relative_error(sol, truth)
        title = f"error {'with' if mix else 'without'} weights: {error:.1%}"
        image = show(ax, sol.to_dense() - truth, title, 1)
    figure.colorbar(image, ax=axes[2], extend="both")
    save("concepts_weights", figure)
    return errors


def penalty(rng):
    data, seen = planted(rng) + NOISE * rng.normal(size=SHAPE), rng.random(SHAPE) < 0.5
    obs, unseen = jaxmc.observe(data, seen), jaxmc.observe(data, ~seen)
    lams = float(jaxmc.lambda_max(obs)) * np.geomspace(0.02, 1.5, 30)
    path = [jaxmc.solve_penalized(obs, lam) for lam in lams]
    fitted, hidden = ([jaxmc.sigma_update(x, s) for s in path] for x in (obs, unseen))
    best = lams[np.argmin(hidden)]

    figure, axes = panels(3)
    axes[0].semilogx(lams, hidden, label="holes")
    axes[0].semilogx(lams, fitted, label="observed")
    axes[0].axhline(NOISE, color="k", linestyle="--", label="noise level")
    axes[0].set(xlabel="λ", ylabel="RMSE")
    axes[1].semilogx(lams, [sol.rank for sol in path], drawstyle="steps-mid")
    axes[1].set(xlabel="λ", ylabel="rank of the estimate")
    axes[0].axvline(best, color="k", linestyle=":")
    axes[1].axvline(best, color="k", linestyle=":", label="the best λ")

    optimum = jaxmc.solve_penalized(obs, best, tol=1e-12).objective
    steps = range(5, 35, 5)
    early = [jaxmc.solve_penalized(obs, best, tol=1e-12, max_steps=n) for n in steps]
    excess = [1 - optimum / sol.objective for sol in early]
    axes[2].semilogy(steps, [sol.gap for sol in early], "o-", label="the gap")
    axes[2].semilogy(steps, excess, "o-", label="the true excess")
    axes[2].set(xlabel="solver steps", ylabel="share of the objective")
    for ax in axes:
        ax.legend()
    save("concepts_penalty", figure)
    return {"best lam": best, "rank there": int(path[np.argmin(hidden)].rank)}


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    found = {}
    for picture in (low_rank, weights, penalty):
        found |= picture(np.random.default_rng(0))
    publish("concepts", [{"figure": k, "value": float(x)} for k, x in found.items()])
