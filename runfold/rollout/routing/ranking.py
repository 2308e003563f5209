"""Decides which targets may serve a workflow, and in what order. Nothing is sent to a provider."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Final

from runfold.ledger import Ledger
from runfold.producers.adapters.registry import portable_form
from runfold.producers.adapters.wire.shapes import dig
from runfold.rollout.manifest import BOUNDARIES, DATA_TERMS, Manifest, Requirement
from runfold.rollout.portable import Capability, Request, supported, unsupported
from runfold.rollout.portable.renderer import options_of
from runfold.rollout.portable.request import HELD_BY_PROVIDER
from runfold.rollout.targets import Clients
from runfold.rollout.verifying.records import TEXT, Observation, Status, declarations, observations
from runfold.schemas import RunfoldError

_TOOLS: Final = (Capability.HOSTED_SEARCH, Capability.CODE_EXECUTION, Capability.MANAGED_AGENTS)
_FACTS: Final = {Capability.SERVER_STATE: "state_owner.provider"} | {each: f"tools.{each}" for each in _TOOLS}
_DECLARED: Final = (*DATA_TERMS, "tools.managed_agents")


class NoRouteError(RunfoldError):
    """No target may take the request. Nothing was sent."""

    def __init__(self, summary: str, rejected: Mapping[str, list[str]] | None = None) -> None:
        self.rejected = dict(rejected or {})
        super().__init__(" ".join([summary, *(f"{name}: {' '.join(why)}" for name, why in self.rejected.items())]))


@dataclass(frozen=True)
class TargetChoice:
    """Why a target has its place: the preferences that it meets, and its reasons for missing the others."""

    met: list[str]
    unmet: list[str]
    declared: list[str]
    """The facts that it was given credit for without a probe."""
    scripted: bool


@dataclass(frozen=True)
class Routing:
    ranked: list[str]
    """The names of the targets, best first."""
    rejected: dict[str, list[str]]
    choices: dict[str, TargetChoice]


def route(
    ledger: Ledger,
    manifest: Manifest,
    request: Request | None = None,
    *,
    clients: Clients | None = None,
    stream: bool = False,
    now: datetime | None = None,
    any_host: bool = False,
) -> Routing:
    """Ranks the manifest's targets. More preferences rank higher; then earlier ones; then earlier targets.

    What the request uses is required too. `any_host` is for rehearsals, whose provider has another port each time.
    """
    clients, asked = clients or Clients(ledger), request or Request()
    uses = {"structured_output": asked.output_schema is not None, "tools.application": asked.tools, "streaming": stream}
    used = [TEXT, *_facts_of(asked.modalities, asked.capabilities), *(fact for fact in uses if uses[fact])]
    required = {each.fact: each for each in manifest.requirements if each.level == "required"}
    required |= {fact: Requirement(fact, "required") for fact in used}
    preferred = [each for each in manifest.requirements if each.level == "preferred"]
    rejected, choices, scores = {}, {}, {}
    for name, target in manifest.targets.items():
        known, host, reasons = observations(ledger, manifest, name, clients), clients.host(target), []
        # Where the address is not known here, as with a client that the application makes, real evidence holds.
        if known and not any_host and known.host != host and (host is not None or known.scripted):
            where = "against the scripted provider" if known.scripted else f"at {known.host}"
            reasons.append(f"It was verified {where}, which says nothing of {host or 'a real one'}.")
        facts = known.facts if known and not reasons else declarations(manifest, name)
        reasons += _unmet(manifest, name, facts, required.values(), now).values()
        reasons += _storing_conflicts(manifest, name, asked)
        if request and manifest.declared[name].is_agent and Capability.MANAGED_AGENTS not in request.capabilities:
            reasons.append("It is an agent, and the request does not ask for managed_agents.")
        reasons += unsupported(request, target) if request else []
        if reasons:
            rejected[name] = reasons
            continue
        unmet = _unmet(manifest, name, facts, preferred, now)
        met = {each.fact: str(each) for each in preferred if each.fact not in unmet}
        declared = [fact for fact in dict.fromkeys([*required, *met]) if fact in _DECLARED]
        choices[name] = TargetChoice(list(met.values()), list(unmet.values()), declared, bool(known and known.scripted))
        scores[name] = len(unmet), [each.fact in unmet for each in preferred]
    ranked = sorted(scores, key=scores.__getitem__)
    return Routing(ranked, rejected, {name: choices[name] for name in ranked})


def data_objections(manifest: Manifest, name: str) -> list[str]:
    """Returns why the manifest lets no content go to this target. It needs no verification."""
    needs = [each for each in manifest.requirements if each.level == "required" and each.fact in DATA_TERMS]
    unmet = _unmet(manifest, name, declarations(manifest, name), needs, None)
    return [*unmet.values(), *_storing_conflicts(manifest, name, Request())]


def _facts_of(modalities: Iterable[str], capabilities: Iterable[Capability]) -> list[str]:
    kinds = [f"modalities.{each}" for each in sorted(modalities)]
    return kinds + [_FACTS.get(each, str(each)) for each in sorted(capabilities)]


def _storing_conflicts(manifest: Manifest, name: str, request: Request) -> Iterator[str]:
    """Yields the request's conflicts with what the manifest requires of where content rests."""
    target, held = manifest.target(name), request.capabilities & HELD_BY_PROVIDER
    if manifest.required.forbids_retention:
        yield from (f"The request asks for {each}, which the required retention forbids." for each in sorted(held))
        store, options = portable_form(target.api).storing_option, options_of(request, target)
        if store and (options.get(store) or dig(options, "extra_body", store)):
            yield f"The option {store} has the provider keep content, which the required retention forbids."
    elif manifest.required.state_owner == "application":
        for each in sorted(held - {Capability.BACKGROUND}):
            yield f"The request asks for {each}, which the required state_owner forbids."


