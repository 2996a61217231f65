"""The data files in rules/, and the conditions that they are written in."""

import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib.resources import files

from packaging.specifiers import SpecifierSet

from whynan.base.schema import Json

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

Facts = dict[str, str]
Conditions = Mapping[str, str | bool]

_FOLDER = files("whynan.stack") / "rules"
_NOT_RULES = ("tables.toml", "readings.toml")
_RELEASE = re.compile(r"\d{1,20}(?:\.\d{1,20}){0,3}")
# A bare major number of these stands for any of its releases.
_VAGUE = ("cuda", "toolkit", "cudnn", "driver", "macos")


@dataclass(frozen=True)
class Rule:
    name: str
    topic: str
    severity: str
    when: list[Conditions]
    unless: list[Conditions]
    summary: str
    fix: str
    source: str
    causes: list[str]
    ops: str | None = None


@cache
def load(name: str) -> Json:
    return tomllib.loads((_FOLDER / name).read_text(encoding="utf-8"))


@cache
def rules() -> dict[str, Rule]:
    names = sorted(file.name for file in _FOLDER.iterdir() if file.name.endswith(".toml"))
    return {
        name: _rule(name, fields) for file in names if file not in _NOT_RULES for name, fields in load(file).items()
    }


def _rule(name: str, fields: Json) -> Rule:
    when = fields["when"] if isinstance(fields["when"], list) else [fields["when"]]
    return Rule(**{"name": name, "topic": name, "unless": [], **fields, "when": when})


def holds(conditions: Conditions, facts: Facts) -> bool:
    return all(_holds(fact, wanted, facts) for fact, wanted in conditions.items())


def _holds(fact: str, wanted: str | bool, facts: Facts) -> bool:
    """Whatever is not known fails a condition, so a rule never fires on a guess."""
    if isinstance(wanted, bool):
        return (fact in facts) == wanted
    if fact not in facts:
        return False
    if not wanted.startswith(("<", ">", "==", "!=")):
        return search(wanted, facts[fact]) is not None
    release = _RELEASE.match(facts[fact])
    if release is None or not all(name in facts for name in re.findall(r"\{(\w+)\}", wanted)):
        return False
    ends = [release[0], f"{release[0]}.999"] if fact in _VAGUE and "." not in release[0] else [release[0]]
    if len(ends) > 1 and wanted.startswith("!="):
        wanted = wanted.format_map(facts).partition(".")[0] + ".*"
    return all(end in _specifier(wanted.format_map(facts)) for end in ends)


_specifier = lru_cache(maxsize=1024)(SpecifierSet)


@lru_cache(maxsize=256)  # the same text is searched once for each card
def search(pattern: str, text: str) -> re.Match[str] | None:
    return re.search(pattern, text, re.IGNORECASE | re.MULTILINE)
