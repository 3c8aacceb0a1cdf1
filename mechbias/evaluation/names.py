"""The benchmarks' names. It imports nothing slow, since flags are checked with it."""

from pathlib import Path

from mechbias.errors import InputError, unknown

BENCHMARKS = (
    "bundled", "bundled_chat", "lean", "real_text", "stories", "stereoset", "bbq", "winobias", "bias_in_bios",
    "bias_nli", "crows_pairs", "gap", "bug", "wikitext", "arc_easy", "custom",
)  # fmt: skip


def split_benchmark(spec: str) -> tuple[str, str, str]:
    """The name, subset and path in NAME[:SUBSET][=PATH]. A table's bare path stands for custom=PATH."""
    own_file = "=" not in spec and Path(spec).suffix.lower() in (".csv", ".tsv", ".txt", ".jsonl", ".json")
    head, _, path = (f"custom={spec}" if own_file else spec).partition("=")
    name, _, subset = head.strip().lower().replace("-", "_").partition(":")
    if name not in BENCHMARKS:
        raise unknown("benchmark", name, BENCHMARKS)
    if path and not Path(path).expanduser().exists():
        raise InputError(f"There is no file or folder '{path}'.")
    return name, subset, path