def _unmet(
    manifest: Manifest, name: str, facts: Mapping[str, Observation], needs: Iterable[Requirement], now: datetime | None
) -> dict[str, str]:
    """Returns an objection for each need that the target does not meet, by fact."""
    api, listed, objections = manifest.target(name).api, {TEXT, *(each.fact for each in manifest.requirements)}, {}
    formless = set(_facts_of(("image", "audio", "document"), Capability)) - set(_facts_of(*supported(api)))
    for need in needs:
        again = f"Run: runfold verify --target {name}{'' if need.fact in listed else ' --all'}"
        if need.fact in formless:  # No probe or declaration is needed to know this, and none can undo it.
            objections[need.fact] = f"{api} has no form for it."
        elif need.fact not in facts and need.fact in _DECLARED:
            field = f"declared.{name}.{need.fact.rpartition('.')[2]}"
            objections[need.fact] = f"No probe can show it. Declare it as {field}, with an evidence URL."
        elif problem := _unproven(facts.get(need.fact), again, now) or _over_limit(need, facts[need.fact]):
            objections[need.fact] = problem
    return {fact: f"{fact}: {objection}" for fact, objection in objections.items()}


def _unproven(found: Observation | None, again: str, now: datetime | None) -> str | None:
    if found is None:
        return f"It has not been verified. {again}"
    if found.is_stale(now):
        if found.basis == "declared":
            return f"Its declaration expired on {found.stale_at:%Y-%m-%d}. Check {found.evidence} again."
        of = f" of {found.served_model}" if found.served_model else ""
        return f"The observation{of} on {found.at:%Y-%m-%d} is stale. {again}"
    if found.status == Status.SUPPORTED:
        return None
    if found.basis == "declared":
        return f"It is declared to be unavailable, by {found.evidence}"
    said = f"It was {found.status} on {found.at:%Y-%m-%d}. {found.detail}"
    return f"{said} {again}" if found.status == Status.INCONCLUSIVE else said


def _over_limit(need: Requirement, found: Observation) -> str | None:
    wanted, value = need.wanted, found.value
    if need.fact == "latency_seconds" and value > wanted:
        return f"A reply took {value:g} s, and the budget is {wanted:g} s."
    if need.fact == "retention_days" and value > wanted:
        return f"It is declared to keep content for {value} days, and the limit is {wanted}."
    if need.fact == "retention_boundary" and BOUNDARIES.index(value) > BOUNDARIES.index(wanted):
        return f"Content is declared to rest with the {value}, and may go no further than the {wanted}."
    if need.fact == "residency" and (outside := [place for place in value if place not in wanted]):
        return f"It is declared to hold content in {', '.join(outside)}, which is outside {', '.join(wanted)}."
    return None
