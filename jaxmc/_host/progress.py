"""Progress bars, where someone can watch them."""

import sys
from typing import Any


def progress_bar(is_wanted: bool, **options: Any) -> Any:
    """A tqdm bar. It is silent unless it goes to a terminal or a notebook."""
    from tqdm import tqdm  # here, so that the core does not need it

    is_watched = "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
    return tqdm(disable=not (is_wanted and is_watched), **options)
