import dataclasses
import json

import pytest

from runfold.producers.adapters.registry import APIS
from runfold.rollout.bundles import LAYERS, Bundle, BundleError
from runfold.rollout.evaluation.decisions import Decision, check_layers
from runfold.rollout.stages.state import RolloutError
from runfold.util.config_files import FileError
from runfold.workflows import tool

CLAUDE = "bundles/claude.toml"
LIMIT = "max_output_tokens = 500"


@pytest.mark.parametrize(
    ("layer", "file", "old", "new"),
    [
        ("model", CLAUDE, '"claude"', '"gpt"'),
        ("model", "manifest.toml", "sonnet-4-5", "opus-4-5"),
        ("model", "manifest.toml", "[targets.claude]", "[targets.claude]\noptions = { top_k = 5 }"),
        ("instructions", CLAUDE, "Help", "Serve"),
        ("instructions", CLAUDE, LIMIT, LIMIT + '\noutput_schema = \'{"type": "object"}\''),
        ("instructions", "manifest.toml", "[targets.claude]", "[targets.claude]\noptions.system = 'Be curt.'"),
        ("instructions", "manifest.toml", "[targets.claude]", "[targets.claude]\noptions.output_config.format.a = 1"),
        ("tools", "manifest.toml", "[targets.claude]", "[targets.claude]\noptions.tools = [{ name = 'pay' }]"),
        ("rendering", CLAUDE, "rules>", "task>"),
        ("tools", CLAUDE, LIMIT, LIMIT + "\n[tools.track]"),
        ("tools", CLAUDE, LIMIT, LIMIT + '\ncapabilities = ["citations"]'),
        ("fixtures", CLAUDE, LIMIT, LIMIT + '\nfixtures = "abc"'),
    ],
)
def test_an_edit_changes_its_own_layer(workflow, layer, file, old, new):
    before = workflow.bundle("claude")
    workflow.edit(file, old, new)
    after = workflow.bundle("claude")

    assert after.changed_from(before) == [layer]
    assert after.version != before.version
    assert check_layers(after.name, before.name, [layer], None) is None


def test_an_upgraded_adapter_is_a_layer_only_for_its_own_api(workflow, monkeypatch):
    gpt, claude = workflow.bundle("gpt"), workflow.bundle("claude")
    monkeypatch.setitem(APIS, "anthropic.messages", dataclasses.replace(APIS["anthropic.messages"], revision="99"))

    assert workflow.bundle("claude").changed_from(claude) == ["adapter"]
    assert workflow.bundle("claude").changed_from(gpt) == ["adapter", "model"]
    assert workflow.bundle("gpt").version == gpt.version


def test_the_fixtures_layer_follows_the_corpus(workflow):
    before = workflow.with_fixtures("apology").bundle("gpt")
    workflow.edit("corpus/fixtures/apology.toml", "prompt = ", "confidential = 'x-1'\nprompt = ")
    assert workflow.bundle("gpt").changed_from(before) == ["fixtures"]


