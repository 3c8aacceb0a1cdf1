"""How far the two methods agree, and how stable each is: python -m experiments.agreement --model M"""

from mechbias.cli.main import run
from mechbias.cli.settings import Reproduce

if __name__ == "__main__":
    run(Reproduce, program="python -m experiments.agreement", part=["agreement"])
