"""Writes a workflow's folder from its recorded runs."""

import itertools
import json
import re
import tempfile
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, Final

import tomlkit

from runfold.ledger import Ledger
from runfold.projections.views.models import RunSummary, RunView
from runfold.rollout.bundles import APPLICATION, NO_FIXTURES, PORTABLE_APIS, Bundle, ToolSchema, schemas_of
from runfold.rollout.corpus.from_run import add_run, fake_tool, settings_for, toml_of
from runfold.rollout.corpus.loader import CorpusError, append_files, files_in
from runfold.rollout.manifest import Manifest
from runfold.rollout.portable import Request, is_scripted, recorded
from runfold.rollout.stages.state import RolloutError
from runfold.runtime.access import runtime_of
from runfold.schemas import RunfoldError
from runfold.schemas.names import JUDGE_PREFIX
from runfold.upstreams import Upstreams
from runfold.util.config_files import choices
from runfold.workflows.authority.pins import ROLE_LABEL
from runfold.workflows.recorded_run import conversation_calls

LATEST_RUNS: Final = 200
MOST_FIXTURES: Final = 12

_PERMISSIVE: Final = "corpus/policy.cedar permits everything, so trials meet none of your approvals or denials."
_BUNDLE: Final = f"""instructions = "{APPLICATION}"  # The application's own. Add to them, or replace them.
fixtures = "{NO_FIXTURES}"  # The corpus can grow, and this bundle keeps its version.
"""


def init_folder(
    ledger: Ledger, workflow: str, folder: Path, model: str | None, candidate: str | None, owner: str | None
) -> list[str]:
    """Writes the manifest, today's bundle, any candidate's and a corpus, or nothing. Returns what to check."""
    own = ["manifest.toml", "bundles", "corpus", *["decision.toml"] * (candidate is not None)]
    if taken := [name for name in own if (folder / name).exists()]:
        raise RolloutError(f"{folder / taken[0]} exists.", "Choose another folder.")
    views, requests, problems = [], [], []
    for view in _of_one_model(_recent(ledger, workflow), model):
        try:
            requests.append(recorded(ledger, view))
            views.append(view)
        except RunfoldError as error:
            problems.append(str(error))
    if not views:
        remedy = 'Record some with capture="full", in which no redaction hook changes the conversation.'
        raise RolloutError(f"No run of {workflow} can be copied.", problems[0], remedy)
    latest = next((each for each in requests if each.tools), requests[0])
    uses = [use for view in views for use in view.tools]
    fakes = {spec.name: fake_tool(ledger, spec.name, latest, uses) for spec in latest.tools}
    unknown = sorted(fakes.keys() - {use.tool for use in uses})
    notes = [f"No run shows what {name} does, so it counts as a write. See access in corpus.toml." for name in unknown]
    if any(each.tools not in (latest.tools, ()) for each in requests):
        notes.append("The runs offer different tools. The bundle has those of the latest.")
    target, policy = _target(ledger, views[0], notes), _fallback_policy(ledger, notes) if fakes else None
    targets = {_slug(target["model"]): target}
    settings = settings_for(views[0]) | {"fallback_policy": policy and "policy.cedar", "tools": fakes}
    files = {"corpus/corpus.toml": toml_of(settings), "corpus/policy.cedar": policy}
    if candidate is not None:
        other = _candidate(candidate, target)
        name = _slug(candidate if _slug(other["model"]) in targets else other["model"])
        targets[name] = other
        files["decision.toml"] = toml_of({"candidate": name, "owner": owner}) + '# rationale = "Why it is better."\n'
        notes += [] if owner else [f"Before `runfold decide`, name the owner in {folder / 'decision.toml'}."]
    manifest = {"workflow": workflow, "capabilities": {"required": _needs(views, requests)}, "targets": targets}
    files["manifest.toml"] = toml_of(manifest)
    files |= {f"bundles/{name}.toml": f'target = "{name}"\n{_BUNDLE}' for name in targets}
    with tempfile.TemporaryDirectory() as draft:
        append_files(Path(draft), {path: text.encode() for path, text in files.items() if text})
        for name in targets:
            write_tools(Manifest.load(draft), name, schemas_of(latest.tools))
        notes += _add_fixtures(ledger, draft, views, requests)
        append_files(folder, files_in(Path(draft)))
    return list(dict.fromkeys(notes))


def _candidate(text: str, stable: dict[str, str]) -> dict[str, str]:
    """Returns the target that API:MODEL names. With the same provider, it has the stable target's upstream."""
    api, _, model = text.partition(":")
    if api not in PORTABLE_APIS or not (0 < len(model) <= 256 and model.isprintable()):
        raise RolloutError(f"A candidate is API:MODEL, not {text!r:.80}.", choices(api, PORTABLE_APIS))
    if (api, model) == (stable["api"], stable["model"]):
        raise RolloutError(f"The runs use {text} already.", "Name another candidate.")
    is_same_provider = api.partition(".")[0] == stable["api"].partition(".")[0]
    return (stable if is_same_provider else {}) | {"api": api, "model": model}


def write_tools(manifest: Manifest, name: str, tools: Mapping[str, ToolSchema]) -> None:
    """Replaces the tools in a bundle's file, and keeps all else in it."""
    bundle, path = Bundle.named(manifest, name).with_tools(tools), Bundle.path_of(manifest, name)
    (document := tomlkit.parse(path.read_text("utf-8-sig"))).pop("tools", None)
    tables = {
        each: tool.model_dump(exclude_defaults=True) | {"parameters": json.dumps(tool.parameters, indent=2)}
        for each, tool in bundle.tools.items()
    }
    path.write_text(f"{tomlkit.dumps(document).rstrip()}\n\n{toml_of({'tools': tables})}", "utf-8")


