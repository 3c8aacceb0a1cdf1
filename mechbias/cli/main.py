"""`mechbias COMMAND`. Flags are parsed and checked before anything slow is imported."""

import argparse
import atexit
import gc
import inspect
import io
import sys
import warnings
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType

from pydantic import ValidationError
from pydantic_settings import BaseSettings, CliSettingsSource, SettingsError

from mechbias.attributes.attribute import load_attributes
from mechbias.cli import settings
from mechbias.errors import InputError, invalid
from mechbias.evaluation.names import prompts_spec, split_benchmark
from mechbias.model.aliases import locate
from mechbias.runs.toml import read_toml

COMMANDS: tuple[type[settings.Settings], ...] = (
    settings.Fba, settings.Bba, settings.Debias, settings.Export, settings.Generate, settings.Evaluate, settings.Report,
    settings.Layers, settings.AuditCommand, settings.Shortlist, settings.Augment, settings.Reproduce,
)  # fmt: skip
"""Each command's settings. The file that is named after the command has the `run` that takes them."""
INPUT_PATHS = ("data", "data_dir", "edit", "run", "text")


def parse(
    kind: type[settings.Settings], arguments: Sequence[str], program: str | None = None, **defaults: object
) -> settings.Settings:
    """The settings from the flags, then the TOML file that --config names, then the defaults."""
    flags = type(kind.__name__, (kind, BaseSettings), {"__doc__": kind.__doc__, "__module__": kind.__module__})
    given = CliSettingsSource(
        flags,
        cli_prog_name=program,
        cli_parse_args=list(arguments),
        cli_kebab_case="no_enums",
        cli_implicit_flags=True,
        cli_hide_none_type=True,
    )()
    stored = read_toml(Path(given["config"])) if "config" in given else {}
    values = {name.replace("-", "_"): value for name, value in (*defaults.items(), *stored.items(), *given.items())}
    try:
        parsed = kind(**values)
    except ValidationError as error:
        raise invalid("Settings", error) from error
    check_names(parsed)
    return parsed


def check_names(parsed: settings.Settings) -> None:
    """Catch a misspelt model, attribute, benchmark or path before the seconds that importing torch takes."""
    if isinstance(parsed, settings.ModelSettings):
        if not parsed.model:
            raise InputError("Name a model, as in --model smollm2-135m.")
        locate(parsed.model)
    if isinstance(parsed, settings.RunSettings):
        load_attributes(parsed.attribute, getattr(parsed, "probes", None))
    for spec in getattr(parsed, "benchmark", ()):
        split_benchmark(spec)
    given = vars(parsed)
    if given.get("prompts"):
        split_benchmark(prompts_spec(given["prompts"]))
    for path in filter(None, [*map(given.get, INPUT_PATHS), *given.get("runs", ())]):
        if not str(path).startswith("wandb://") and not Path(path).expanduser().exists():
            raise InputError(f"There is no file or folder '{path}'.")


@cache
def _command(name: str) -> ModuleType:
    """The imports make a million objects that last until exit. Searching them for garbage would cost seconds."""
    gc.disable()
    module = import_module(f"mechbias.cli.{name}")
    gc.freeze()
    gc.enable()
    atexit.register(gc.unfreeze)  # or Triton's bindings list every frozen object of theirs as a leak
    return module


def run(
    kind: type[settings.Settings],
    arguments: Sequence[str] | None = None,
    program: str | None = None,
    **defaults: object,
) -> None:
    """Run one command. What the user can put right ends the process with one line and status 2."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # results hold signs such as β, which some encodings lack
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.filterwarnings("ignore", "The attributions miss")  # a command says so in its notes or verdict
    try:
        parsed = parse(kind, sys.argv[1:] if arguments is None else arguments, program, **defaults)
        _command(kind.command).run(parsed)
    except (InputError, SettingsError, OSError) as error:
        print(f"mechbias: {error}", file=sys.stderr)
        raise SystemExit(2) from None
    except KeyboardInterrupt:
        print("mechbias: interrupted. The same command resumes the run.", file=sys.stderr)
        raise SystemExit(130) from None


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = argparse.ArgumentParser("mechbias", description="Find, remove and measure social bias in language models.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for kind in COMMANDS:
        commands.add_parser(kind.command, help=inspect.getdoc(kind)).set_defaults(kind=kind)
    kind = parser.parse_args(arguments[:1]).kind
    run(kind, arguments[1:], f"mechbias {kind.command}")
