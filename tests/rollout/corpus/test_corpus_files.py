"""The corpus's files, as people write and save them."""

import json
import tomllib

import pytest
from typer.testing import CliRunner

from runfold.cli import app
from runfold.rollout.corpus import Corpus, CorpusError, FixtureKind, write_starter
from runfold.rollout.corpus.fixtures import holds, says
from runfold.rollout.corpus.from_run import toml_of
from runfold.util.config_files import FileError

PLAIN = 'kind = "simple_generation"\nprompt = "Hi"\n'
EXPECT = '[expect]\ncontains = "Hello"\n'
CALL = '[[calls]]\ntool = "refund"\n'


@pytest.fixture
def starter(tmp_path):
    return write_starter(tmp_path)


def cli(*arguments, exits=0):
    result = CliRunner().invoke(app, ["corpus", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == exits, result.output
    return result


def test_the_starter_has_every_kind_and_says_who_labelled_it(tmp_path):
    made = json.loads(cli("init", tmp_path, "--json").stdout)

    assert {each["kind"] for each in made["fixtures"]} == set(FixtureKind)
    assert f"{made['version']}. Its expected answers are model-labelled." in cli("check", tmp_path).stdout
    assert Corpus.load(tmp_path / "corpus").version == made["version"]


def test_init_overwrites_nothing(starter, tmp_path):
    (starter.folder / "corpus.toml").write_text("mine")

    with pytest.raises(CorpusError, match="not empty"):
        write_starter(tmp_path)

    assert (starter.folder / "corpus.toml").read_text() == "mine"


def test_crlf_a_byte_order_mark_and_comments_change_no_version(starter):
    for path in starter.folder.rglob("*"):
        if path.suffix in (".toml", ".txt", ".cedar"):
            text = "# Mine.\n" * (path.suffix == ".toml") + path.read_text()
            path.write_text(text, "utf-8-sig", newline="\r\n")
    (starter.folder / "fixtures" / "._apology.toml").write_bytes(b"\0\5\26\7")

    assert Corpus.load(starter.folder).version == starter.version


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("fixtures/apology.toml", b"= 70", b"= 71"),
        ("media/tickets.txt", b"T-0001", b"T-0000"),
        ("media/warranty.pdf", b"420", b"421"),
        ("policy.cedar", b"5000", b"6000"),
        ("corpus.toml", b'key = "order"', b'key = "cents"'),
    ],
)
def test_an_edit_is_a_new_version(starter, name, old, new):
    path = starter.folder / name
    path.write_bytes(path.read_bytes().replace(old, new))

    assert Corpus.load(starter.folder).version != starter.version


@pytest.mark.parametrize(
    ("text", "field", "words"),
    [
        ('kind = "one-tool"\nprompt = "Hi"\n' + EXPECT, "kind", "Did you mean one_tool?"),
        (PLAIN + '[expect]\ncontain = "x"', "expect.contain", "Did you mean contains?"),
        (PLAIN, "expect", "Any answer would pass."),
        (PLAIN + '[expect]\ncontains = [" "]', "expect.contains[1]", "blank"),
        (PLAIN + EXPECT + 'answer = "Bye"', "expect.answer", "lacks 'Hello'"),
        ('kind = "refusal"\n' + EXPECT, "prompt", "Add what the user says."),
        ('kind = "one_tool"\nprompt = "Hi"\n' + EXPECT, "kind", "exactly one call"),
        (PLAIN + 'attachments = "media/none.png"\n' + EXPECT, "attachments[1]", "is not there"),
        (PLAIN + 'attachments = "../outside.txt"\n' + EXPECT, "attachments[1]", "outside the corpus"),
        (PLAIN + 'attachments = "policy.cedar"\n' + EXPECT, "attachments[1]", "Use one of .txt"),
        (PLAIN + '[[calls]]\ntool = "refnd"\nresult = 1', "calls[1].tool", "Did you mean refund?"),
        (PLAIN + CALL, "calls[1]", "Give one of result"),
        (PLAIN + CALL + 'result_json = "{"', "calls[1].result_json", "not JSON"),
        (PLAIN + CALL + "arguments = { order = 1041 }\nresult = 1", "calls[1].arguments", "$.order fails `type`"),
        (PLAIN + 'output_schema = { type = "objekt" }\n' + EXPECT, "output_schema", "not a JSON Schema at $.type"),
        (PLAIN + 'confidential = "hello"\n' + EXPECT, "confidential[1]", "expected answer holds it"),
        (PLAIN + '[[history]]\nrole = "user"\n' + EXPECT, "history[1]", "Give it text"),
        ("kind = \u201crefusal\u201d", "", "straight quotes"),
    ],
)
def test_a_mistake_gets_its_file_field_and_remedy(tmp_path, starter, text, field, words):
    (tmp_path / "outside.txt").write_text("Not the corpus's.")
    (path := starter.folder / "fixtures" / "mine.toml").write_text(text)

    with pytest.raises(FileError) as raised:
        Corpus.load(tmp_path)

    ((found, problem, remedy),) = raised.value.mistakes
    assert (raised.value.path, found) == (path, field)
    assert words in f"{problem} {remedy}"


