"""Every table and figure of the attribution paper: python -m experiments.reproduce --model M"""

from mechbias.cli.main import run
from mechbias.cli.settings import Reproduce

if __name__ == "__main__":
    run(Reproduce, program="python -m experiments.reproduce")
