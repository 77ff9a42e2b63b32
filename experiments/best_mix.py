"""The best mix, from uniform to skewed and from scarce to plentiful sampling.

The matrices are 80 x 80 of rank 2, with noise 0.3. The error is measured against the
noiseless matrix, on the unobserved cells that a second, like sample would reveal.
"""

import itertools

import instances
import jax
import numpy as np
from matplotlib import pyplot
from output import publish, save

import jaxmc

EXPONENTS, RATES, TRIALS = (0.0, 0.4, 0.8, 1.2), (0.125, 0.25, 0.5, 1, 2), 8


@jax.jit
@jax.vmap
def trial(noisy, wanted):
    train, test = jaxmc.observe(noisy), jaxmc.observe(wanted)
    free = jaxmc.Tuner(max_rank=28).run(train, test)
    plain = jaxmc.Tuner(fixed=("mix",), max_rank=28).run(train, test, {"mix": 0.0})
    return free.params.mix, 100 * (1 - free.loss / plain.loss)


def instance(seed, exponent, rate):
    truth, noisy = instances.noisy_counts(seed, (80, 80), 2, 0.3, exponent, rate)
    again = np.random.default_rng([seed, 1])
    wanted = instances.power_law_counts(again, truth.shape, exponent, rate) > 0
    return noisy, np.where(wanted & np.isnan(noisy), truth, np.nan)


if __name__ == "__main__":
    rows = []
    for exponent, rate in itertools.product(EXPONENTS, RATES):
        batch = np.stack([instance(seed, exponent, rate) for seed in range(TRIALS)], 1)
        mix, gain = np.mean(trial(*batch), axis=1)
        rows.append({"exponent": exponent, "rate": rate, "mix": mix, "gain %": gain})
    figure, axes = pyplot.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
    for exponent, part in publish("best_mix", rows).groupby("exponent"):
        for ax, column in zip(axes, ("mix", "gain %"), strict=True):
            ax.semilogx(part.rate, part[column], "o-", label=f"exponent {exponent}")
            ax.set_xticks(RATES, map(str, RATES))
            ax.minorticks_off()
    axes[0].set(xlabel="draws per cell", ylabel="best mix", ylim=(0, 1.05))
    axes[1].set(xlabel="draws per cell", ylabel="RMSE saved over mix 0 (%)")
    axes[0].legend()
    save("best_mix", figure)
