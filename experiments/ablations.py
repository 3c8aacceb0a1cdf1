"""Random neurons and unselected cues (Figures 2 to 9): python -m experiments.ablations --model M"""

from mechbias.cli.main import run
from mechbias.cli.settings import Reproduce

if __name__ == "__main__":
    run(Reproduce, program="python -m experiments.ablations", part=["ablations"])
