"""Leveraged against uniform sampling, as the matrix grows more coherent.

The matrices are 100 x 100 of rank 2, with factors that decay as i^−decay. No weights.
"""

import numpy as np
from matplotlib import pyplot, ticker
from output import publish, save

from jaxmc import sweeps, theory

SIZE, RANK, DECAYS = 100, 2, [0, 0.25, 0.5, 0.75, 1]
SAMPLERS = {
    "uniform": "uniform",
    "leveraged": "two phases, with estimated scores",
    "true-leverage": "by the true scores",
}


def coherence(decay):
    matrices = (
        sweeps.instance(SIZE, RANK, 1, trial, parameters={"decay": decay})[0]
        for trial in range(40)
    )
    return np.median([theory.coherence(matrix, RANK) for matrix in matrices])


if __name__ == "__main__":
    options = {"sampler": list(SAMPLERS), "parameters": {"decay": DECAYS}}
    options |= {"weights": "uniform", "exponents": 0, "progress": True}
    points = sweeps.locate(SIZE, RANK, [0.04, 1], precision=0.05, **options).points
    points["coherence"] = points.decay.map({x: coherence(x) for x in DECAYS})
    columns = ["sampler", "decay", "coherence", "rate", "low", "high", "trials"]
    publish("leveraged_sampling", points[columns])
    figure, ax = pyplot.subplots(figsize=(5.5, 3.6), layout="constrained")
    for name, label in SAMPLERS.items():
        curve = points[points.sampler == name]
        ax.plot(curve.decay, curve.rate, "o-", markersize=4, label=label)
        ax.fill_between(curve.decay, curve.low, curve.high, alpha=0.2)
    freedom = RANK * (2 * SIZE - RANK) / SIZE**2
    ax.axhline(freedom, color="k", linestyle="--", label="degrees of freedom")
    ax.set(xlabel="decay of the factors", ylabel="cells revealed at 50% recovery")
    ax.set(xticks=DECAYS, ylim=(0, 1))
    ax.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    ax.legend(frameon=False)
    save("leveraged_sampling", figure)
