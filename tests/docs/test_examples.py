"""The examples in the manual run, against the scripted provider."""

import os
import re
import subprocess
import sys

import pytest

from runfold.testing import Reply
from tests.paths import ROOT


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/guides/following.md",
        "docs/guides/mcp.md",
        "docs/guides/recording.md",
        "docs/guides/resuming.md",
        "docs/guides/sessions.md",
        "docs/reference/settings.md",
        "docs/guides/spans.md",
        "docs/guides/testing.md",
        "docs/guides/tools.md",
    ],
)
def test_the_python_of_a_page_runs(page, provider, tmp_path):
    provider.responder = lambda request: Reply("Yes.")
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    policy_page = page if page == "docs/guides/resuming.md" else "docs/guides/policy.md"
    rules = re.findall(r"```cedar\n(.*?)```", (ROOT / policy_page).read_text("utf-8"), re.DOTALL)
    (tmp_path / "policy.cedar").write_text("\n".join(rules))
    keys = {f"{name}_API_KEY": "unused" for name in ("OPENAI", "ANTHROPIC", "GEMINI")}
    environment = os.environ | keys | {"OPENAI_BASE_URL": provider.url + "/v1"}

    result = subprocess.run(
        [sys.executable, "-c", "\n".join(examples)], env=environment, cwd=tmp_path, capture_output=True, text=True
    )

    assert examples
    assert (result.returncode, result.stderr) == (0, "")


PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/*/*.md")]


def anchors_in(page):
    headings = re.findall(r"^#+ (.+)", re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_to_a_file_and_a_heading():
    broken = []
    for page in PAGES:
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors_in(target)):
                broken.append(f"{page.relative_to(ROOT)}: {name}#{anchor}")
    assert broken == []
