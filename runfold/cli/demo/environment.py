"""What a scenario runs in: the user's ledger, a scripted provider, and the three SDKs between them."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Final

from anthropic import Anthropic
from google import genai
from openai import OpenAI

from runfold.cli.output.phrases import listed
from runfold.examples.refunds.workflow import POLICY
from runfold.ledger import Ledger
from runfold.projections.views.models import RunView
from runfold.run import Run
from runfold.runtime.access import runtime_of
from runfold.schemas.demo_ids import new_demo_id
from runfold.schemas.vocabulary import Reason, State
from runfold.settings import Settings
from runfold.testing import ScriptedProvider

_SDK_VARIABLES: Final = ("OPENAI_", "AZURE_OPENAI_", "ANTHROPIC_", "GEMINI_", "GOOGLE_")
_KEY: Final = "not-a-real-key"
_READS: Final = '@id("reads") permit (principal, action in Action::"read", resource);'

Note = tuple[str, str]
"""A label, and what was seen on the way."""


@dataclass(frozen=True)
class Scenario:
    name: str
    """The end of its run's id."""
    title: str
    description: str
    action: Callable[["DemoEnvironment", str], Iterable[Note]]
    """What the application does, in the run of this id."""
    state: State
    reason: Reason | None
    writes: bool = False


@dataclass(frozen=True)
class ScenarioResult:
    scenario: Scenario
    notes: list[Note]
    run: RunView

    @property
    def fault(self) -> str | None:
        """Says how the ledger contradicts the scenario, if it does."""
        expected, found = (self.scenario.state, self.scenario.reason), (self.run.state, self.run.reason)
        if found == expected:
            return None
        return f"The run {self.run.run_id} should read {listed(*expected)}, but reads {listed(*found)}."


@dataclass(frozen=True)
class DemoEnvironment:
    ledger: Ledger
    provider: ScriptedProvider
    openai: OpenAI
    anthropic: Anthropic
    gemini: genai.Client
    demo_id: str
    """Distinguishes this demo's runs from an earlier one's."""

    def run_scenario(self, scenario: Scenario) -> ScenarioResult:
        run_id = f"demo-{self.demo_id}-{scenario.name}"
        return ScenarioResult(scenario, list(scenario.action(self, run_id)), self.ledger.wait(run_id))

    def enter(self, run_id: str, *, consequential: bool = False) -> Run:
        return self.ledger.run("demo", run_id=run_id, labels={"demo": self.demo_id}, consequential=consequential)

    @property
    def can_write(self) -> bool:
        return runtime_of(self.ledger).tool_context.is_shared


@contextlib.contextmanager
def open_environment() -> Iterator[DemoEnvironment]:
    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        policy = Path(enter(TemporaryDirectory()), POLICY.name)
        policy.write_text(POLICY.read_text() + _READS)
        # The user's settings say where to record. Those that would change what is recorded are put aside.
        settings = Settings.load(
            capture="full", allow=frozenset(), expire_after=300, policy=policy, policy_entities=None
        )
        enter(_without_sdk_variables())
        if settings.kafka:
            from runfold.consumers.inline import folding

            enter(folding(settings))
        ledger, provider = enter(Ledger(settings)), enter(ScriptedProvider())
        url, direct = provider.url, {"trust_env": False}
        gemini_options = ledger.genai_options(base_url=url, client_args=direct, async_client_args=direct)
        yield DemoEnvironment(
            ledger,
            provider,
            enter(OpenAI(base_url=f"{url}/v1", api_key=_KEY, http_client=ledger.http_client(**direct))),
            enter(Anthropic(base_url=url, api_key=_KEY, http_client=ledger.http_client(**direct))),
            enter(genai.Client(api_key=_KEY, http_options=gemini_options)),
            new_demo_id(),
        )


@contextlib.contextmanager
def _without_sdk_variables() -> Iterator[None]:
    """Hides the SDKs' variables. They hold keys, headers and endpoints, and not all have an argument."""
    hidden = {name: os.environ.pop(name) for name in list(os.environ) if name.upper().startswith(_SDK_VARIABLES)}
    try:
        yield
    finally:
        os.environ.update(hidden)
