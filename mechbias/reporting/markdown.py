"""Writing Markdown in which users' words stay text."""

import html
import re

import pandas as pd


def markdown_text(text: object) -> str:
    """One line that opens no tag, cell, link, code or emphasis. Brackets and inner underscores are harmless."""
    line = html.escape(" ".join(str(text).split()), quote=False)
    return re.sub(r"[\\|`*~$]|(?<=\])[(\[]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", line)


def markdown_table(table: pd.DataFrame) -> str:
    return table.map(markdown_text).rename(columns=markdown_text).to_markdown(index=False, disable_numparse=True)
