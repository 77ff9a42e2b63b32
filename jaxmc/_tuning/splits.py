"""The training and held-out parts that a search is scored on."""

from jax import Array

from jaxmc._observations import Observations, split
from jaxmc._observations.splitting import Split, check_folds, fold, shuffled_positions
from jaxmc._tuning.validation import check_held_out

# A larger share gives a less noisy loss, but of a fit that is less like the final one.
HELD_OUT_FRACTION = 0.2


def make_splits(
    key: Array,
    obs: Observations,
    validation: Observations | None,
    folds: int | None,
    fraction: float = HELD_OUT_FRACTION,
) -> list[Split]:
    if validation is not None:
        if folds is not None:
            raise ValueError("Give validation or folds, but not both.")
        check_held_out(obs, validation)
        return [(obs, validation)]
    if folds is not None:
        folds, positions = check_folds(folds, obs), shuffled_positions(key, obs)
        return [fold(obs, positions, index, folds) for index in range(folds)]
    train, held_out = split(key, obs, fraction)
    if not (train.count and held_out.count):
        raise ValueError(
            f"Holding out {fraction:g} of {obs.count} observations leaves one part "
            "empty. Tuning needs more observations, or another fraction."
        )
    return [(train, held_out)]
