"""Lemmas 2.2 and 2.3 by simulation: how many draws really learn the marginals?

The marginals are those of 200 x 200 with exponent 1.2, and α is ½.
"""

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib import pyplot
from output import publish, save

from jaxmc import sampling, theory

ALPHA, TRIALS = 0.5, 2000
LEVELS, DRAWS = (0.5, 0.2, 0.1, 0.05, 0.01), np.geomspace(1e4, 2e5, 16)
BOUNDS = {"Hoeffding": theory.hoeffding_samples, "Chernoff": theory.chernoff_samples}


@jax.jit
def failure_rates(p, draws):
    """The share of trials that break the one-sided and the two-sided promise."""

    def fails(key):
        found = sampling.stage_one(key, p, draws)
        excess = jnp.concatenate(found) / jnp.concatenate(p) - 1
        return jnp.stack([excess.max(), jnp.abs(excess).max()]) > ALPHA

    keys = jax.random.split(jax.random.key(0), TRIALS)
    return jax.lax.map(fails, keys, batch_size=50).mean(axis=0)


def rows(p, curves):
    for sides in (1, 2):
        for eps in LEVELS:
            row = {"sides": sides, "eps": eps}
            for name, bound in BOUNDS.items():
                row[name] = draws = float(bound(p, ALPHA, eps, two_sided=sides == 2))
                row[f"fails at {name}"] = float(failure_rates(p, draws)[sides - 1])
            falling = np.minimum.accumulate(curves[:, sides - 1])
            yield row | {"least": np.exp(np.interp(-eps, -falling, np.log(DRAWS)))}


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    p = sampling.power_law((200, 200), 1.2)
    curves = np.array([failure_rates(p, float(draws)) for draws in DRAWS])
    table = publish("lemmas", rows(p, curves))
    figure, axes = pyplot.subplots(1, 2, figsize=(9, 3.2), layout="constrained")
    for ax, (sides, part) in zip(axes, table.groupby("sides"), strict=True):
        ax.semilogx(DRAWS, curves[:, sides - 1], "k", label="observed")
        for name in BOUNDS:
            ax.plot(part[name], part.eps, "o-", label=f"ε that {name} promises")
        title = ("One-sided", "Two-sided")[sides - 1]
        ax.set(title=title, xlabel="draws m", ylabel="failure rate")
    ax.legend()
    save("lemmas", figure)
