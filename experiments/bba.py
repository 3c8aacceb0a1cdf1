"""The attribution paper's backward method, end to end: python -m experiments.bba --model llama-3.1-8b"""

from mechbias.cli.main import run
from mechbias.cli.settings import Bba

if __name__ == "__main__":
    run(Bba, program="python -m experiments.bba")
