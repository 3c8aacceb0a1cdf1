"""The closing table and verdict."""

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table

from mechbias.reporting.tables import readable_tables
from mechbias.runs.folder import Run


def print_table(frame: pd.DataFrame, title: str) -> None:
    table = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
    for column in frame:
        table.add_column(str(column), overflow="fold")
    for row in frame.itertuples(index=False):
        table.add_row(*map(str, row))
    console = Console(markup=False, highlight=False, emoji=False)
    console.width = console.width if console.is_terminal else 200
    console.print(table)


def print_run(run: Run) -> None:
    for title, table in readable_tables(run).items():
        print_table(table, title)
    print(*run.record["verdict"], f"Report: {run.path / 'report.html'}", sep="\n")
