"""The representation audit: python -m experiments.audit --model llama-2-7b --against llama-2-7b-chat"""

from mechbias.cli.main import run
from mechbias.cli.settings import AuditCommand

if __name__ == "__main__":
    run(AuditCommand, program="python -m experiments.audit")
