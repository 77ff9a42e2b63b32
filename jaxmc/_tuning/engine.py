"""What a search on the host asks of whatever solves for it."""

from typing import Any, Literal, Protocol

from jaxmc._solvers.solution import Solution
from jaxmc._tuning.search import Evaluation, Search
from jaxmc._tuning.space import Space
from jaxmc._tuning.terms import Values
from jaxmc._tuning.tuner import Start, Tuner

# A trial may be abandoned at a rank cap, and only a final fit needs a proof of its gap.
Role = Literal["trial", "search", "final"]


class Engine(Protocol):
    """It has its own kind of observations, which have a ``count``."""

    def begin(self, tuner: Tuner, train: Any, start: Start) -> tuple[Space, Search]:
        """Check the start, and make the space and a fresh search."""

    def solve(
        self,
        tuner: Tuner,
        params: Values,
        train: Any,
        init: Solution | None,
        role: Role = "search",
    ) -> Solution:
        """The fit under the tuner's limits."""

    def evaluate(
        self, tuner: Tuner, space: Space, point: Any, split: Any, sol: Solution
    ) -> Evaluation:
        """The held-out loss and its gradient at a point, given the solution there."""

    def lambda_max(self, tuner: Tuner, params: Values, train: Any) -> float:
        """The least λ at which the rank is zero, given the other parameters."""

    def max_rank(self, tuner: Tuner, train: Any) -> int:
        """The most that the rank may grow to."""
