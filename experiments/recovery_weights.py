"""Whether weights learned for recovery beat Jo's on fresh instances.

The rule is that of `phase_diagram`, learned at 60 x 60 and rank 4 with exponent 0.8. It
is tried there, and at sizes, ranks and exponents that it has not seen. The last
column is for `solve_bounded` under noise of 1%, at twice the 50% point of Jo's weights.
"""

import jax
from output import publish
from phase_diagram import learn, rule

from jaxmc import sweeps

# The size, the rank and the exponent.
SETTINGS = (60, 4, 0.8), (120, 8, 0.8), (100, 4, 1.2), (100, 4, 0.3)

if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    coefficients, rows = learn(), []

    def learned(sample):
        return rule(coefficients, sample.empirical)

    for size, rank, exponent in SETTINGS:
        options = {"weights": ["empirical", learned], "exponents": exponent}
        found = sweeps.locate(
            size, rank, [0.1, 8], precision=0.025, trials=4000, **options
        )
        jo, ours = (
            found.points.set_index("weights").loc[["empirical", "learned"]].itertuples()
        )
        row = {"size": size, "rank": rank, "exponent": exponent}
        for name, point in (("Jo's", jo), ("learned", ours)):
            row |= {
                name: point.rate,
                f"{name}, low": point.low,
                f"{name}, high": point.high,
            }
        options |= {"method": "bounded", "parameters": {"noise": [0.01]}, "trials": 6}
        noisy = sweeps.run(size, rank, 2 * jo.rate, **options)
        errors = noisy.groupby("weights").error.median()
        row["ratio"] = ours.rate / jo.rate
        rows.append(row | {"ratio of noisy errors": errors.learned / errors.empirical})
    publish("recovery_weights", rows)
