"""Three weightings and solve_rank, against the degrees of freedom.

The matrices are 60 x 60, and the exponent is 0.8. The learned weights are a rule in the
empirical marginals. It is fitted to the recovery margin of instances of another seed.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from matplotlib import pyplot
from output import publish, save

import jaxmc
from jaxmc import plots, sweeps

SIZE, RANKS, EXPONENT, TRIALS = 60, [1, 2, 4, 6], 0.8, 24
RATES = [0.03, 0.06, 0.125, 0.25, 0.35, 0.5, 0.7, 1, 1.4, 2, 2.8, 4]
# The training instances lie just above the transition of the empirical weights.
TRAINING = {"rank": 4, "rate": 1.4, "exponent": EXPONENT, "seed": 1}
FILLED = "r cells in every line, in half of the trials"
TITLES = {"none": "solve_rank"} | {
    name: f"{name} weights" for name in ("uniform", "empirical", "learned")
}


def rule(coefficients, p):
    """log R_i is a quadratic in log(n p_i). The empirical weights are (½, 0)."""
    logs = (jnp.log(jnp.maximum(len(side) * side, 1e-3)) for side in p)
    return jaxmc.Weights(
        *(jnp.exp(coefficients[0] * x + coefficients[1] * x**2) for x in logs)
    )


@jax.jit
@jax.value_and_grad
def margin(coefficients, matrix, sample):
    weights, rank = rule(coefficients, sample.empirical), TRAINING["rank"]
    return jaxmc.recovery_margin(matrix, sample.observed, weights=weights, rank=rank)


def learn(count=24, steps=60):
    coefficients, adam = jnp.array([0.5, 0]), optax.adam(0.03)
    cases = [sweeps.instance(SIZE, trial=k, **TRAINING) for k in range(count)]
    cases = [case for case in cases if np.isfinite(margin(coefficients, *case)[0])]
    state = adam.init(coefficients)
    for step in range(steps):
        margins, gradients = zip(
            *(margin(coefficients, *x) for x in cases), strict=True
        )
        if step in (0, steps - 1):
            print(f"coefficients {coefficients}, mean margin {np.mean(margins):.3f}")
        change, state = adam.update(-np.mean(gradients, axis=0), state)
        coefficients += change
    return coefficients


def filled_lines(key, matrix, sample, weights, rank):
    """With fewer cells than the rank in one line, the cells cannot determine M."""
    least = jnp.minimum(*(sample.observed.sum(axis).min() for axis in (0, 1)))
    return {"recovered": least >= rank}


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    coefficients = learn()

    def learned(sample):
        return rule(coefficients, sample.empirical)

    options = {"weights": ["uniform", "empirical", learned], "exponents": EXPONENT}
    options |= {"method": ["certificate", "rank"], "trials": TRIALS, "progress": True}
    summary = sweeps.summarize(sweeps.run(SIZE, RANKS, RATES, **options))
    print(f"{summary.undecided.sum()} of {summary.trials.sum()} trials are undecided.")
    options |= {"method": filled_lines, "weights": "uniform"}
    lines = sweeps.transitions(sweeps.run(SIZE, RANKS, RATES, **options))
    found = pd.concat([sweeps.transitions(summary), lines.assign(weights="none")])
    freedom = found["rank"] * (2 * SIZE - found["rank"])
    found["cells per degree of freedom"] = found.revealed * SIZE**2 / freedom
    publish("phase_diagram", found.drop(columns=["n_rows", "n_cols", "sampler"]))
    figure, axes = pyplot.subplots(2, 2, figsize=(8, 6), layout="constrained")
    order = ["uniform", "empirical", "learned", "none"]
    places = dict(zip(order, axes.flat, strict=True))
    plots.phase_diagram(summary, ax=[places[name] for name in sorted(places)])
    for name, ax in places.items():
        ax.set_title(TITLES[name], fontsize="medium")
        ax.plot(lines.rate, lines["rank"], ":", color="tab:red", label=FILLED)
    places["empirical"].get_legend().remove()
    entries = ax.get_legend_handles_labels()
    figure.legend(*entries, loc="outside upper center", ncols=3, frameon=False)
    save("phase_diagram", figure)
