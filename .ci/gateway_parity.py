"""Plays each recording through the tap and through the gateway, and fails unless the two calls are the same.

Usage: python .ci/gateway_parity.py FOLDER, where FOLDER holds API/NAME/{meta.json,request.json,response.*}.
"""

import json
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from runfold import Ledger
from runfold.testing import Raw, ScriptedProvider
from tests.server.serving import client_of, serving

OF_THE_MOMENT = {"id", "started_at", "first_output_at", "ended_at"}
FRAMING = {"content-length", "content-encoding", "transfer-encoding"}


def facts(view):
    calls = [call.model_dump(exclude=OF_THE_MOMENT) for call in view.calls]
    for call in calls:
        for request in call["tool_requests"] + call["approval_requests"]:
            del request["id"]
    return view.state, view.reason, view.quarantined, calls


def differs(folder, ledger, provider, tapped, gateway):
    meta, name = json.loads((folder / "meta.json").read_text()), str(folder)[-200:]
    body = next(folder.glob("response.*")).read_bytes()
    asked = (folder / "request.json").read_bytes() if (folder / "request.json").exists() else b"{}"
    reply = Raw(body, meta["status"], {key: value for key, value in meta["headers"].items() if key not in FRAMING})
    target, content = f"{meta['path']}?{meta['query'] or ''}".rstrip("?"), asked if meta["method"] == "POST" else None
    provider.script(reply, reply)
    with ledger.run("parity", run_id=name):
        tapped.request(meta["method"], provider.url + target, content=content)
    response = gateway.request(meta["method"], "/openai" + target, content=content, headers={"runfold-run": f"{name}+"})
    is_unchanged = (response.status_code, response.content) == (meta["status"], body)
    return not is_unchanged or facts(ledger.wait(name)) != facts(ledger.wait(f"{name}+"))


def main():
    folders = sorted(path.parent for path in Path(sys.argv[1]).glob("*/*/meta.json"))
    with (
        tempfile.TemporaryDirectory() as home,
        Ledger(dir=home) as ledger,
        ScriptedProvider() as provider,
        serving(ledger, provider.url) as url,
    ):
        tapped, gateway = ledger.http_client(), client_of(url)
        wrong = [folder for folder in folders if differs(folder, ledger, provider, tapped, gateway)]
    print(*wrong, f"gateway parity: {len(folders) - len(wrong)} passed, {len(wrong)} failed", sep="\n")
    return 1 if wrong or not folders else 0


if __name__ == "__main__":
    sys.exit(main())
