"""Losses for ``datafit=``. Each compares an estimate x with an observed value m."""

from jaxmc._terms.censored import Censored
from jaxmc._terms.datafits import DataFit, Huber, Logistic, Poisson, Squared

__all__ = ["Censored", "DataFit", "Huber", "Logistic", "Poisson", "Squared"]