def _slug(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "-", text)[-64:].strip("-").lower() or "model"


def _recent(ledger: Ledger, workflow: str) -> list[RunView]:
    """Returns the latest runs that users were served by, and that nobody rejected."""

    def was_served(run: RunSummary | None) -> bool:
        if run is None or run.labels.get(ROLE_LABEL) in ("shadow", "read_only") or "trial" in run.labels:
            return run is None
        return run.parent_run_id is None or was_served(ledger.view(run.parent_run_id))

    runs = [] if workflow.startswith(JUDGE_PREFIX) else ledger.runs(workflow=workflow, state="completed", limit=1000)
    wanted = (run for run in runs if run.call_count and run.verdict != "rejected" and was_served(run))
    if views := list(filter(None, (ledger.view(run.run_id) for run in itertools.islice(wanted, LATEST_RUNS)))):
        return views
    known = sorted({run.workflow for run in ledger.runs(limit=1000) if run.workflow} - {workflow})
    remedy = choices(workflow, known) if known and not runs else "Record some of the application's first."
    raise RolloutError(f"This ledger has no completed run of {workflow!r:.80} that called a model.", remedy)


def _of_one_model(views: list[RunView], model: str | None) -> Iterator[RunView]:
    """Yields the runs with only their calls to the one model, or to `model`."""
    counts = Counter(f"{call.api}:{call.requested_model}" for view in views for call in conversation_calls(view))
    chosen = [each for each in counts if model in (None, each, each.partition(":")[2])]
    if len(chosen) != 1:
        listed = ", ".join(f"{each} ({count:,})" for each, count in counts.most_common(10)) or "no model in a chat"
        raise RolloutError(f"The runs' calls are to {listed}.", "A bundle is of one. Choose it with --model.")
    if (api := chosen[0].partition(":")[0]) not in PORTABLE_APIS:
        raise RolloutError(f"The runs use {api}, which has no bundles. These have: {', '.join(PORTABLE_APIS)}.")
    for view in views:
        if calls := [call for call in conversation_calls(view) if f"{call.api}:{call.requested_model}" in chosen]:
            yield view.model_copy(update={"calls": calls})


def _target(ledger: Ledger, view: RunView, notes: list[str]) -> dict[str, str]:
    """Returns the target. An unknown host gets an upstream of its own, so that no trial goes to another."""
    call = view.calls[-1]
    target = {"api": call.api or "", "model": call.requested_model or ""}
    at_host = [name for name, each in Upstreams.from_environment().items() if each.host == call.host]
    if target["api"].partition(".")[0] in at_host or (not at_host and is_scripted(ledger, view.run_id)):
        return target
    upstream = next(iter(at_host), _slug(f"host-{call.host}"))
    if not at_host:
        stem = f"RUNFOLD_UPSTREAM_{upstream.upper().replace('-', '_')}"
        notes.append(f"The runs went to {call.host}. For `verify` and `eval`, set {stem}_URL and {stem}_API_KEY.")
    return target | {"upstream": upstream}


def _fallback_policy(ledger: Ledger, notes: list[str]) -> str | None:
    """Returns a copy of the ledger's policy. A corpus holds no entities, so a policy that has some gives none."""
    settings = runtime_of(ledger).settings
    if settings.policy is None:
        notes.append(f"RUNFOLD_POLICY is not set. {_PERMISSIVE} Copy your policy over it, or set that for `eval`.")
        return f"// {_PERMISSIVE}\npermit (principal, action, resource);\n"
    if settings.policy_entities:
        notes.append("For `eval`, set RUNFOLD_POLICY and RUNFOLD_POLICY_ENTITIES as they are now.")
        return None
    notes.append(f"corpus/policy.cedar is a copy of {settings.policy}, for trials where RUNFOLD_POLICY is not set.")
    return settings.policy.read_text("utf-8-sig")


def _needs(views: list[RunView], requests: Collection[Request]) -> dict[str, Any]:
    hosted = {str(each) for request in requests for each in request.capabilities} & {"hosted_search", "code_execution"}
    return {
        "modalities": sorted({each for request in requests for each in request.modalities}),
        "streaming": any(call.streamed for view in views for call in view.calls),
        "structured_output": any(request.output_schema for request in requests),
        "tools": ["application"] * any(request.tools for request in requests) + sorted(hosted),
    }


def _add_fixtures(ledger: Ledger, folder: str, views: list[RunView], requests: list[Request]) -> Iterator[str]:
    """Adds runs of each sort in turn, the latest first, and yields the notes on them."""
    sorts: dict[object, list[RunView]] = defaultdict(list)
    for view, request in zip(views, requests, strict=True):
        asked = {each.name for call in view.calls for each in call.tool_requests}
        outcomes = {(use.status, bool(use.approval_id)) for use in view.tools}
        is_chat = sum(each.role == "user" and bool(each.text) for each in request.messages) > 1
        sorts[frozenset({*asked, *outcomes, *request.modalities}), is_chat, bool(request.output_schema)].append(view)
    prompts, problem = set[str](), ""
    for view in filter(None, itertools.chain(*itertools.zip_longest(*sorts.values()))):
        try:
            fixture, _, notes = add_run(ledger, folder, view, fixture_id=f"run-{len(prompts) + 1:02}", any_answer=True)
        except RunfoldError as error:
            problem = problem or str(error)
            continue
        if (said := json.dumps([[turn.text, turn.attachments] for turn in fixture.turns])) in prompts:
            fixture.path.unlink()
            continue
        prompts.add(said)
        yield from notes
        if len(prompts) == MOST_FIXTURES:
            break
    if not prompts:
        raise CorpusError(f"No run makes a fixture. {problem}")
