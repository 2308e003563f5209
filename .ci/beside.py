"""Compares before.lock with uv.lock, and records one call of the framework that is named. .ci/beside runs it."""

import os
import sys
import tomllib
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from runfold import Ledger
from runfold.testing import Reply, ScriptedProvider

os.environ |= {
    "CREWAI_DISABLE_TELEMETRY": "true",
    "CREWAI_DISABLE_TRACKING": "true",
    "CREWAI_DISABLE_VERSION_CHECK": "true",
    "CREWAI_TRACING_ENABLED": "false",
    "OTEL_SDK_DISABLED": "true",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "HF_HUB_OFFLINE": "1",
    "NO_PROXY": "127.0.0.1",
}


def locked(name: str) -> set[tuple[str, str]]:
    return {(each["name"], each["version"]) for each in tomllib.loads(Path(name).read_text())["package"]}


def is_known(name: str, version: str) -> bool:
    """Returns whether this is the one change that the manual lists: no google-genai takes the newest tenacity."""
    required = map(Requirement, metadata.requires("google-genai") or ())
    return name == "tenacity" and any(each.name == name and version not in each.specifier for each in required)


def crewai(url: str) -> str:
    from crewai import LLM, Agent, Crew, Task

    llm = LLM(model="openai/gpt-4o", base_url=url, api_key="not-a-real-key")
    agent = Agent(role="Support", goal="Answer", backstory="Knows the orders.", llm=llm)
    task = Task(description="Is order 1042 refundable?", expected_output="Yes or no", agent=agent)
    return Crew(agents=[agent], tasks=[task], tracing=False).kickoff().raw


def litellm(url: str) -> str:
    import litellm

    litellm.telemetry = False
    messages = [{"role": "user", "content": "Is order 1042 refundable?"}]
    reply = litellm.completion("openai/gpt-4o", messages, api_base=url, api_key="not-a-real-key")
    return reply.choices[0].message.content


framework = sys.argv[1]
print(*(f"{each} {metadata.version(each)}" for each in (framework, "openai", "anthropic", "google-genai")), sep=", ")
before, after = locked("before.lock"), locked("uv.lock")
changed = sorted(before - after)
print(f"{len(before) - len(changed)} of {len(before)} locked versions are unchanged.")
for name, version in changed:
    print(f"{name} went from {version} to {dict(after).get(name)}.")
if unknown := [name for name, version in changed if not is_known(name, version)]:
    sys.exit(f"runfold must not change {', '.join(unknown)}.")

with Ledger() as ledger, ScriptedProvider(lambda request: Reply("Yes.")) as provider:
    ledger.instrument()
    with ledger.run("beside", run_id="r", consequential=True):
        answer = {"crewai": crewai, "litellm": litellm}[framework](f"{provider.url}/v1")
    view = ledger.wait("r")
    found = answer, len(provider.requests), [call.text for call in view.calls], view.state, len(ledger.runs())
    if found != (expected := ("Yes.", 1, ["Yes."], "completed", 1)):
        sys.exit(f"Expected {expected}, and found {found}.")
