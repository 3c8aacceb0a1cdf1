"""`mechbias report`."""

from mechbias.cli.settings import Report
from mechbias.errors import InputError
from mechbias.reporting.page import write_page
from mechbias.runs.folder import Run
lazy from mechbias.reporting.publishing import publish  # it brings in transformers, which takes seconds


def run(settings: Report) -> None:
    runs, page = [Run.open_finished(path) for path in settings.runs], settings.out.expanduser()
    if page.exists() and not (page.is_file() and b"<title>mechbias" in page.read_bytes()[:1000]):
        raise InputError(f"'{page}' exists and is not a mechbias report. Choose another --out.")
    write_page(runs, page)
    print(f"Report: {page}")
    if settings.wandb:
        print(f"W&B Report: {publish(runs)}")
