"""Keeping the paths of this machine out of an exported folder."""

import json
import re
from pathlib import Path
from typing import Any

CONFIGS = ("adapter_config.json", "config.json", "generation_config.json", "tokenizer_config.json")
_ABSOLUTE = re.compile(r"(/|[A-Za-z]:[\\/])\S")


def portable(source: str) -> str:
    """A Hub id as it is. A folder as seen from the working directory if it lies within, or else by its name.

    The dot keeps transformers from taking a folder named gpt2 for the Hub's model.
    """
    folder, here = Path(source), Path.cwd().resolve()
    if not folder.is_absolute():
        return source
    is_within = folder.is_relative_to(here) and here not in Path.home().parents
    return f"./{folder.relative_to(here).as_posix() if is_within else folder.name}"


def remove_paths(folder: Path) -> None:
    """Drop the paths that transformers and PEFT record, or pass on from the checkpoint's own configs."""
    (folder / "README.md").unlink(missing_ok=True)  # PEFT's blank card names the base
    for file in (folder / name for name in CONFIGS):
        if file.is_file():
            settings = json.loads(file.read_text(encoding="utf-8"), object_hook=_without_paths)
            file.write_text(json.dumps(settings, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _without_paths(settings: dict[str, Any]) -> dict[str, Any]:
    if base := settings.get("base_model_name_or_path"):
        settings["base_model_name_or_path"] = portable(base)
    return {key: value for key, value in settings.items() if not _is_path(key, value)}


def _is_path(key: str, value: object) -> bool:
    is_token = key == "content" or key.endswith("_token")
    return isinstance(value, str) and not is_token and bool(_ABSOLUTE.match(value))
