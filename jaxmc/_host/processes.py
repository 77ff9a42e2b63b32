"""Small messages between the processes of a `jax.distributed` job."""

import json
from typing import Any

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather


def exchange(message: Any) -> list[Any]:
    """Every process's message, in their order. All must call it together."""
    if jax.process_count() == 1:
        return [message]
    data = np.frombuffer(json.dumps(message).encode(), np.uint8)
    sizes = process_allgather(np.int32(data.size))
    # Each length is compiled, so padding trades bytes sent for fewer compilations.
    length = max(4096, 1 << int(sizes.max()).bit_length())
    padded = process_allgather(np.pad(data, (0, length - data.size)))
    return [json.loads(bytes(row[:n])) for row, n in zip(padded, sizes, strict=True)]


def exchange_or_raise(message: Any, error: BaseException | None) -> list[Any]:
    """`exchange`, but an error in one process ends them all, so that none waits."""
    replies = exchange([message, None if error is None else repr(error)])
    if error is not None:
        raise error
    for process, (_, failure) in enumerate(replies):
        if failure is not None:
            raise RuntimeError(f"Process {process} stopped with {failure}")
    return [reply for reply, _ in replies]
