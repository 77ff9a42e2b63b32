"""The validation surface of one unevenly sampled matrix, and the tuner's path."""

import instances
import jax
import numpy as np
from output import save

import jaxmc
from jaxmc import plots

if __name__ == "__main__":
    key = jax.random.key(0)
    obs = jaxmc.observe(instances.noisy_counts(0, (100, 60), 3, 0.5, 0.8, 1)[1])
    train, held_out = jaxmc.split(key, obs, 0.2)
    start = {"lam": 12.0, "mix": 0.1}
    history = jaxmc.tune(key, train, validation=held_out, start=start).history
    lams = np.geomspace(0.4, 16, 12)
    save("surface", plots.validation_surface(train, held_out, lams, history=history))
    save("history", plots.tuning_history(history))
