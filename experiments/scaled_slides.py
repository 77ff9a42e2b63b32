"""The best λ against the noise σ, for plain and scaled completion (Zhang, 2018).

The matrices are 60 x 60 of rank 3, half observed. The best λ is the one with the
least error against the noiseless matrix, and the tuner finds it.
"""

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib import pyplot
from output import publish, save

import jaxmc

SIGMAS, TRIALS = np.geomspace(0.025, 1, 6), 16


def trial(key, sigma):
    keys = jax.random.split(key, 4)
    left, right = jax.random.normal(keys[0], (2, 60, 3))
    truth = left @ right.T / 3**0.5
    noisy = truth + sigma * jax.random.normal(keys[1], truth.shape)
    obs = jaxmc.observe(noisy, jax.random.bernoulli(keys[2], 0.5, truth.shape))
    plain, scaled = (
        jaxmc.Tuner(scaled=scaled, fixed=("mix",), max_rank=28).run(
            obs, jaxmc.observe(truth), {"mix": 0.0}
        )
        for scaled in (False, True)
    )
    noise_free = jaxmc.noise_free_lambda(keys[3], obs)
    lams = jnp.stack([noise_free, 0.8 * noise_free, scaled.params.lam])
    sigmas = jaxmc.lambda_path(obs, lams, scaled=True, tol=1e-4, max_rank=28).sigma
    return {
        "plain lam": plain.params.lam,
        "scaled lam": scaled.params.lam,
        "noise-free lam": noise_free,
        "sigma at noise-free": sigmas[0],
        "sigma at 0.8 of it": sigmas[1],
        "sigma at best": sigmas[2],
    }


def draw(table):
    figure, axes = pyplot.subplots(1, 3, figsize=(11, 3.4), layout="constrained")
    plain, scaled, noise = axes
    slope = np.polyfit(np.log(SIGMAS), np.log(table["plain lam"]), 1)[0]
    spread = table["scaled lam"].max() / table["scaled lam"].min()
    plain.loglog(SIGMAS, table["plain lam"], "o-")
    plain.set(title=f"Plain: slope {slope:.2f}", ylabel="best λ")
    scaled.semilogx(SIGMAS, table["scaled lam"], "o-", label="best")
    scaled.semilogx(SIGMAS, table["noise-free lam"], "k:", label="noise-free λ")
    scaled.set(title=f"Scaled: within a factor of {spread:.2f}", ylabel="λ", ylim=0)
    for name in ("noise-free", "0.8 of it", "best"):
        noise.loglog(SIGMAS, table[f"sigma at {name}"], "o-", label=f"λ: {name}")
    noise.loglog(SIGMAS, SIGMAS, "k:", label="σ")
    noise.set(title="The noise estimate", ylabel="estimated σ")
    for ax in axes:
        ax.set_xlabel("σ")
    scaled.legend()
    noise.legend()
    return figure


if __name__ == "__main__":
    trials = jax.jit(jax.vmap(trial, (0, None)))
    keys = jax.random.split(jax.random.key(0), TRIALS)
    rows = [{"sigma": s} | jax.tree.map(np.median, trials(keys, s)) for s in SIGMAS]
    save("scaled_slides", draw(publish("scaled_slides", rows)))
