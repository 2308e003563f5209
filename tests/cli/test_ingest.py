import codecs
import gzip

import pytest

from runfold.schemas import Api
from runfold.testing import Reply, render
from tests.apis import SDK_APIS


def body(reply=None, api=Api.ANTHROPIC_MESSAGES, streamed=True):
    return b"".join(render(reply or Reply(["Café ", "ouvert"]), api, streamed=streamed))


@pytest.fixture
def save(tmp_path):
    def save(name, content):
        (tmp_path / name).write_bytes(content)
        return str(tmp_path / name)

    return save


@pytest.mark.parametrize("streamed", [True, False], ids=["sse", "json"])
@pytest.mark.parametrize("api", SDK_APIS)
def test_each_api_is_told_from_its_body_however_the_lines_were_saved(cli, save, api, streamed):
    clean = body(api=api, streamed=streamed).replace(b"\r\n", b"\n")
    forms = [clean, clean.replace(b"\n", b"\r\n"), codecs.BOM_UTF8 + clean, clean.rstrip(), clean.rstrip() + b"\n"]

    results = cli.json("ingest", *(save(str(number), form) for number, form in enumerate(forms)))

    assert len({result["run_id"] for result in results}) == len(forms)
    for result in results:
        run = cli.json("show", result["run_id"])
        assert (result["api"], result["state"], run["quarantined"]) == (api, "completed", 0)
        assert (run["calls"][0]["text"], run["output_tokens"]) == ("Café ouvert", 5)


@pytest.mark.parametrize("arguments", [[], ["-"]])
def test_stdin(cli, arguments):
    printed = cli("ingest", *arguments, stdin=body(Reply("Half", cut=True))).stdout

    [run] = cli.json("runs")
    assert printed.splitlines()[1].split()[:4] == [run["run_id"], "incomplete", "-", "stream_cut,"]


def test_files_join_one_run_in_order(cli, save):
    files = [save(text, body(Reply(text))) for text in ("one", "two")]

    cli("ingest", *files, "--run", "r-1", "--workflow", "w", "--tenant", "acme", "--label", "q=a=b", "--label", "n=")

    run = cli.json("show", "r-1")
    assert [call["text"] for call in run["calls"]] == ["one", "two"]
    assert (run["workflow"], run["tenant"], run["labels"]) == ("w", "acme", {"q": "a=b", "n": ""})


def test_files_as_shells_and_curl_save_them(cli, save):
    text = body().decode().replace("\\u00e9", "é")
    curl = "HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 307 Moved\r\nlocation: /x\r\n\r\nHTTP/2 200 \r\na: b\r\n\r\n" + text
    forms = [text.replace("\n", "\r\n").encode("utf-16"), text.encode("utf-16-be"), gzip.compress(body())]
    forms += [curl.encode(), curl.replace("\r", "").encode("utf-16")]

    for result in cli.json("ingest", *(save(str(number), form) for number, form in enumerate(forms))):
        run = cli.json("show", result["run_id"])
        assert (run["state"], run["calls"][0]["text"], run["output_tokens"]) == ("completed", "Café ouvert", 5)


def test_the_status_comes_from_saved_headers(cli):
    saved = b"HTTP/1.1 502 Bad Gateway\r\nserver: x\r\n\r\n<h1>Bad Gateway</h1>"

    assert cli.json("ingest", "--api", "OpenAI.Chat", stdin=saved)[0]["reason"] == "http_error"


def test_an_unknown_event_fails_only_a_consequential_run(cli):
    odd = body(Reply("Hi", unknown="event"))

    assert cli.json("ingest", stdin=odd)[0]["state"] == "completed"
    assert cli.json("ingest", "--consequential", stdin=odd)[0]["reason"] == "unknown_event"


def test_an_error_page_needs_its_api_and_status(cli):
    [result] = cli.json("ingest", "--api", "openai.chat", "--status", 502, stdin=b"<h1>Bad Gateway</h1>")

    assert (result["state"], result["reason"]) == ("failed", "http_error")


