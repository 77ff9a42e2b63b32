"""Recovery from Gaussian measurements of 40 x 40 matrices, against the theory."""

import numpy as np
import pandas as pd
from output import publish, save

import jaxmc
from jaxmc import plots, sweeps

SIZE, RANKS, TRIALS = 40, (4, 8), 12
# Measurements for each cell. They bracket both transitions.
RATES = np.r_[0.31:0.40:0.02, 0.53:0.62:0.02].round(2)

if __name__ == "__main__":
    trials = pd.concat(
        sweeps.run(SIZE, rank, rates, sampler="gaussian", trials=TRIALS)
        for rank, rates in zip(RANKS, np.split(RATES, 2), strict=True)
    )
    points = sweeps.transitions(trials)[["rank", "rate"]]
    theory = [float(jaxmc.theory.gaussian_threshold((SIZE, SIZE), r)) for r in RANKS]
    undecided = (~(trials.recovered | trials.failed)).groupby(trials["rank"]).sum()
    publish("gaussian_phases", points.assign(theory=theory, undecided=undecided.values))
    small = sweeps.run(
        16, range(1, 9), np.arange(1, 10) / 10, sampler="gaussian", trials=8
    )
    save("gaussian_phases", plots.phase_diagram(small))
