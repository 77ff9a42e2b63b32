"""Lines of an ordered side at times that the fit did not have."""

import numpy as np
import pandas as pd

from jaxmc._methods.axes import FittedAxis, joined, make_axis
from jaxmc._methods.convex.priors import OrderPrior

# The known lines that a new one is kriged from. More matter only under much noise.
_NEIGHBOURS = 48
# New lines that are solved at once: memory, for fewer Python calls.
_CHUNK = 1024


def with_times(side: FittedAxis, order: OrderPrior, wanted: pd.Index) -> FittedAxis:
    """Return the side with a line at its end for each new id that is a time.

    A line's factors are its own part, of variance 1, plus a smooth one that neighbours
    share. A new line gets the expectation of the second.
    """
    ids, timeline = wanted[~wanted.isin(side.ids)].unique(), order.timeline
    if ids.empty or len(known := np.flatnonzero(side.counts > 0)) < 2:
        return side
    times, known_times = timeline.times(ids), timeline.times(side.ids)[known]
    ids, times = ids[np.isfinite(times)], times[np.isfinite(times)]
    if ids.empty or not np.isfinite(known_times).all():
        return side
    known, known_times = known[np.argsort(known_times)], np.sort(known_times)
    places = timeline.places(side.ids)[known]
    outside = times - np.clip(times, known_times[0], known_times[-1])
    new_places = (np.interp(times, known_times, places) + outside).round()
    all_lines = np.column_stack([side.factors, side.offsets])
    lines, unknown = all_lines[known] - all_lines[-1], all_lines[-1]
    size = int(places.max()) + 1
    covariances = np.fft.irfft(order.amplitudes(size) ** 2, 2 * size)

    def covariance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return covariances[np.minimum(np.abs(a - b), size).astype(int)]

    def kriged(at: np.ndarray) -> np.ndarray:
        count = min(_NEIGHBOURS, len(known))
        first = np.clip(np.searchsorted(places, at) - count // 2, 0, len(known) - count)
        near = first[:, None] + np.arange(count)
        among = covariance(places[near][:, None], places[near][..., None])
        across = covariance(places[near], at[:, None])[..., None]
        weights = np.linalg.solve(among + np.eye(count), across)
        return (weights.mT @ lines[near])[:, 0]

    parts = np.array_split(new_places, len(ids) // _CHUNK + 1)
    found = np.concatenate([*map(kriged, parts)])
    # Another spelling of a known time is that line.
    same = np.minimum(np.searchsorted(known_times, times), len(known) - 1)
    is_same = known_times[same] == times
    found = np.vstack([np.where(is_same[:, None], lines[same], found), 0 * unknown])
    counts = is_same * side.counts[known][same]
    new = make_axis(ids, found + unknown, counts, np.zeros(len(ids), int))
    return joined(side, np.arange(len(side.ids)), new)