def test_a_stream_cut_inside_a_character_is_a_cut_stream(cli):
    whole = body().replace(b"\\u00e9", "é".encode())

    [result] = cli.json("ingest", stdin=whole[: whole.index("é".encode()) + 1])

    assert result["reason"] == "stream_cut"


@pytest.mark.parametrize("api", [[], ["--api", "anthropic.messages"]], ids=["detected", "named"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        pytest.param(gzip.compress(body())[:-20], "damaged gzip", id="gzip"),
        pytest.param(b'{\n"text": "Caf\xe9"}', "not UTF-8: line 2", id="latin-1"),
        pytest.param(codecs.BOM_UTF8 + b"\r\n", "empty", id="empty"),
    ],
)
def test_a_file_changed_in_the_saving_names_the_cause_and_leaves_nothing(cli, save, tmp_path, content, cause, api):
    file = save("reply", content)

    result = cli("ingest", file, *api, exits=1)

    [line] = result.stderr.splitlines()
    assert cause in line.removeprefix(f"runfold: {file}: ")
    assert line.startswith(f"runfold: {file}: ")
    assert not (tmp_path / ".runfold").exists()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'{"id": 1}', "which API"),
        (b"```json\n{}\n```", "starts with '```json'"),
        (b'{"id": "msg', "Not valid JSON"),
        (b"[" * 999 + b"]" * 999, "nested deeper"),
    ],
    ids=["foreign", "fenced", "cut", "deep"],
)
def test_a_body_that_tells_no_api(cli, content, cause):
    complaint = cli("ingest", stdin=content, exits=1).stderr

    assert cause in complaint
    assert "--api" in complaint


def test_bad_files_do_not_stop_the_good(cli, save, tmp_path):
    results = cli.json("ingest", tmp_path / "absent", save("good", body()), tmp_path, exits=1)

    assert [result["error"] for result in results] == ["No such file or directory.", None, "Is a directory."]
    assert [run["run_id"] for run in cli.json("runs")] == [results[1]["run_id"]]


@pytest.mark.parametrize(
    "arguments", [["--label", "order"], ["--label", "a=1", "--label", "a=2"], ["--run", ""], ["--api", "cohere"]]
)
def test_a_bad_option_records_nothing(cli, tmp_path, arguments):
    assert arguments[0] in cli("ingest", *arguments, stdin=body(), exits=2).stderr
    assert not (tmp_path / ".runfold").exists()


def test_a_ledger_that_cannot_be_written_is_one_line(cli, save):
    file = save("reply", body())

    done = cli.process("ingest", file, RUNFOLD_DIR=f"{file}/ledger", RUNFOLD_LOG_TIMEOUT="0.2")

    [line] = done.stderr.splitlines()
    assert b"Not a directory" in line
    assert b"It may not have been recorded." in done.stdout
    assert done.returncode == 1


@pytest.mark.usefixtures("on_kafka")
def test_on_kafka_results_wait_for_a_worker(cli, start):
    assert "runfold worker" in cli("runs", exits=1).stderr

    late = cli("ingest", "--run", "early", "--wait", 1, stdin=body(), exits=1)
    assert "not folded yet" in late.stdout
    assert "Do not ingest again" in late.stderr
    assert cli.json("ingest", "--wait", 0, stdin=body())[0]["state"] is None
    assert "runfold worker" in cli("runs").stderr
    assert "runfold worker" in cli("quarantine", "list").stderr
    assert "runfold worker" in cli("show", "early", exits=1).stderr

    worker = start("worker")
    assert cli.json("ingest", "--run", "early", "--wait", 120, stdin=body())[0]["state"] == "completed"
    assert cli.json("show", "early")["call_count"] == 2
    worker.terminate()
    assert worker.wait() == 0
