"""One learned weight for each row and column, against the family (λ, mix).

The matrices are 100 x 80 of rank 3, with noise 0.5 and power-law sampling. Adam
moves the 180 log weights down the validation loss, from the tuned family.
"""

import instances
import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib import pyplot
from output import publish, save

import jaxmc

TRIALS, STEPS = 8, 60


def trial(key, noisy):
    first, second = jax.random.split(key)
    rest, test = jaxmc.split(first, jaxmc.observe(noisy), 0.2)
    train, held_out = jaxmc.split(second, rest, 0.25)
    tuned = jaxmc.Tuner(max_rank=36).run(train, held_out)
    family = jaxmc.smoothed_weights(jaxmc.marginals(train), tuned.params.mix)
    optimiser = optax.adam(0.02)

    def loss(logs, init):
        weights = jax.tree.map(lambda w, log: w * jnp.exp(log), family, logs)
        sol = jaxmc.solve_penalized(
            train, tuned.params.lam, weights=weights, max_rank=36, init=init
        )
        return jaxmc.sigma_update(held_out, sol), sol

    def step(carry, _):
        logs, state, init = carry
        (value, sol), slope = jax.value_and_grad(loss, has_aux=True)(logs, init)
        updates, state = optimiser.update(slope, state)
        errors = jnp.stack([value, jaxmc.sigma_update(test, sol)])
        return (optax.apply_updates(logs, updates), state, sol), errors

    logs = jax.tree.map(jnp.zeros_like, family)
    start = (logs, optimiser.init(logs), tuned.solution)
    return jax.lax.scan(step, start, length=STEPS + 1)[1]


if __name__ == "__main__":
    data = [
        instances.noisy_counts(i, (100, 80), 3, 0.5, 0.8, 1)[1] for i in range(TRIALS)
    ]
    keys = jax.random.split(jax.random.key(0), TRIALS)
    errors = np.array(jax.jit(jax.vmap(trial))(keys, np.stack(data)))
    assert np.isfinite(errors).all()
    mean = errors.mean(axis=0)
    publish(
        "learned_weights",
        [
            {"step": i, "validation RMSE": mean[i, 0], "test RMSE": mean[i, 1]}
            for i in (0, 5, 10, 20, 40, STEPS)
        ],
    )
    figure, ax = pyplot.subplots(figsize=(5.5, 3.4), layout="constrained")
    for side, name in enumerate(("validation", "test")):
        change = 100 * (errors[:, :, side] / errors[:, :1, side] - 1)
        ax.plot(change.T, color=f"C{side}", alpha=0.2, linewidth=1)
        ax.plot(change.mean(axis=0), color=f"C{side}", label=name)
    ax.axhline(0, color="k", linestyle=":", label="tuned (λ, mix)")
    ax.set(xlabel="Adam step", ylabel="change in RMSE (%)")
    ax.legend()
    save("learned_weights", figure)
