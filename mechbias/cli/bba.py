"""`mechbias bba`. It differs from `fba` in the ranking alone, which the settings name."""

from mechbias.cli.fba import run

__all__ = ["run"]
