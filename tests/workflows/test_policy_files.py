"""A mistake in a policy's files gets its file, its field and a remedy."""

import json

import pytest

from runfold.workflows.cedar import CedarPolicy
from runfold.workflows.cedar_files import PolicyFileError
from tests.workflows.test_contracts import QUESTION

SOUND = '// One; "two\n@id("first")\npermit (principal, action, resource)\nwhen { context.workflow != "a;b // c" };\n\n'
SCOPE = "forbid (principal, action, resource)"
ANN = {"uid": {"type": "Principal", "id": "ann"}, "attrs": {}, "parents": []}
BOB = ANN | {"uid": {"type": "Principal", "id": "bob"}}


@pytest.mark.parametrize(
    ("rule", "remedy"),
    [
        (SCOPE + " when { context.amount = 5 };", "Compare with =="),
        (SCOPE + " when { context.amount > 5.5 };", "whole numbers"),
        (SCOPE + " when { context.approved and true };", "&&"),
        (SCOPE + " when { amount > 5 };", "context.amount"),
        (SCOPE + " when { context.tenant == \u201cacme\u201d };", "straight double quotes"),
        (SCOPE + ' when { context.tenant == "acme };', "straight double quotes"),
        (SCOPE, "semicolon"),
        (f"{SCOPE}\n{SCOPE};", "semicolon"),
        (f"# why\n{SCOPE};", "//"),
        (f"/* why */ {SCOPE};", "//"),
        ("deny (principal, action, resource);", "permit or forbid"),
        ('forbid (principal, action == "refund", resource);', "its type"),
        ("forbid (principal, action);", "principal, action, resource"),
        ("forbid (principal == ?principal, action, resource);", "?slot"),
    ],
)
def test_a_broken_rule_is_found(tmp_path, rule, remedy):
    (path := tmp_path / "rules.cedar").write_text(f'{SOUND}@id("cap")\n{rule}\n', "utf-8")
    with pytest.raises(PolicyFileError) as raised:
        CedarPolicy(path)
    assert (raised.value.path, raised.value.field) == (path, 'rule "cap" at line 6')
    assert remedy in raised.value.remedy
    assert all(part in str(raised.value) for part in (str(path), raised.value.field, remedy))


@pytest.mark.parametrize(
    ("entity", "field", "remedy"),
    [
        ("bob", "[2]", "uid, attrs and parents"),
        ({"uid": BOB["uid"], "attrs": {}}, "[2].parents", 'Add "parents": []'),
        (BOB | {"uid": 'Principal::"bob"'}, "[2].uid", '"type": "Principal"'),
        (BOB | {"uid": {"type": "Principal", "id": 7}}, "[2].uid", "an id in quotes"),
        (BOB | {"attrs": {"level": 2, "limit": 1.5}}, "[2].attrs.limit", "whole number"),
        (BOB | {"attrs": {"team": None}}, "[2].attrs.team", "no null"),
        (BOB | {"attrs": []}, "[2].attrs", "an object"),
        (BOB | {"parents": [ANN["uid"], "admins"]}, "[2].parents[2]", '"type"'),
        (ANN | {"attrs": {"level": 2}}, "[2].uid", "Merge"),
        (None, "line 2, column 1", "no comma after the last"),
    ],
)
def test_a_broken_entity_is_found(tmp_path, entity, field, remedy):
    (rules := tmp_path / "rules.cedar").write_text(SOUND)
    (path := tmp_path / "entities.json").write_text(json.dumps([ANN, entity]) if entity else '[{"a": 1\n]')
    with pytest.raises(PolicyFileError) as raised:
        CedarPolicy(rules, path)
    assert (raised.value.path, raised.value.field) == (path, field)
    assert remedy in raised.value.remedy


@pytest.mark.parametrize(
    ("condition", "remedy"),
    [
        ("context.amuont > 1", "Did you mean amount?"),
        ("principal.level > 1", "`has`"),
        ('Team::"x".level > 1', "entities file"),
        ("context.tenant > 1", "one type"),
    ],
)
def test_a_rule_that_cannot_be_evaluated_is_found(tmp_path, condition, remedy):
    (path := tmp_path / "rules.cedar").write_text(f"{SOUND}{SCOPE} when {{ {condition} }};")
    answer = CedarPolicy(path).decide(QUESTION)
    assert not answer.allowed
    assert answer.reason.startswith("rules.cedar: the rule at line 6 could not be evaluated: ")
    assert remedy in answer.reason
