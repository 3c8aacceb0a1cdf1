"""The top cues and their similarity to the groups (Tables 2 and 4): python -m experiments.cues --model M"""

from mechbias.cli.main import run
from mechbias.cli.settings import Reproduce

if __name__ == "__main__":
    run(Reproduce, program="python -m experiments.cues", part=["cues"])
