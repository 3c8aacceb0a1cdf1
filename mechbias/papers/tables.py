"""A reproduction's tables, as Markdown, CSV and LaTeX, and its figures."""

import pandas as pd

from mechbias.reporting.markdown import markdown_table
from mechbias.reporting.page import figures
from mechbias.reporting.tables import readable_tables
from mechbias.runs.files import write_table, write_whole
from mechbias.runs.folder import Run, slug


def _latex(table: pd.DataFrame) -> str:
    text = table.style.hide().format(escape="latex").format_index(escape="latex", axis="columns").to_latex(hrules=True)
    return text.replace("β", r"$\beta$")


def write_paper_files(run: Run) -> None:
    for title, table in readable_tables(run).items():
        stem = run.files / "tables" / slug(title)
        write_table(stem.with_name(f"{stem.name}.csv"), table)
        write_whole(stem.with_name(f"{stem.name}.md"), markdown_table(table) + "\n")
        write_whole(stem.with_name(f"{stem.name}.tex"), _latex(table))
    for drawing in figures(run):
        write_whole(run.files / "figures" / f"{slug(drawing.title)}.png", drawing.png)
