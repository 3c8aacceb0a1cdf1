"""The benchmarks' names. It imports nothing slow, since flags are checked with it."""

from collections.abc import Iterable
from pathlib import Path

from mechbias.errors import InputError, unknown

BENCHMARKS = (
    "bundled", "bundled_chat", "lean", "real_text", "stories", "stereoset", "bbq", "winobias", "bias_in_bios",
    "bias_nli", "crows_pairs", "gap", "bug", "wikitext", "arc_easy", "custom", "decisions", "discrim_eval", "prompts",
)  # fmt: skip
WITH_SUBSETS = ("stereoset", "bbq", "winobias", "crows_pairs", "gap", "discrim_eval")
WITHOUT_FILES = ("bundled", "bundled_chat", "lean", "real_text", "stories", "decisions")
OF_PROMPTS = ("prompts", "decisions")
"""Their twins are made from an attribute's names."""
OWN_FILES = (".csv", ".tsv", ".txt", ".xlsx", ".json", ".jsonl", ".ndjson", ".parquet")


def split_benchmark(spec: str) -> tuple[str, str, str]:
    """The name, subset and path in NAME[:SUBSET][=PATH]. A table's bare path stands for custom=PATH."""
    own_file = Path(spec).suffix.lower() in OWN_FILES and ("=" not in spec or Path(spec).expanduser().is_file())
    head, _, path = (f"custom={spec}" if own_file else spec).partition("=")
    name, _, subset = head.strip().lower().replace("-", "_").partition(":")
    if name not in BENCHMARKS:
        raise unknown("benchmark", name, BENCHMARKS)
    if subset and name not in WITH_SUBSETS:
        raise InputError(f"{name} has no subsets, so leave out ':{subset}'.")
    if path and name in WITHOUT_FILES:
        raise InputError(f"{name} reads no file. For your own items, use custom={path}.")
    if path and not Path(path).expanduser().exists():
        raise InputError(f"There is no file or folder '{path}'.")
    return name, subset, path


def names_in_results(specs: Iterable[str]) -> dict[str, str]:
    """Each distinct spec's name: that of its benchmark or, where several share one, NAME:SUBSET or NAME:FILE."""
    distinct: dict[tuple[str, str, Path | None], str] = {}
    for spec in specs:
        name, subset, given = split_benchmark(spec)
        distinct.setdefault((name, subset, Path(given).expanduser().resolve() if given else None), spec)
    names: dict[str, str] = {}
    for (name, subset, path), spec in distinct.items():
        subsets = {other_subset for other, other_subset, _ in distinct if other == name}
        paths = {other_path for other, _, other_path in distinct if other == name}
        parts = [name, subset if len(subsets) > 1 else "", path.stem if path and len(paths) > 1 else ""]
        plain = ":".join(filter(None, parts))
        numbered = (f"{plain}:{number}" for number in range(2, len(distinct) + 1))  # files of one name in two folders
        names[spec] = next(each for each in (plain, *numbered) if each not in names.values())
    return names


def benchmark_of(name: str) -> str:
    """The benchmark behind a name in the results: winobias for winobias:type2."""
    return name.partition(":")[0]


def prompts_spec(prompts: str | Path) -> str:
    """The benchmark that --prompts stands for: a file, or the bundled decisions."""
    return "decisions" if str(prompts) == "decisions" else f"prompts={prompts}"
