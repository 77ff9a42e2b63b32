"""A coherent matrix, under sampling that does and does not follow its leverage scores.

The matrices are 100 x 100 of rank 2, with factors that decay as i^−0.7. No weights.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from output import publish, save

from jaxmc import plots, sampling, sweeps, theory

RATES = np.geomspace(0.1, 1.6, 13)


def decaying(key, shape, rank):
    return sampling.planted(key, shape, rank, decay=0.7)


def trials(name, arrange):
    def by_scores(key, matrix, rank, rate, exponent):
        mu, nu = theory.leverage_scores(matrix, rank)
        return sampling.bernoulli(key, arrange(mu[:, None] + nu), rate * matrix.size)

    options = {"weights": "uniform", "matrix": decaying, "sampler": by_scores}
    # The plots draw a curve for each value of this column.
    return sweeps.run(100, 2, RATES, exponents=0, **options).assign(weights=name)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)
    ways = {"by leverage": jnp.asarray, "evenly": jnp.ones_like, "reversed": jnp.flip}
    summary = sweeps.summarize(pd.concat([trials(*way) for way in ways.items()]))
    found = sweeps.transitions(summary).rename(columns={"weights": "sampling"})
    publish("coherent", found[["sampling", "revealed"]])
    figure = plots.recovery_curves(summary, x="revealed")
    figure.axes[0].set_title("")
    save("coherent", figure)
