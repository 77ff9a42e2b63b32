"""A sweep over a whole grid, and a single instance of it."""

import itertools
import os
from collections.abc import Iterator, Mapping, Sequence

import jax
import numpy as np
import pandas as pd
from jax.typing import DTypeLike

from jaxmc._numerics.checks import static_count
from jaxmc._sweeps.batch import Batch, instances
from jaxmc._sweeps.grid import Parameters, Setting, Shape, check_size, make_grid
from jaxmc._sweeps.parts import Plugin, Value
from jaxmc._sweeps.runner import Execution, Runner
from jaxmc._sweeps.sizing import plan_chunk
from jaxmc._sweeps.traces import limit_traces
from jaxmc._sweeps.workers import working
from jaxmc.sampling import Sample

# Traces are freed only between runs of the workers, and each run ends with some idle.
_GROUPS_IN_A_RUN = 4


def run(
    size: int | Shape | list[int | Shape],
    ranks: int | Sequence[int],
    rates: float | Sequence[float],
    *,
    exponents: float | Sequence[float] = 1.2,
    weights: Plugin | Sequence[Plugin] = "empirical",
    trials: int = 40,
    method: Plugin | Sequence[Plugin] = "certificate",
    matrix: Plugin = "gaussian",
    sampler: Plugin | Sequence[Plugin] = "with-replacement",
    parameters: Parameters | None = None,
    seed: int = 0,
    folder: str | os.PathLike[str] | None = None,
    chunk: int | None = None,
    workers: int | None = None,
    progress: bool = False,
    dtype: DTypeLike | None = None,
) -> pd.DataFrame:
    """Run ``trials`` trials at each point of a grid, on every core.

    A plug-in is the name of a built-in, a named function, or ``{name: function}``.
    A function is compiled if JAX can trace it, with ``shape`` and ``rank`` static.
    Otherwise it is called for each trial with NumPy's arrays. All weightings and
    methods share their instances.

    Args:
        size: n, a tuple ``(n_rows, n_cols)``, or a list of either.
        ranks: Those of the planted matrix.
        rates: Draws, divided by the number of cells.
        exponents: Of the power law of the rows' and the columns' marginals.
        weights: Any of "uniform", "true", "empirical", "paper-smoothed" and
            ``weighting(sample) -> Weights``.
        method: Any of "certificate" (`certify_recovery`), "solve" (the paper's way),
            "bounded" (`solve_bounded`), "rank" (`solve_rank`), a `solver`, and
            ``trial(key, matrix, sample, weights, rank) -> dict`` of single numbers.
            A function may also name ``rate``.
        matrix: "gaussian", or ``matrix(key, shape, rank) -> array``.
        sampler: Any of "with-replacement", "bernoulli", "two-stage", "uniform",
            "leveraged", "true-leverage", "blocks", "gaussian" and
            ``sampler(key, matrix, rank, rate, exponent)``, which returns a boolean
            mask or a `jaxmc.sampling.Sample`.
        parameters: More axes, as ``{name: values}``. Each goes by keyword to the
            plug-ins that name it. Floats are traced; integers and strings are static.
            The built-ins take "noise", "decay", "draws", "uniform_share" and "block".
        seed: With the shape, the rank and a trial's number, it fixes that trial's keys.
        folder: Where results are kept as they come. A second call runs only the
            trials that are missing, and may change nothing but ``trials``.
        chunk: How many trials run in one call; by default it follows the size.
        workers: How many threads run chunks; by default one for each core or
            accelerator. Give 1 if your functions cannot run side by side.
        progress: Whether to show a progress bar.
        dtype: With "float32", "certificate" tries that first, and uses float64 only for
            the trials that its rounding leaves unproved. This is the default where
            float64 is slow or absent, and "float64" elsewhere. Instances and other
            methods are always in float64.

    Returns:
        One row for each trial, weighting and method, with the settings in ``attrs``.

    Example:
        >>> trials = jaxmc.sweeps.run(20, 1, [0.5, 8], trials=8)
        >>> len(trials), bool((trials.recovered | trials.failed).all())
        (16, True)
    """
    grid = make_grid(
        size,
        ranks,
        rates,
        exponents=exponents,
        seed=seed,
        parameters=parameters,
        matrix=matrix,
        sampler=sampler,
        weights=weights,
        method=method,
    )
    numbers = range(static_count("trials", trials))
    total = len(numbers) * len(grid.rates) * grid.curves()
    execution = Execution(folder, chunk, workers, progress, dtype)
    with Runner(grid, total, execution, is_adaptive=False) as runner:

        def in_turns(group: list[Setting]) -> Iterator[Batch]:
            """Interleave the settings' batches, so that an unfinished sweep is even."""
            queues = [
                runner.batches(x, grid.rivals(), grid.rates, numbers) for x in group
            ]
            turns = itertools.zip_longest(*queues)
            return filter(None, itertools.chain.from_iterable(turns))

        groups = grid.groups()
        for first in range(0, len(groups), _GROUPS_IN_A_RUN):
            batches = map(in_turns, groups[first : first + _GROUPS_IN_A_RUN])
            runner.run(itertools.chain.from_iterable(batches))
    return runner.table(row for row in runner.rows.values() if row["trial"] in numbers)


def instance(
    size: int | Shape,
    rank: int,
    rate: float,
    trial: int = 0,
    *,
    exponent: float = 1.2,
    matrix: Plugin = "gaussian",
    sampler: Plugin = "with-replacement",
    parameters: Mapping[str, Value] | None = None,
    seed: int = 0,
) -> tuple[np.ndarray, Sample]:
    """The matrix and the sample of one trial of `run`, as NumPy arrays.

    ``parameters`` holds one value of each that the matrix or the sampler takes.

    Example:
        >>> matrix, sample = jaxmc.sweeps.instance(20, 1, 0.5, trial=3)
        >>> trials = jaxmc.sweeps.run(20, 1, [0.5, 8], trials=8)
        >>> bool(sample.observed.mean() == trials.revealed[3])
        True
    """
    grid = make_grid(
        size,
        rank,
        rate,
        exponents=exponent,
        seed=seed,
        parameters=parameters,
        matrix=matrix,
        sampler=sampler,
    )
    if grid.curves() * len(grid.rates) > 1:
        raise ValueError("An instance takes one value of each setting, not a list.")
    (setting,), number = grid.settings(), static_count("trial", trial, least=0)
    chunk = plan_chunk(grid, setting.shape, None, workers=1)
    check_size(grid, 1)
    batch = Batch(setting, [], grid.rates, range(number, number + 1), chunk)
    limit_traces()
    # On a worker, so that it is drawn under the same settings as in a sweep.
    with working(iter([batch]), lambda x, _: [[instances(grid, x)]], 1) as collect:
        made = collect(None)
    if made.error is not None:
        raise made.error
    ((_, matrices, (sample,)),) = made.results
    return jax.tree.map(lambda x: np.array(np.asarray(x)[0]), (matrices, sample))
