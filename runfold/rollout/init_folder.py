"""Writes a workflow's folder from its recorded runs."""

import itertools
import json
import re
import shutil
import tempfile
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Final

import tomlkit

from runfold.producers.adapters.registry import APIS
from runfold.projections.views.models import CallView, RunSummary, RunView
from runfold.rollout.bundles import APPLICATION, NO_FIXTURES, Bundle, ToolSchema, schemas_of
from runfold.rollout.corpus.from_run import add_view, fake_tool, request_of, settings_for, toml_of
from runfold.rollout.corpus.loader import CorpusError
from runfold.rollout.manifest import Manifest
from runfold.rollout.portable import Request, is_scripted
from runfold.rollout.stages.log import RolloutLog
from runfold.rollout.stages.state import RolloutError
from runfold.schemas import Api, RunfoldError
from runfold.schemas.names import JUDGE_PREFIX
from runfold.upstreams import Upstreams
from runfold.util.config_files import choices
from runfold.workflows.authority.pins import ROLE_LABEL
from runfold.workflows.recorded_run import conversation_calls

if TYPE_CHECKING:
    from runfold.ledger import Ledger

LATEST_RUNS: Final = 200
MOST_FIXTURES: Final = 12

_APIS: Final = [api.value for api in Api if APIS[api].portable]
_POLICY: Final = "// For trials on a ledger without a policy. Set RUNFOLD_POLICY to try them under your own.\n"
_BUNDLE: Final = f"""instructions = "{APPLICATION}"  # The application's own. Add to them, or replace them.
fixtures = "{NO_FIXTURES}"  # The corpus can grow, and this bundle keeps its version.
"""


def init_folder(
    ledger: "Ledger", workflow: str, folder: Path, *, model: str | None = None, reads: Collection[str] = ()
) -> list[str]:
    """Writes the manifest, today's bundle and a corpus, or nothing. Returns what a person should check."""
    if taken := [name for name in ("manifest.toml", "bundles", "corpus") if (folder / name).exists()]:
        raise RolloutError(f"{folder / taken[0]} exists.", "Choose another folder, or add to it with --candidate.")
    views, requests, problems = _of_one_model(_recent(ledger, workflow), model), {}, []
    for view in views:
        try:
            requests[view.run_id] = request_of(ledger, view)
        except RunfoldError as error:
            problems.append(str(error))
    if not requests:
        remedy = 'Record some with capture="full", in which no redaction hook changes the conversation.'
        raise RolloutError(f"No run of {workflow} can be copied.", problems[0], remedy)
    views = [view for view in views if view.run_id in requests]
    specs = next((each.tools for each in requests.values() if each.tools), ())
    uses = [use for view in views for use in view.tools]
    fakes = {spec.name: fake_tool(ledger, spec.name, spec, uses) for spec in specs}
    unknown = sorted(fakes.keys() - {use.tool for use in uses} - {*reads})
    for name in reads:
        if name not in fakes or any(use.tool == name and use.access == "write" for use in uses):
            raise RolloutError(f"The runs offer no tool {name!r:.80} that can be a read.", choices(name, fakes))
        fakes[name]["access"] = "read"
    notes = [
        f"No run shows what {name} does, so it counts as a write. See its access in corpus.toml." for name in unknown
    ]
    if any(each.tools not in (specs, ()) for each in requests.values()):
        notes.append("The runs offer different tools. The bundle has those of the latest.")
    target = _target(ledger, views[0], notes)
    name = _slug(target["model"])
    manifest = {"workflow": workflow, "capabilities": {"required": _needs(views, requests.values())}}
    files = {
        "manifest.toml": tomlkit.dumps(manifest | {"targets": {name: target}}),
        f"bundles/{name}.toml": f'target = "{name}"\n{_BUNDLE}',
        "corpus/corpus.toml": toml_of(settings_for(views[0]) | {"fallback_policy": "policy.cedar", "tools": fakes}),
        "corpus/policy.cedar": f"{_POLICY}permit (principal, action, resource);\n",
    }
    with tempfile.TemporaryDirectory() as draft:
        for path, text in files.items():
            Path(draft, path).parent.mkdir(exist_ok=True)
            Path(draft, path).write_text(text, "utf-8")
        write_tools(Manifest.load(draft), name, schemas_of(specs))
        notes += _add_fixtures(ledger, Path(draft), views, requests)
        shutil.copytree(draft, folder, copy_function=shutil.copyfile, dirs_exist_ok=True)
    return list(dict.fromkeys(notes))


