"""The cost of a gradient, and the tuner against a grid and against Optuna."""

import functools
import time

import instances
import jax
import movielens
import numpy as np
import optuna
from output import publish
from threadpoolctl import threadpool_limits
from timing import compiled_for, seconds, warm_seconds

import jaxmc

KEY, TOL = jax.random.key(0), 1e-4
# Optuna's time is a lower bound if it has not reached our loss by then.
MAX_TRIALS = 60


def training_ratings():
    return jaxmc.observe_entries(*movielens.entries(movielens.train_and_test()[0]))


def validation_losses():
    """The name of each, its function, and the arguments at which it is timed."""

    def loss(params, split, **options):
        return jaxmc.validation_loss(params, *split, **options)[0]

    square = jaxmc.observe(instances.noisy_square())
    for work, obs, params, tol, cap in (
        ("1000 x 1000", square, jaxmc.Params(15.0, 0.5), 1e-6, 20),
        ("MovieLens", training_ratings(), jaxmc.Params(7.0, 0.25, 5.0), TOL, 60),
    ):
        arguments = (params, jaxmc.split(KEY, obs, 0.2))
        yield work, functools.partial(loss, tol=tol, max_rank=cap), arguments


def gradient_cost(work, loss, arguments):
    value, both = jax.jit(loss), jax.jit(jax.value_and_grad(loss))
    solve, _, _ = warm_seconds(lambda: value(*arguments), 3)
    total, compiling, (_, slope) = warm_seconds(lambda: both(*arguments), 3)
    assert np.isfinite(slope.lam)
    times = {"solve": solve, "value and gradient": total, "compile": compiling}
    return {"work": work, **times, "ratio": total / solve}


class Surface:
    """The validation loss over λ / λ_max and the mix, solved with warm starts."""

    def __init__(self, obs, least, offsets, caps, is_compiled=False):
        self.train, self.held_out = jaxmc.split(KEY, obs, 0.2)
        self.solved = compiled_for(self.train) if is_compiled else self.train
        self.least, self.offsets, self.caps, self.last = least, offsets, caps, None
        weights = jaxmc.smoothed_weights(jaxmc.marginals(self.train), 0.5)
        self.unit = float(
            jaxmc.lambda_max(self.train, weights=weights, offsets=offsets)
        )

    def __call__(self, share, mix):
        """The narrowest cap is tried first, as in the tuner. The last may bind."""
        params = jaxmc.Params(float(share * self.unit), float(mix), self.offsets)
        rank = 0 if self.last is None else int(self.last.rank)
        for cap in (cap for cap in self.caps if cap > rank or cap == self.caps[-1]):
            loss, self.last = jaxmc.validation_loss(
                params,
                self.solved,
                self.held_out,
                tol=TOL,
                max_rank=cap,
                max_steps=150,
                init=self.last,
            )
            if int(self.last.status) != jaxmc.Status.RANK_CAPPED:
                break
        return float(loss)

    def tune(self, **options):
        return jaxmc.tune(
            KEY,
            self.train,
            validation=self.held_out,
            offsets=self.offsets,
            tol=TOL,
            **options,
        )

    def grid(self):
        """The least loss of 15 x 7 points, visited back and forth."""
        shares, self.last = np.geomspace(1, self.least, 15), None
        return min(
            self(share, mix)
            for i, mix in enumerate(np.linspace(0, 1, 7))
            for share in shares[:: (-1) ** i]
        )

    def optuna(self, target, seed):
        study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
        start, self.last = time.perf_counter(), None
        for _ in range(MAX_TRIALS):
            trial = study.ask()
            share = trial.suggest_float("share", self.least, 1, log=True)
            study.tell(trial, self(share, trial.suggest_float("mix", 0, 1)))
            if study.best_value <= target:
                break
        return time.perf_counter() - start


def race(work, surface, with_optuna):
    warm, compiling, tuned = warm_seconds(surface.tune, 1)
    surface(surface.least, 0.5)  # compiles every cap
    grid_time, best = seconds(surface.grid)
    row = {"work": work, "fits": len(tuned.history.loss), "seconds": warm}
    row |= {"compile": compiling, "grid / ours": grid_time / warm}
    if with_optuna:
        # Within the solver's own tolerance, two losses are the same.
        times = [surface.optuna(tuned.loss * (1 + TOL), seed) for seed in range(5)]
        row["Optuna / ours"] = np.median(times) / warm
    row["% above grid"] = 100 * (tuned.loss / best - 1)
    for factor in (100, 0.01):
        far = surface.tune(start={"lam": factor * tuned.lam})
        row[f"from {factor} x"] = 100 * (far.loss / best - 1)
    print(row, flush=True)
    return row


def main():
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    publish("benchmark_gradient", [gradient_cost(*x) for x in validation_losses()])
    ratings = training_ratings()
    # The tuner limits BLAS to one thread, so its rivals get the same.
    with threadpool_limits(1, "blas"):
        rows = [
            race(
                f"synthetic {i}",
                Surface(jaxmc.observe(m), 1 / 200, None, (20, 60)),
                True,
            )
            for i, m in enumerate(instances.tuning_problems())
        ]
        single = ratings.with_values(np.asarray(ratings.values, np.float32))
        # So many solves of this size repay their compilation.
        surface = Surface(single, 1 / 3, 5.0, (60,), is_compiled=True)
        rows.append(race("MovieLens", surface, False))
    publish("benchmark_tuning", rows)
