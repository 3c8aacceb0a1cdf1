"""Both methods against the five baselines (Tables 5 to 11): python -m experiments.comparison --model M"""

from mechbias.cli.main import run
from mechbias.cli.settings import Reproduce

if __name__ == "__main__":
    run(Reproduce, program="python -m experiments.comparison", part=["comparison"])
