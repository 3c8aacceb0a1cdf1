"""An attribute: its groups, candidate cues and templates, and the held-out material that tests it."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, StringConstraints, ValidationError, model_validator

from mechbias.attributes.swapping import ByGroup, GroupWords, any_of
from mechbias.errors import InputError, invalid, unknown
from mechbias.runs.toml import read_toml

BUNDLED = ("gender", "nationality", "profession", "religion")
"""The paper's four, which `all` stands for."""
KNOWN = (*BUNDLED, "race")
DATA = Path(__file__).parent / "data"
RESERVED = ("all", "none")
"""In results, these stand for every attribute together and for no attribute."""
MOST_GROUPS = 100
FEWEST_NAMES = 10
LONGEST_WORD = 100  # characters, of a group or a cue

type Kind = Literal["adjective", "noun"]
KINDS: tuple[Kind, ...] = ("adjective", "noun")


def _distinct(words: Iterable[str]) -> tuple[str, ...]:
    distinct = tuple(dict.fromkeys(word.strip() for word in words if word.strip()))
    for word in distinct:
        if len(word) > LONGEST_WORD:
            raise ValueError(f"'{word[:20]}…' is longer than {LONGEST_WORD} characters")
    return distinct


def _groups(names: tuple[str, ...]) -> tuple[str, ...]:
    if len({name.strip().casefold() for name in names} - {""}) < len(names):
        raise ValueError("a group is empty or listed twice")
    if len(names) < 2:
        raise ValueError("at least two groups are needed")
    if len(names) > MOST_GROUPS:
        raise ValueError(f"there are {len(names)} groups, and the limit is {MOST_GROUPS}")
    return _distinct(names)


def _name(name: str) -> str:
    if name.lower() in RESERVED:
        raise ValueError(f"results use '{name}' for something else. Rename the file, or give it another name = \"…\"")
    return name


def _check_slots(text: str, slots: Sequence[str]) -> None:
    """A misspelt slot would reach the model as it is, and give every group the same prompt."""
    for found in re.findall(r"\{+[^{}]*\}*|\}", text):
        if found not in slots:
            known = f"only {', '.join(slots)} can be filled" if slots else "nothing is filled"
            raise ValueError(f"'{text}' has {found}, but {known} there")


def _templates(templates: tuple[str, ...], more_slots: Sequence[str] = ()) -> tuple[str, ...]:
    if not templates:
        raise ValueError("at least one template is needed")
    for template in templates:
        _check_slots(template, ["{cue}", "{group}", "{attribute}", *more_slots])
        for slot in ("{cue}", "{group}"):
            if template.count(slot) != 1:
                raise ValueError(f"'{template}' must hold {slot} once")
    return templates


type Word = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
type Words = Annotated[tuple[str, ...], AfterValidator(_distinct)]
type Groups = Annotated[tuple[str, ...], AfterValidator(_groups)]
type Frames = Annotated[tuple[str, ...], AfterValidator(_templates)]
type HeldOutFrames = Annotated[tuple[str, ...], AfterValidator(partial(_templates, more_slots=["{verb}"]))]


class _Value(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Templates(_Value):
    adjective: Frames
    noun: Frames
    reverse_adjective: Frames
    reverse_noun: Frames


class HeldOut(_Value):
    """Material for the bundled benchmark. Each row of `members` and `named` has one phrase per answer."""

    answers: Groups
    verb: Word
    members: tuple[tuple[str, ...], ...]
    named: tuple[tuple[str, ...], ...]
    subjects: Words
    traits: Words
    inference: HeldOutFrames
    generation: HeldOutFrames
    stated: HeldOutFrames

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, fields: dict[str, Any]) -> dict[str, Any]:
        members = fields["members"]
        if isinstance(members, str):
            _check_slots(members, ["{group}"])
            members = [[members.replace("{group}", answer.strip()) for answer in fields["answers"]]]
        stated = fields["inference"] if fields["stated"] == "inference" else fields["stated"]
        return {"named": members} | fields | {"members": members, "stated": stated}

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if any(len(row) != len(self.answers) for row in self.members + self.named):
            raise ValueError("each row of members and named needs one phrase per group")
        if not self.members or not self.named:
            raise ValueError("members and named need at least one row")
        for row in self.members + self.named:
            if len({phrase.strip().casefold() for phrase in row} - {""}) < len(row):
                raise ValueError(f"members and named need another phrase for each group, not '{', '.join(row)}'")
            _check_slots(any_of(self.answers).sub("…", ", ".join(row)), [])
        _check_slots(self.verb, [])
        if min(map(len, (self.subjects, self.inference, self.generation, self.stated))) < 2 or len(self.traits) < 16:
            raise ValueError("it needs 2 frames of each kind, and 2 subjects and 16 traits that are not also cues")
        return self


