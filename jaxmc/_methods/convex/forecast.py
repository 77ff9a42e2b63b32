"""Lines of an ordered side at times that the fit did not have."""

import numpy as np
import pandas as pd

from jaxmc._methods.axes import FittedAxis, joined, make_axis
from jaxmc._methods.convex.priors import OrderPrior

# New lines are kriged from a window of this many known ones, which moves by quarters.
# A wider one would see more seasons, at the cube of its width.
_WINDOW = 1024
# New lines whose covariances are held at once: memory, for fewer Python calls.
_CHUNK = 4096
# In steps. All times that are further off get the same estimate and interval.
_FAR = 10**9


def with_times(
    side: FittedAxis, order: OrderPrior, wanted: pd.Index
) -> tuple[FittedAxis, np.ndarray] | None:
    """Return the side with a last line for each new time, and all lines' places.

    A line's factors are its own part, of variance 1, plus a smooth one that neighbours
    share. A new line gets the expectation of the second. Without any, this is None.
    """
    ids, timeline = wanted[~wanted.isin(side.ids)].unique(), order.timeline
    if ids.empty or order.column or np.count_nonzero(side.counts) < 2:
        return None
    times, all_times = timeline.times(ids), timeline.times(side.ids)
    ids, times = ids[np.isfinite(times)], times[np.isfinite(times)]
    if ids.empty or not np.isfinite(all_times).all():
        return None
    by_time = np.argsort(all_times)
    all_places = timeline.places(side.ids[by_time])[np.argsort(by_time)]
    known = by_time[side.counts[by_time] > 0]
    known_times, places = all_times[known], all_places[known]
    outside = times - np.clip(times, known_times[0], known_times[-1])
    new_places = np.interp(times, known_times, places) + outside.clip(-_FAR, _FAR)
    new_places = new_places.round().astype(int)
    all_lines = np.column_stack([side.factors, side.offsets])
    lines, unknown = all_lines[known] - all_lines[-1], all_lines[-1]
    # The grid has room for lags beyond the known lines, also if it wraps.
    power = order.waves(4 * places).amplitudes ** 2
    if order.seasons is None:
        covariances = np.fft.irfft(power, 2 * len(power))[: len(power)]
    else:
        covariances = np.fft.ifft(power).real[: len(power) // 2 + 1]

    def covariance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        lags = np.minimum(np.abs(a[:, None] - b), len(covariances) - 1)
        return covariances[lags]

    count, found = min(_WINDOW, len(known)), np.zeros((len(ids), len(unknown)))
    firsts = np.searchsorted(places, new_places) - 3 * _WINDOW // 8
    firsts = np.clip(firsts - firsts % (_WINDOW // 4), 0, len(known) - count)
    for first in np.unique(firsts):
        near, new = slice(first, first + count), np.flatnonzero(firsts == first)
        among = covariance(places[near], places[near]) + np.eye(count)
        weights = np.linalg.solve(among, lines[near])
        for part in np.array_split(new, len(new) // _CHUNK + 1):
            found[part] = covariance(new_places[part], places[near]) @ weights
    # Another spelling of a known time is that line.
    same = np.minimum(np.searchsorted(known_times, times), len(known) - 1)
    is_same = known_times[same] == times
    found = np.vstack([np.where(is_same[:, None], lines[same], found), 0 * unknown])
    counts = is_same * side.counts[known][same]
    added = make_axis(ids, found + unknown, counts, np.zeros(len(ids), int))
    all_places = np.concatenate([all_places, new_places])
    return joined(side, np.arange(len(side.ids)), added), all_places - all_places.min()
