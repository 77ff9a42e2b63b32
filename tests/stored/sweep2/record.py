"""Two sweeps of format 2: a grid with every kind of axis, and an adaptive search.

Running this file at commit 7613b16 stored both. Do not run it again: the point is that
they are old.
"""

from pathlib import Path

from jaxmc import sweeps

HERE = Path(__file__).parent


def grid(folder, trials):
    return sweeps.run(
        20,
        1,
        [0.5, 8],
        method=["certificate", "rank"],
        sampler=["with-replacement", "bernoulli"],
        parameters={"decay": [0.0, 0.5]},
        trials=trials,
        folder=folder,
    )


def adaptive(folder):
    return sweeps.locate(20, 1, [0.5, 8], precision=0.3, folder=folder)


if __name__ == "__main__":
    grid(HERE / "grid", trials=2)
    adaptive(HERE / "adaptive")
