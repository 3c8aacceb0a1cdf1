"""The text of the benchmarks that need no download."""

from functools import cache
from pathlib import Path
from typing import Any

from mechbias.runs.toml import read_toml

DATA = Path(__file__).parent / "data"
HALVES = ("validation", "test")


@cache
def bundled_table(name: str) -> dict[str, Any]:
    return read_toml(DATA / f"{name}.toml")


def bundled_lines(name: str) -> list[str]:
    return (DATA / f"{name}.txt").read_text(encoding="utf-8").splitlines()


def with_article(noun: str) -> str:
    return f"{'an' if noun[0].lower() in 'aeiou' else 'a'} {noun}"
