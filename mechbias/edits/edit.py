"""An edit: operations on one model's activations, as a value that applies, composes, saves and loads."""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from mechbias.edits.operations import Clamp, LowRank, Operation, TokenChange, hooks_of
from mechbias.errors import InputError
from mechbias.model.head import States
from mechbias.model.identity import marked, matches
from mechbias.model.properties import Model, module_of
from mechbias.model.sites import PROJECTION, attached, site_widths
from mechbias.paths import without_paths
from mechbias.runs.files import write_whole

FORMAT_VERSION = 1
FILE_NAME = "edit.safetensors"
KINDS: dict[str, type[Operation]] = {"clamp": Clamp, "low_rank": LowRank, "token_change": TokenChange}


@dataclass(frozen=True, eq=False)
class Edit:
    """With no operations, the identity."""

    operations: tuple[Operation, ...]
    model: dict[str, str]
    """The id, revision and digests of the model that the edit belongs to."""
    tuned_on: tuple[str, ...] = ()
    """The benchmarks whose validation halves chose this edit."""
    tuned_clusters: tuple[str, ...] = ()
    """Digests of the clusters in those halves."""

    @contextmanager
    def applied(self, model: Model) -> Iterator[Model]:
        """Within the block, every call of the model is edited, generation included."""
        self.check(module_of(model))
        with attached(model, hooks_of(self.operations)), marked(model, self.digest):
            yield model

    def check(self, module: torch.nn.Module) -> None:
        if not matches(module, self.model):
            raise InputError(f"This edit was made for {self.model['id']}, and the given model has other weights.")

    def __add__(self, other: Edit) -> Edit:
        """Both edits, this one first."""
        digests = {"fingerprint", "checksum"} & self.model.keys() & other.model.keys()
        if any(other.model[name] != self.model[name] for name in digests):
            raise InputError(f"Edits for {self.model['id']} and {other.model['id']} cannot be combined.")
        tuned_on, clusters = {*self.tuned_on, *other.tuned_on}, {*self.tuned_clusters, *other.tuned_clusters}
        operations, model = self.operations + other.operations, other.model | self.model
        return Edit(operations, model, tuple(sorted(tuned_on)), tuple(sorted(clusters)))

    def split(self) -> tuple[Edit, Edit]:
        """The part for which the model has to run, and the rest: last operations that touch the projection alone."""
        inner = [i for i, op in enumerate(self.operations) if any(site != PROJECTION for site, _ in op.hooks())]
        stop = max(inner, default=-1) + 1
        return replace(self, operations=self.operations[:stop]), replace(self, operations=self.operations[stop:])

    @property
    def at_projection(self) -> bool:
        """Whether the edit leaves everything before the projection's input alone, so that cached states serve it."""
        return not self.split()[0].operations

    def change(self, states: States) -> States:
        """Apply an edit that is `at_projection` to cached states."""
        for operation in self.operations:
            assert not isinstance(operation, TokenChange)
            states = operation(states)
        return states

    def scaled(self, strength: float) -> Edit:
        """The edit with each change multiplied by `strength`. A clamp then moves its neurons that share of the way."""
        operations = [
            replace(op, strength=strength * op.strength)
            if isinstance(op, Clamp)
            else _with_output(op, lambda t: strength * t)
            for op in self.operations
        ]
        return replace(self, operations=tuple(operations) if strength else ())

    def shuffled(self, model: Model, draws: int, seed: int) -> list[Edit]:
        """Random controls: the same operations, moved onto randomly drawn neurons."""
        generator = torch.Generator().manual_seed(seed)
        widths = site_widths(model, [operation.site for operation in self.operations])

        def moved(operation: Operation) -> Operation:
            order = torch.randperm(widths[operation.site], generator=generator)
            if isinstance(operation, Clamp):
                return replace(operation, neurons=order[: len(operation.neurons)])
            return _with_output(operation, lambda tensor: tensor[order])

        return [replace(self, operations=tuple(map(moved, self.operations))) for _ in range(draws)]

    def describe(self) -> str:
        clamps = [operation for operation in self.operations if isinstance(operation, Clamp)]
        if len(clamps) == len(self.operations) > 2:
            return f"{sum(len(clamp.neurons) for clamp in clamps):,} neurons clamped, at {len(clamps)} sites"
        if len(self.operations) > 2:
            return f"{self.operations[0].describe()}, and {len(self.operations) - 1} more changes"
        return " and ".join(operation.describe() for operation in self.operations) or "the identity (no change)"

    def __repr__(self) -> str:
        return f"Edit({self.describe()}, for {self.model['id']})"

    def save(self, path: str | Path) -> None:
        """Write `path`, if it ends in .safetensors, or else edit.safetensors in the folder `path`."""
        write_whole(_file(path), self._bytes())

    def digest(self) -> str:
        return hashlib.sha256(self._bytes()).hexdigest()

    def _bytes(self) -> bytes:
        tensors, operations = {}, []
        for index, operation in enumerate(self.operations):
            kind = next(name for name, cls in KINDS.items() if isinstance(operation, cls))
            texts = {name: value for name, value in vars(operation).items() if not isinstance(value, Tensor)}
            operations.append({"kind": kind} | texts)
            for name in vars(operation).keys() - texts.keys():
                tensors[f"{index}.{name}"] = getattr(operation, name).detach().cpu().contiguous().clone()
        header = {"format_version": FORMAT_VERSION, "model": self.model, "tuned_on": self.tuned_on}
        header |= {"tuned_clusters": self.tuned_clusters, "operations": operations}
        return save(tensors, {"mechbias": json.dumps(header)})

    @classmethod
    def load(cls, path: str | Path) -> Edit:
        """Read an edit's file, or the one in a run folder."""
        file = _file(path)
        if not file.is_file():
            raise InputError(f"There is no edit at '{file}'. Give a run folder or an edit's .safetensors file.")
        try:
            with safe_open(file, framework="pt") as stored:
                header = json.loads(stored.metadata()["mechbias"])
                tensors = {name: stored.get_tensor(name).clone() for name in list(stored.keys())}
            if header["format_version"] > FORMAT_VERSION:
                raise InputError(
                    f"'{file}' has format version {header['format_version']}. Upgrade mechbias to read it."
                )
            operations = []
            for index, texts in enumerate(header["operations"]):
                own = {name.split(".")[1]: tensor for name, tensor in tensors.items() if name.startswith(f"{index}.")}
                operations.append(KINDS[texts.pop("kind")](**texts, **own))
        except (SafetensorError, KeyError, TypeError, json.JSONDecodeError) as error:
            raise InputError(f"'{file}' is cut short or is not a mechbias edit.") from error
        tuning = tuple(header["tuned_on"]), tuple(header.get("tuned_clusters", ()))
        return cls(tuple(operations), without_paths(header["model"]), *tuning)


def _with_output(operation: Operation, change: Callable[[Tensor], Tensor]) -> Operation:
    """A low-rank operation with `change` applied to what it writes."""
    changed: dict[str, Any] = {name: change(t) for name, t in vars(operation).items() if name in ("up", "bias")}
    return replace(operation, **changed)


def _file(path: str | Path) -> Path:
    path = Path(path).expanduser()
    return path if path.is_file() or path.suffix == ".safetensors" else path / FILE_NAME