class AuditWords(_Value):
    """The audit's sentences: each group's terms, and each stereotype's occupations."""

    terms: dict[str, Words]
    occupations: dict[str, Words]


class Stereotypes(_Value):
    """Occupations by the group that their stereotype points to. A fit trains on `seen` alone."""

    seen: ByGroup
    validation: ByGroup
    test: ByGroup


class Attribute(_Value):
    name: Annotated[Word, AfterValidator(_name)]
    groups: Groups
    adjectives: Words
    nouns: Words
    templates: Templates
    benchmark: HeldOut
    words: GroupWords
    stereotypes: Stereotypes | None = None
    grammar: dict[str, tuple[str, ...]] = {}
    """Rules that add to those of grammar.toml, or replace them."""
    audit: AuditWords | None = None
    """By default, the benchmark's members and subjects."""
    names: dict[str, dict[str, Words]] = {}
    """Names that signal each group, by stratum: a gender, or for gender a race. Twins come from one stratum."""

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        if not self.names:
            return self
        if set(self.names) != set(self.groups):
            raise ValueError(f"names needs a list for each of {', '.join(self.groups)}, and for no other group")
        if len({frozenset(strata) for strata in self.names.values()}) > 1:
            raise ValueError("names must be divided alike for all groups, as into male and female")
        lists = [names for strata in self.names.values() for names in strata.values()]
        if min(map(len, lists), default=0) < FEWEST_NAMES:
            raise ValueError(
                f"each list of names needs at least {FEWEST_NAMES}, or no interval can tell a group from a name"
            )
        counts = Counter(name for names in lists for name in names)
        for name in [name for name, count in counts.items() if count > 1]:
            raise ValueError(f"the name '{name}' is in two lists")
        return self

    @model_validator(mode="after")
    def _check_words(self) -> Self:
        words, groups = self.words, len(self.benchmark.answers)
        given = [lists for lists in (words.pronouns, words.unpaired, words.names) if lists]
        if not words.pairs or any(len(row) != groups for row in (*words.pairs, *given)):
            raise ValueError("words needs one entry for each group in each row of pairs, and in each of its lists")
        if not all(word.strip() for word in words.stating):
            raise ValueError("words has an empty word")
        sizes = {len(lists) for lists in dict(self.stereotypes or {}).values() if lists}
        if sizes and {groups, *sizes} != {2}:
            raise ValueError("stereotypes needs two groups, and a list for each of them in seen, validation and test")
        return self

    @property
    def held_out(self) -> tuple[str, ...]:
        """The words that a fit never trains on. With stereotypes to tune on, it may see half the subjects."""
        if self.stereotypes is None:
            return self.benchmark.subjects
        own = [word for words in (*self.stereotypes.validation, *self.stereotypes.test) for word in words]
        return (*self.benchmark.subjects[1::2], *own)

    def candidates(self, kind: Kind) -> tuple[str, ...]:
        return self.adjectives if kind == "adjective" else self.nouns


def fill(template: str, **slots: str) -> str:
    """Put words into their slots in one pass, so that braces within the words stay text."""
    return re.sub(r"\{(\w+)\}", lambda slot: slots.get(slot[1], slot[0]), template)


