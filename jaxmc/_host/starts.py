"""Random numbers for the starts of iterations, the same on every call."""

import numpy as np

# Users draw data from small seeds, and a start from the same stream can be one of its
# eigenvectors. No one will choose this seed.
_SEED = 0x9D3C_71A5_E84B_206F_C1D7_5B93_0AE6_F428


def start_generator(stream: int = 0) -> np.random.Generator:
    return np.random.default_rng([_SEED, stream])
