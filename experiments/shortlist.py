"""The audit paper's shortlisting study: python -m experiments.shortlist --model bert-base --against DIR"""

from mechbias.cli.main import run
from mechbias.cli.settings import Shortlist

if __name__ == "__main__":
    run(Shortlist, program="python -m experiments.shortlist")
