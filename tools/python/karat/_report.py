"""What a run found."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Failure:
    """`case` is the case line, after shrinking; `kind` is a word such as "wrong_value"."""

    case: str
    kind: str
    message: str
    kernel: str
    shrunk_from: str
    saved_as: str


@dataclass(frozen=True, repr=False)
class Report:
    """Prints as the karat program's failures and summary. `json` is the whole JSON report."""

    passed: int
    failed: int
    unsupported: int
    failures: list[Failure]
    notes: list[str]
    never_varied: list[str]
    never_returned: list[str]
    json: dict[str, Any]
    text: str
    known: int = 0

    @property
    def ok(self) -> bool:
        """Whether at least one case passed, none failed, and every known failure still fails."""
        has_stale_entry = any(entry["stale"] for entry in self.json["known_failures"].values())
        return self.passed > 0 and self.failed == 0 and not has_stale_entry

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return self.text


def _listed(notes: list[str], heading: str) -> list[str]:
    lists = (re.search(f": {heading}[^:]*: (.*)", note) for note in notes)
    return list(dict.fromkeys(name for found in lists if found for name in found[1].split(", ")))


def read_report(json: dict[str, Any], text: str, replay: Callable[[str], str]) -> Report:
    """`replay` writes the Python call that repeats a case, in place of the program's shell command."""
    for failure in json["failures"]:
        command, failure["replay"] = failure["replay"], replay(failure["case"])
        text = text.replace(f"{command}\n", f"{failure['replay']}\n")
    return Report(
        passed=json["summary"]["passed"],
        failed=json["summary"]["failed"],
        known=json["summary"]["known"],
        unsupported=json["summary"]["unsupported"],
        failures=[
            Failure(**{key: each[key] for key in Failure.__annotations__}) for each in json["failures"]
        ],
        notes=json["notes"],
        never_varied=_listed(json["notes"], "attributes never varied"),
        never_returned=_listed(json["notes"], "outputs never returned"),
        json=json,
        text=text.rstrip(),
    )
