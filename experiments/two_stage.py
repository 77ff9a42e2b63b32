"""The cells that recovery needs, as the first stage of sampling grows.

The matrices are 100 x 100 of rank 2, and the exponent is 0.8. The learned weights have
a mix of 0.99, since a short first stage misses rows that the second reveals.
"""

import jax
import numpy as np
from matplotlib import pyplot
from output import publish, save

import jaxmc
from jaxmc import sampling, sweeps

SIZE, RANK, EXPONENT = 100, 2, 0.8
RATES, DRAWS = np.geomspace(0.15, 1.2, 10), (1e2, 3e2, 1e3, 3e3, 1e4, 1e6, 1e10)


def learned(sample):
    return jaxmc.smoothed_weights(sample.empirical, 0.99)


def revealed_at_transition(draws, weights):
    def two_stage(key, matrix, rank, rate, exponent):
        p = sampling.power_law(matrix.shape, exponent)
        return sampling.two_stage(key, p, draws, rate * matrix.size)

    options = {"exponents": EXPONENT, "weights": weights, "sampler": two_stage}
    found = sweeps.transitions(sweeps.run(SIZE, RANK, RATES, trials=40, **options))
    return 100 * found.revealed[0]


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)
    fixed = {name: revealed_at_transition(1, name) for name in ("uniform", "true")}
    rows = [{"draws": m, "learned": revealed_at_transition(m, learned)} for m in DRAWS]
    table = publish("two_stage", [row | fixed for row in rows])
    figure, ax = pyplot.subplots(figsize=(5.5, 3.4), layout="constrained")
    for name, style in (("learned", "o-"), ("true", "k:"), ("uniform", "k--")):
        ax.semilogx(table.draws, table[name], style, label=f"{name} weights")
    p = sampling.power_law((SIZE, SIZE), EXPONENT)
    needed = jaxmc.theory.plan(p, RANK).hoeffding
    ax.axvline(needed, color="C1", label="draws that the theorem asks for")
    ax.set(xlabel="draws in stage one", ylabel="cells revealed at 50% recovery (%)")
    ax.legend()
    save("two_stage", figure)
