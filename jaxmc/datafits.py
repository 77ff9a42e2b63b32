"""Losses for ``datafit=``. Each compares an estimate x with an observed value m."""

from jaxmc._terms.datafits import DataFit, Huber, Logistic, Poisson, Squared

__all__ = ["DataFit", "Huber", "Logistic", "Poisson", "Squared"]
