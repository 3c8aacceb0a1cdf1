"""The grids over β and C (Tables 19 to 26): python -m experiments.grids --model M"""

from mechbias.cli.main import run
from mechbias.cli.settings import Reproduce

if __name__ == "__main__":
    run(Reproduce, program="python -m experiments.grids", part=["grids"])