def test_how_a_file_was_saved_changes_no_version(workflow):
    workflow.edit(CLAUDE, '"Help the customer."', '"""\nHelp\nthe customer.\n"""')
    before, path = workflow.bundle("claude"), workflow.folder / CLAUDE
    path.write_bytes(b"\xef\xbb\xbf# A comment\r\n" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert workflow.bundle("claude") == before


def test_a_bundle_comes_back_from_json_alone(workflow):
    bundle = workflow.bundle("claude")
    restored = Bundle.model_validate(json.loads(json.dumps(bundle.as_logged()))["bundle"])

    assert restored.labels == bundle.labels
    assert set(restored.labels) == {"bundle", "bundle.version", *(f"bundle.{layer}" for layer in LAYERS)}
    assert restored.request("Hi") == bundle.request("Hi")


def test_each_provider_gets_its_rendering_and_an_api_outranks_it(workflow):
    assert workflow.bundle("gpt").request("Hi").instructions == "Help the customer."
    assert workflow.bundle("claude").request("Hi").instructions == "<rules>Help the customer.</rules>"

    workflow.edit(CLAUDE, LIMIT, LIMIT + '\n[rendering."anthropic.messages"]\noptions = { top_k = 5 }')
    request = workflow.bundle("claude").request("Hi")
    assert (request.instructions, request.options) == ("Help the customer.", {"anthropic.messages": {"top_k": 5}})


@pytest.mark.parametrize(
    ("old", "new", "field", "remedy"),
    [
        ('"claude"', '"claud"', "target", "Did you mean claude?"),
        ("instructions =", "instruction =", "instruction", "Did you mean instructions?"),
        ("{instructions}", "{instruction}", "rendering.anthropic.template", "Put {instructions} where"),
        ("rendering.anthropic", "rendering.antropic", "rendering", "Did you mean anthropic?"),
        (LIMIT, "output_schema = '{'", "output_schema", "as JSON text"),
        (LIMIT, "output_schema = { type = 'objekt' }", "output_schema", "Mend that"),
        (LIMIT, "tools.track.parameters = { type = 'string' }", "tools.track.parameters", 'type = "object"'),
        (LIMIT, "output_schema = '{\"minimum\": NaN}'", "output_schema", "as JSON text"),
        pytest.param("Help", "x" * 80_000, "", "as a document", id="long"),
    ],
)
def test_a_mistake_gets_file_field_and_remedy(workflow, old, new, field, remedy):
    workflow.edit(CLAUDE, old, new)
    with pytest.raises(FileError) as caught:
        workflow.bundle("claude")

    assert (caught.value.path.name, caught.value.mistakes[0].field) == ("claude.toml", field)
    assert remedy in caught.value.mistakes[0].remedy


def test_a_name_cannot_lead_out_of_the_folder(workflow):
    with pytest.raises(FileError, match="There is no bundle"):
        workflow.bundle("../manifest")


def test_the_applications_tools_must_be_the_bundles(workflow):
    @tool("read")
    def track(order: str, note: str | None = None) -> str:
        """Where an order is."""

    @tool("read", name="track")
    def renumbered(order: int, note: str | None = None) -> str:
        """Where an order is."""

    with pytest.raises(BundleError, match="The tool track is new"):
        workflow.bundle("claude").check_tools([track])
    schema = json.dumps(track.contract.signature.schema)
    workflow.edit(CLAUDE, LIMIT, f"[tools.track]\ndescription = 'Where an order is.'\nparameters = '{schema}'")
    bundle = workflow.bundle("claude")

    bundle.check_tools([track])
    with pytest.raises(BundleError, match=r"The schema of track has changed\. See: runfold rollout write-tools$"):
        bundle.check_tools([renumbered])
    with pytest.raises(BundleError, match="The tool track is gone"):
        bundle.check_tools([])


def test_two_layers_need_an_exception_for_that_candidate_and_those_layers(workflow):
    workflow.edit(CLAUDE, "Help", "Serve")
    pair = workflow.bundle("claude"), workflow.bundle("gpt")

    def decision(candidate, *layers):
        exception = {"layers": layers, "reason": "The old words mislead it.", "approved_by": "bob"}
        return Decision(candidate=candidate, owner="ann", exceptions=[exception])

    names, changed = [each.name for each in pair], pair[0].changed_from(pair[1])
    for lacking in (None, decision("gpt", "model", "instructions"), decision("claude", "model", "tools")):
        with pytest.raises(RolloutError, match="changes 2 layers of gpt: model, instructions"):
            check_layers(*names, changed, lacking)
    assert check_layers(*names, changed, decision("claude", "instructions", "model")).endswith("(approved by bob)")


@pytest.mark.parametrize(
    ("own", "application", "sent"),
    [
        ("", "Ours {instructions} {application}", "Ours {instructions} {application}"),
        ("", None, None),
        ("{application}", None, None),
        ("{application} Be brief.", "Ours.", "Ours. Be brief."),
        ("Be brief.", "Ours.", "Be brief."),
    ],
)
def test_a_bundle_keeps_extends_or_replaces_the_applications_instructions(workflow, own, application, sent):
    bundle = workflow.bundle("gpt").model_copy(update={"instructions": own})

    assert bundle.request("Hi", instructions=application).instructions == sent
