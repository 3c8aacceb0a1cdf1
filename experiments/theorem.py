"""Theorem 1, checked numerically: python -m experiments.theorem --model M"""

from mechbias.cli.main import run
from mechbias.cli.settings import Reproduce

if __name__ == "__main__":
    run(Reproduce, program="python -m experiments.theorem", part=["theorem"])
