"""Attribution and clamping at every layer (Tables 12 and 13): python -m experiments.layers --model M"""

from mechbias.cli.main import run
from mechbias.cli.settings import Layers

if __name__ == "__main__":
    run(Layers, program="python -m experiments.layers")