def add_candidate(ledger: "Ledger", manifest: Manifest, api: str, model: str, owner: str | None = None) -> list[str]:
    """Adds a target, a copy of the stable bundle on it, and its decision.toml. Returns what is left to do."""
    state = RolloutLog(ledger, manifest.workflow, scripted=False).current()
    stable = Bundle.named(
        manifest, state.name_of(state.stable.version) if state.stable else next(iter(manifest.targets))
    )
    target = {"api": api, "model": model}
    if stable.target.upstream and api.partition(".")[0] == stable.target.provider:
        target["upstream"] = stable.target.upstream
    name = _slug(f"{api}-{model}" if _slug(model) in manifest.targets else model)
    path, decision = Bundle.path_of(manifest, name), manifest.folder / "decision.toml"
    if path.exists() or any((each.api, each.model) == (api, model) for each in manifest.targets.values()):
        raise RolloutError(f"{manifest.folder} has {api}:{model} already.")
    document, bundle = _document(manifest.path), _document(Bundle.path_of(manifest, stable.name))
    document["targets"][name], bundle["target"] = target, name
    manifest.path.write_text(tomlkit.dumps(document), "utf-8")
    path.write_text(tomlkit.dumps(bundle), "utf-8")
    if decision.exists():
        return [f'Before `runfold decide`, set candidate = "{name}" in {decision}.']
    signed = toml_of({"owner": owner}) if owner else '# owner = "who answers for it"\n'
    decision.write_text(
        f'candidate = "{name}"\n{signed}# rationale = "Why it should replace {stable.name}."\n', "utf-8"
    )
    return [] if owner else [f"Before `runfold decide`, name the owner in {decision}."]


def api_and_model(text: str) -> tuple[str, str]:
    api, _, model = text.partition(":")
    if api not in _APIS or not (0 < len(model) <= 256 and model.isprintable()):
        raise RolloutError(f"A candidate is API:MODEL, not {text!r:.80}.", choices(api, _APIS))
    return api, model


def write_tools(manifest: Manifest, name: str, tools: Mapping[str, ToolSchema]) -> None:
    """Replaces the tools in a bundle's file, and keeps all else in it."""
    bundle, path = Bundle.named(manifest, name).with_tools(tools), Bundle.path_of(manifest, name)
    (document := _document(path)).pop("tools", None)
    tables = {
        each: tool.model_dump(exclude_defaults=True) | {"parameters": json.dumps(tool.parameters, indent=2)}
        for each, tool in bundle.tools.items()
    }
    path.write_text(f"{tomlkit.dumps(document).rstrip()}\n\n{toml_of({'tools': tables})}", "utf-8")


def _document(path: Path) -> Any:
    return tomlkit.parse(path.read_text("utf-8-sig"))


def _slug(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "-", text)[-64:].strip("-").lower() or "model"


def _recent(ledger: "Ledger", workflow: str) -> list[RunView]:
    """Returns the latest runs that users were served by, and that nobody rejected."""

    def was_served(run: RunSummary | RunView | None) -> bool:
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


def _of_one_model(views: list[RunView], model: str | None) -> list[RunView]:
    """Returns the runs with only their calls to the one model, or to `model`."""

    def named(call: CallView) -> str:
        return f"{call.api}:{call.requested_model}"

    counts = Counter(named(call) for view in views for call in conversation_calls(view))
    chosen = [each for each in counts if model in (None, each, each.partition(":")[2])]
    if len(chosen) != 1:
        listed = ", ".join(f"{each} ({count:,})" for each, count in counts.most_common(10)) or "no model in a chat"
        raise RolloutError(f"The runs' calls are to {listed}.", "A bundle is of one. Choose it with --model.")
    if (api := chosen[0].partition(":")[0]) not in _APIS:
        raise RolloutError(
            f"The runs use {api}, which is recorded but has no bundles.", f"These have: {', '.join(_APIS)}."
        )
    own = ((view, [call for call in conversation_calls(view) if named(call) == chosen[0]]) for view in views)
    return [view.model_copy(update={"calls": calls}) for view, calls in own if calls]


def _target(ledger: "Ledger", view: RunView, notes: list[str]) -> dict[str, str]:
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


def _needs(views: list[RunView], requests: Collection[Request]) -> dict[str, Any]:
    hosted = {str(each) for request in requests for each in request.capabilities} & {"hosted_search", "code_execution"}
    needs = {
        "modalities": sorted({each for request in requests for each in request.modalities}),
        "streaming": any(call.streamed for view in views for call in view.calls),
        "structured_output": any(request.output_schema for request in requests),
        "tools": ["application"] * any(request.tools for request in requests) + sorted(hosted),
    }
    return {name: need for name, need in needs.items() if need}


def _add_fixtures(ledger: "Ledger", folder: Path, views: list[RunView], requests: dict[str, Request]) -> Iterator[str]:
    """Adds runs of each sort in turn, the latest first, and yields the notes on them."""
    sorts: dict[object, list[RunView]] = defaultdict(list)
    for view in views:
        request, asked = requests[view.run_id], {each.name for call in view.calls for each in call.tool_requests}
        outcomes = {(use.status, bool(use.approval_id)) for use in view.tools}
        is_chat = sum(each.role == "user" and bool(each.text) for each in request.messages) > 1
        sorts[frozenset({*asked, *outcomes, *request.modalities}), is_chat, bool(request.output_schema)].append(view)
    prompts, problem = set[str](), ""
    for view in filter(None, itertools.chain(*itertools.zip_longest(*sorts.values()))):
        try:
            added = add_view(ledger, folder, view, fixture_id=f"run-{len(prompts) + 1:02}", any_answer=True)
        except RunfoldError as error:
            problem = problem or str(error)
            continue
        if (said := json.dumps([[turn.text, turn.attachments] for turn in added.fixture.turns])) in prompts:
            added.fixture.path.unlink()
            continue
        prompts.add(said)
        yield from added.notes
        if len(prompts) == MOST_FIXTURES:
            break
    if not prompts:
        raise CorpusError(f"No run makes a fixture. {problem}")
