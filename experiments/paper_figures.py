"""Figures 1 to 6 of Jo's paper, at full size: 24,000 certified trials.

The trials are kept in build/paper, so the script resumes where it was stopped.
"""

from matplotlib import pyplot
from output import publish, save

from jaxmc import plots, sweeps

SIZE, RANKS = 500, [5, 10, 15, 20, 25]
RATES = [0.35, 0.5, 0.7, 1, 1.4, 2, 2.8, 4, 5.6, 8, 11, 16]
WEIGHTS = ["uniform", "true", "empirical", "paper-smoothed"]

if __name__ == "__main__":
    options = {"weights": WEIGHTS, "folder": "build/paper", "progress": True}
    trials = sweeps.run(SIZE, RANKS, RATES, trials=100, **options)
    summary = publish("paper_summary", sweeps.summarize(trials))
    publish("paper_transitions", sweeps.transitions(summary))
    save("paper_curves", plots.recovery_curves(summary))
    save("paper_phases", plots.phase_diagram(summary))
    revealed = 100 * trials.groupby("rate").revealed.mean()
    figure, ax = pyplot.subplots(figsize=(5, 3), layout="constrained")
    ax.plot(revealed, "o-")
    ax.set(xlabel="draws per cell", ylabel="cells revealed (%)", ylim=(0, None))
    save("paper_revealed", figure)
