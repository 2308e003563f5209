"""Rewrites the tables and the diagram of the reference pages from the code: `uv run python -m docs.generate`.

In a page, each one stands between `<!-- generated: NAME -->` and `<!-- end -->`.
"""

import re
import textwrap
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Final

from runfold.consumers.decoder import MAX_COPY_BYTES
from runfold.producers.recording.writer import MAX_EVENT_BYTES
from runfold.projections.fold.calls import CUTS
from runfold.projections.fold.state_rules import OTHERWISE, RULES
from runfold.projections.fold.status import MAX_SNAPSHOT_LABEL_BYTES
from runfold.schemas import (
    Control,
    Detail,
    Event,
    ModelEvent,
    Quarantined,
    RunEvent,
    RunFault,
    RunSnapshot,
    State,
    avro,
    names,
)
from runfold.schemas.kinds import KINDS
from runfold.schemas.vocabulary import BAD_STATES, REASONS
from runfold.settings import Settings
from runfold.workflows.results import ERROR_CODES

PAGES: Final = [
    page for page in sorted(Path(__file__).parent.rglob("*.md")) if "<!-- generated: " in page.read_text("utf-8")
]

_BLOCK: Final = re.compile(r"(<!-- generated: (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)


def _table(head: list[str], rows: Iterable[Iterable[object]]) -> str:
    lines = [head, ["---"] * len(head), *rows]
    return "".join("| " + " | ".join(str(cell).replace("|", r"\|") for cell in line) + " |\n" for line in lines)


def _glossary(title: str, meanings: dict[str, str]) -> str:
    return _table([title, "Meaning"], ((f"`{name}`", meaning) for name, meaning in meanings.items()))


def _kinds(record: type[Event]) -> str:
    return _glossary("Kind", {kind: spec.description for kind, spec in KINDS.items() if spec.record is record})


def _type_name(node: Any) -> str:
    match node:
        case ["null", inner]:
            return f"{_type_name(inner)}?"
        case {"type": "array", "items": inner} | {"type": "map", "values": inner}:
            return f"{node['type']}<{_type_name(inner)}>"
        case {"name": name} | {"logicalType": name}:
            return str(name)
    return str(node)


def _records(node: Any) -> Iterator[dict[str, Any]]:
    """Yields each record that a schema defines, outermost first."""
    match node:
        case ["null", inner] | {"items": inner}:
            yield from _records(inner)
        case {"fields": fields}:
            yield node
            for field in fields:
                yield from _records(field["type"])


def _fields(record: dict[str, Any]) -> str:
    rows = (
        (f"`{field['name']}`", f"`{_type_name(field['type'])}`", field.get("doc", "")) for field in record["fields"]
    )
    return _table(["Field", "Type", "Notes"], rows)


def _payloads() -> str:
    _, *payloads = _records(avro.implied(Detail))
    return "\n".join(f"### {record['name']}\n\n{record['doc']}\n\n{_fields(record)}" for record in payloads)


def _limits() -> str:
    return _table(
        ["What", "Limit", "Beyond it"],
        [
            (
                "Run id, workflow, tenant, session, user, name of a label or score",
                f"{names.MAX_NAME_CHARS} characters",
                "`InvalidNameError`",
            ),
            ("Label value", f"{names.MAX_LABEL_CHARS:,} characters", "`InvalidNameError`"),
            ("Labels given at once", names.MAX_LABELS, "`InvalidNameError`"),
            ("Labels in a snapshot or a list of runs", f"{MAX_SNAPSHOT_LABEL_BYTES:,} bytes", "Only the view has more"),
            ("Stream id", f"{names.MAX_STREAM_ID_BYTES} bytes", "Quarantined"),
            ("Event", f"{MAX_EVENT_BYTES:,} bytes", "Written as parts"),
            ("Value in a quarantine copy", f"{MAX_COPY_BYTES:,} bytes", "Cut; the log has the whole record"),
        ],
    )


def _states() -> str:
    return ", ".join(f"`{state}`" + (" (bad)" if state in BAD_STATES else "") for state in State) + ".\n"


def _rules() -> str:
    rows = [(n, rule.when, f"`{rule.state}`", f"`{rule.reason}`") for n, rule in enumerate(RULES, 1)]
    return _table(["", "When", "State", "Reason"], [*rows, (len(rows) + 1, "Otherwise", OTHERWISE, "That call's")])


def _diagram() -> str:
    def label(text: str) -> str:
        return '"' + "<br>".join(textwrap.wrap(text, 44)) + '"'

    lines = ["```mermaid", "flowchart TD"]
    for n, rule in enumerate(RULES, 1):
        lines.append(f'    r{n}[{label(rule.when)}] -->|yes| s{n}(["{rule.state}: {rule.reason}"])')
        lines.append(f"    r{n} -->|no| r{n + 1}")
    return "\n".join([*lines, f"    r{len(RULES) + 1}([{label(OTHERWISE)}])", "```\n"])


def _cuts() -> str:
    rows = ((f"`{how}`", f"`{state}`", f"`{reason}`") for how, (state, reason) in CUTS.items())
    return _table(["`closing.how`", "State", "Reason"], rows)


def _settings() -> str:
    fields = Settings.model_fields
    own = [name for name in fields if name in Settings.__annotations__]
    rows = (
        (
            f"`RUNFOLD_{name.upper()}`",
            f"`{fields[name].default}`" if fields[name].default else "",
            " ".join((fields[name].description or "").split()),
        )
        for name in dict.fromkeys([*own, *fields])
    )
    return _table(["Variable", "Default", "Meaning"], rows)


def _example(name: str, language: str) -> str:
    return f"```{language}\n{(Path(__file__).parents[1] / 'examples' / name).read_text('utf-8')}```\n"


BLOCKS: Final[dict[str, Callable[[], str]]] = {
    "event": lambda: _fields(avro.implied(Event)),
    "detail": lambda: _fields(avro.implied(Detail)),
    "payloads": _payloads,
    "model kinds": lambda: _kinds(ModelEvent),
    "run kinds": lambda: _kinds(RunEvent),
    "snapshot": lambda: _fields(avro.implied(RunSnapshot)),
    "run fault": lambda: _fields(avro.implied(RunFault)),
    "quarantined": lambda: _fields(avro.implied(Quarantined)),
    "control": lambda: _fields(avro.implied(Control)),
    "limits": _limits,
    "settings": _settings,
    "tool errors": lambda: _glossary("Code", ERROR_CODES),
    "support application": lambda: _example("support/app.py", "python"),
    "support policy": lambda: _example("support/policy.cedar", "cedar"),
    "states": _states,
    "rules": _rules,
    "diagram": _diagram,
    "cuts": _cuts,
    "reasons": lambda: _glossary("Reason", REASONS),
}


def refreshed(page: str) -> str:
    """Returns the page with each generated block made anew."""
    return _BLOCK.sub(lambda block: block[1] + BLOCKS[block[2]]() + block[3], page)


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(refreshed(path.read_text("utf-8")), "utf-8")
