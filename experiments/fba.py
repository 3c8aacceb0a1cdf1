"""The attribution paper's forward method, end to end: python -m experiments.fba --model llama-3.1-8b"""

from mechbias.cli.main import run
from mechbias.cli.settings import Fba

if __name__ == "__main__":
    run(Fba, program="python -m experiments.fba")
