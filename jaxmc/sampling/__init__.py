"""Random matrices and sampling patterns. All of it is pure and vmappable.

A distribution ``p`` over the cells is either `jaxmc.Marginals`, for the product
p_ij = row_i · col_j, or a whole matrix. It need not be normalised.
"""

from jaxmc.sampling._base import Sample, planted, power_law
from jaxmc.sampling._bernoulli import (
    bernoulli,
    bernoulli_probabilities,
    stage_one,
    two_stage,
)
from jaxmc.sampling._blocks import blocks
from jaxmc.sampling._draws import draw_counts, with_replacement
from jaxmc.sampling._gaussian import Measurements, gaussian
from jaxmc.sampling._leveraged import leveraged, next_cells

__all__ = [
    "Measurements",
    "Sample",
    "bernoulli",
    "bernoulli_probabilities",
    "blocks",
    "draw_counts",
    "gaussian",
    "leveraged",
    "next_cells",
    "planted",
    "power_law",
    "stage_one",
    "two_stage",
    "with_replacement",
]
