"""Contracts from typed functions, and policies from Cedar files."""

import dataclasses
from decimal import Decimal
from typing import Annotated, Literal

import pydantic
import pytest
from anthropic.types import ToolParam
from google.genai import interactions, types
from openai.types.chat import ChatCompletionFunctionTool
from openai.types.responses import FunctionTool

from runfold import Ledger
from runfold.schemas import Api
from runfold.workflows import CedarPolicy, Question, Resource, WorkflowError, tool
from runfold.workflows.policy import Spent
from tests.apis import SDK_APIS


class Address(pydantic.BaseModel):
    city: str


@tool("read", ignore=["context"])
def quote(
    context: "NotImportable",  # noqa: F821
    to: Address,
    schema: Annotated[Decimal, pydantic.Field(gt=0, description="Kilograms.")],
    speed: Literal["slow", "fast"] = "slow",
) -> Decimal:
    """Price a parcel."""
    return schema * context


SDK_TYPES = {
    Api.OPENAI_RESPONSES: FunctionTool,
    Api.OPENAI_CHAT: ChatCompletionFunctionTool,
    Api.ANTHROPIC_MESSAGES: ToolParam,
    Api.GEMINI_INTERACTIONS: interactions.Function,
    Api.GEMINI_GENERATE_CONTENT: types.Tool,
}


@pytest.mark.parametrize("api", SDK_APIS)
def test_a_contract_renders_to_each_sdks_own_type(api):
    adapter, rendered = pydantic.TypeAdapter(SDK_TYPES[api]), quote.contract.render(api)
    assert adapter.dump_python(adapter.validate_python(rendered), exclude_none=True) == rendered
    assert all(word in str(rendered) for word in ("quote", "Price a parcel.", "Kilograms.", "city"))


def test_the_schema_leaves_out_what_is_ignored_and_the_function_gets_typed_values(ledger):
    schema = quote.contract.signature.schema
    assert (list(schema["properties"]), schema["required"]) == (["to", "schema", "speed"], ["to", "schema"])
    with ledger.run("w"):
        assert quote(2, {"city": "Oslo"}, "1.5") == Decimal(3)


def refund(order: str) -> None: ...
def untyped(order): ...
def variadic(*orders: str): ...
def opaque(connection: Ledger): ...


@pytest.mark.parametrize(
    ("function", "access", "terms", "message"),
    [
        (untyped, "read", {}, "order of the tool untyped needs a type"),
        (variadic, "read", {}, "by name"),
        (opaque, "read", {}, "JSON cannot hold"),
        (refund, "delete", {}, "'read' or 'write'"),
        (refund, "read", {"key": "order"}, "only a write has a key"),
        (refund, "read", {"name": "a b"}, "a name has"),
        (refund, "write", {"name": "read"}, "take that name for its access"),
        (refund, "read", {"timeout": 0}, "seconds"),
        (refund, "read", {"errors": {KeyError: "ignore"}}, "'rejected' or 'retryable'"),
        (refund, "write", {"reconcile": print}, "needs a key"),
        (refund, "write", {"key": "order"}, "its own word confirms nothing"),
        (refund, "write", {"key": "ordre", "reconcile": print}, "no parameter ordre"),
    ],
)
def test_a_contract_that_cannot_work_is_refused_at_once(function, access, terms, message):
    with pytest.raises(WorkflowError, match=message):
        tool(access, **terms)(function)


QUESTION = Question(
    principal="agent",
    tenant="acme",
    workflow="refunds",
    run_id="r",
    consequential=True,
    action="refund",
    access="write",
    resource=Resource("1042", "Order", {"tenant": "acme"}),
    arguments={"note": None, "rate": 0.5, "by": {"__entity": {"type": "Principal", "id": "boss"}}},
    amount=900,
    run=Spent(),
    tenant_today=Spent(),
    approved=False,
)

RULE = """permit (principal in Role::"refunders", action in Action::"write", resource is Order)
when { resource.tenant == context.tenant && context.arguments.rate == "0.5" };
"""
MEMBERS = (
    '[{"uid": {"type": "Principal", "id": "agent"}, "attrs": {}, "parents": [{"type": "Role", "id": "refunders"}]}]'
)


@pytest.fixture
def files(tmp_path):
    (tmp_path / "rules.cedar").write_text(RULE)
    (tmp_path / "entities.json").write_text(MEMBERS)
    return tmp_path / "rules.cedar", tmp_path / "entities.json"


@pytest.mark.parametrize(
    ("change", "allowed"),
    [
        ({}, True),
        ({"principal": None}, False),
        ({"principal": 'agent" || true'}, False),
        ({"tenant": "umbrella"}, False),
        ({"access": "read"}, False),
        ({"resource": Resource("1042")}, False),
    ],
)
def test_cedar_judges_identity_tenant_object_and_action(files, change, allowed):
    assert CedarPolicy(*files).decide(dataclasses.replace(QUESTION, **change)).allowed is allowed


def test_an_edit_holds_at_once_and_changes_the_version(files):
    policy = CedarPolicy(*files)
    before = policy.decide(QUESTION)
    files[1].write_text("[]")
    after = policy.decide(QUESTION)
    assert (before.allowed, after.allowed) == (True, False)
    assert before.version != after.version


def test_a_file_from_windows_is_the_same_policy(files):
    clean = CedarPolicy(*files).decide(QUESTION)
    for path in files:
        path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    assert CedarPolicy(*files).decide(QUESTION) == clean


def test_a_forbid_that_cannot_be_evaluated_denies(files):
    files[0].write_text(RULE + "forbid (principal, action, resource) when { context.amuont > 1 };")
    answer = CedarPolicy(*files).decide(QUESTION)
    assert not answer.allowed
    assert "amuont" in answer.reason


def test_a_model_cannot_write_an_entity_reference(files):
    files[0].write_text('permit (principal, action, resource) when { context.arguments.by == Principal::"boss" };')
    assert not CedarPolicy(*files).decide(QUESTION).allowed


@pytest.mark.parametrize(
    ("which", "content", "message"),
    [
        (0, b"permit (principal;", "rules.cedar is not valid Cedar"),
        (0, RULE.encode("utf-16"), "rules.cedar is not UTF-8"),
        (1, b"{}", "entities.json is not a list of Cedar entities"),
        (1, None, "entities.json cannot be read"),
    ],
)
def test_a_broken_file_stops_start_up_and_denies_later(files, which, content, message):
    with Ledger(policy=files[0], policy_entities=files[1]) as ledger, ledger.run("w"):
        files[which].write_bytes(content) if content else files[which].unlink()
        with pytest.raises(Exception, match=message):
            quote(2, {"city": "Oslo"}, 1)
    with pytest.raises(WorkflowError, match=message):
        Ledger(policy=files[0], policy_entities=files[1])