@pytest.mark.parametrize(
    ("old", "new", "field"),
    [('amount = "cents"', 'amount = "cent"', "tools.refund.amount"), ("policy.cedar", "none.cedar", "fallback_policy")],
)
def test_a_mistake_in_the_setting_does_too(starter, old, new, field):
    path = starter.folder / "corpus.toml"
    path.write_text(path.read_text().replace(old, new))

    (mistake,) = json.loads(cli("check", starter.folder, "--json", exits=1).stdout)["mistakes"]

    assert (mistake["file"], mistake["field"]) == (str(path), field)


def test_check_lists_the_mistakes_of_every_file(starter):
    for name in ("a", "b"):
        (starter.folder / "fixtures" / f"{name}.toml").write_text(PLAIN)

    lines = cli("check", starter.folder, exits=1).stderr.splitlines()

    assert [line.rpartition("/")[2].partition(":")[0] for line in lines] == ["a.toml", "b.toml"]


def test_a_date_without_quotes_is_its_text(starter):
    (starter.folder / "fixtures" / "mine.toml").write_text(PLAIN + "[expect]\noutput = { due = 2026-03-01 }")

    assert Corpus.load(starter.folder).fixture("mine").expect.output == {"due": "2026-03-01"}


def test_phrases_and_values_match_as_documented():
    assert says("I **CAN\u2019T**\ndo that", "can't do")
    assert says("注文は1041です", "1041")
    assert not says("since 2019", "19")
    assert holds({"a": [{"b": 1.0, "c": 2}]}, {"a": [{"b": 1}]})
    assert not holds({"a": True}, {"a": 1})
    assert not holds([1, 2], [1])


def test_any_text_survives_being_written_as_toml():
    text = '\n"""a\\\r\n\t\x00\x7f é\u2028"'
    document = {"prompt": text, "calls": [{"result": {text: [text, {"a.b": 1.5}], "calls": [1], "x": "y" * 200}}]}

    assert tomllib.loads(toml_of(document)) == document


@pytest.mark.parametrize("text", ["\x1b[0m", "\x1b\n", "\nfirst", "a\r\nb", 'a\n"', 'a\n"""""', "a\\\n  b", "a\n\\"])
def test_text_that_is_hard_to_quote_reads_back_the_same(text):
    document = {"expect": {"output": {text: [text, {}]}}, "history": [{"calls": [{"tool": text}], "text": text}]}

    assert tomllib.loads(toml_of(document | {"prompt": text})) == document | {"prompt": text}


def test_a_written_fixture_is_laid_out_for_editing():
    call = {"tool": "find", "arguments": {"order": "7", "lines": [{"n": 1}]}}

    assert toml_of({"prompt": "One\nTwo \ud83d", "calls": [call, call], "expect": {"contains": ["7"]}}).split(
        "\n\n"
    ) == [
        'prompt = """One\nTwo \ufffd"""',
        *['[[calls]]\ntool = "find"\narguments = {order = "7", lines = [{n = 1}]}'] * 2,
        '[expect]\ncontains = ["7"]\n',
    ]