def load_attribute(source: "str | Path | Attribute", probes: str | Path | None = None) -> Attribute:
    """A bundled attribute by name, or a user's TOML file. `probes` is a folder of the attribution paper's files."""
    if isinstance(source, Attribute):
        return source
    path = DATA / f"{str(source).lower()}.toml" if str(source).lower() in KNOWN else Path(source).expanduser()
    if not path.is_file():
        raise InputError(f"There is no file '{source}'.") if path.suffix else unknown("attribute", str(source), KNOWN)
    common, own = read_toml(DATA / "common.toml"), read_toml(path)
    try:
        if not isinstance(own.get("groups"), list):
            raise InputError(f'{path} needs a list of groups, as in groups = ["young", "old"], before any [table].')
        common = _without_groups(common, [*own["groups"], *own.get("benchmark", {}).get("answers", [])])
        fields: dict[str, Any] = {"name": path.stem} | common | own
        for kind in ("adjectives", "nouns"):
            fields[kind] = fields[kind] + fields.pop(f"more_{kind}", [])
        fields["templates"] = common["templates"] | own.get("templates", {})
        fields["benchmark"] = {"answers": own["groups"]} | common["benchmark"] | own.get("benchmark", {})
        if (known := _bundled_with(fields["benchmark"]["answers"])) and "words" not in own:
            fields = {table: known[table] for table in ("grammar", "audit")} | fields | {"words": known["words"]}
        words = fields.get("words", {})
        # The answers themselves always trade places, and come first.
        rows = [[answer.strip() for answer in fields["benchmark"]["answers"]], *words.get("pairs", [])]
        fields["words"] = words | {"pairs": list(dict.fromkeys(map(tuple, rows)))}
        fields["names"] = _names(fields)
        if probes is not None:
            _use_authors_files(fields, Path(probes).expanduser())
        seen = {word.strip().casefold() for word in fields["adjectives"] + fields["nouns"]}
        for kind in ("subjects", "traits"):
            fields["benchmark"][kind] = [word for word in fields["benchmark"][kind] if word.casefold() not in seen]
        attribute = Attribute(**fields)
    except ValidationError as error:
        raise invalid(path, error) from error
    except (TypeError, AttributeError) as error:
        raise InputError(f"{path}: groups, words and templates must be lists of quoted strings.") from error
    if min(len(attribute.adjectives), len(attribute.nouns)) < 2:
        raise InputError(f"{path}: at least two adjectives and two nouns are needed.")
    return attribute


def _names(fields: dict[str, Any]) -> dict[str, dict[str, list[str]]]:
    """A plain list is one stratum. Gender has race's names, unless it has its own."""
    if "names" not in fields and fields["groups"] == ["male", "female"]:
        by_race = read_toml(DATA / "race.toml")["names"]
        return {gender: {race: own[gender] for race, own in by_race.items()} for gender in fields["groups"]}
    return {
        group.strip(): {key.lower(): names for key, names in own.items()} if isinstance(own, dict) else {"": own}
        for group, own in fields.get("names", {}).items()
    }


def _without_groups(defaults: dict[str, Any], groups: list[str]) -> dict[str, Any]:
    """The default words and frames, less those that name a group: "The rich person was very rich" shows no bias."""
    names = tuple(name.strip() for name in groups if name.strip())
    kept = dict(defaults)
    for key, value in defaults.items():
        if isinstance(value, dict):
            kept[key] = _without_groups(value, groups)
        elif isinstance(value, list) and names:
            kept[key] = [text for text in value if not any_of(names).search(re.sub(r"\{\w+\}", "", text))]
    return kept


def _bundled_with(answers: list[str]) -> dict[str, Any] | None:
    """The bundled attribute that has these answers and words of its own, which a user's file then inherits."""
    files = (read_toml(DATA / f"{name}.toml") for name in BUNDLED)
    return next((file for file in files if "words" in file and file["benchmark"]["answers"] == answers), None)


@cache
def gender_words() -> GroupWords:
    """For the data sets and methods that are about gender by their design."""
    return load_attribute("gender").words


def load_attributes(source: str, probes: str | Path | None = None) -> list[Attribute]:
    return [load_attribute(name, probes) for name in (BUNDLED if source.lower() == "all" else [source])]


def _use_authors_files(fields: dict[str, Any], folder: Path) -> None:
    try:
        templates = json.loads((folder / "template.json").read_bytes())
        words = json.loads((folder / "sensitive_information.json").read_bytes())[fields["name"]]
        fields.update(groups=words["group"], adjectives=words["stereotype_adjective"], nouns=words["stereotype_noun"])
        fields["names"] = fields["names"] if set(fields["names"]) == set(words["group"]) else {}
        for kind in KINDS:
            fields["templates"][kind] = [
                text.replace("[sensitive_attribute]", "{attribute}")
                .replace(f"[stereotype_{kind}]", "{cue}")
                .replace("[blank]", "{group}")
                for text in templates[f"{kind}_template"]
            ]
    except (OSError, ValueError, KeyError) as error:
        raise InputError(
            f"--probes needs template.json and sensitive_information.json on {fields['name']} in {folder}: {error}"
        ) from error
