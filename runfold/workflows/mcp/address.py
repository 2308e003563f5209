"""Where an MCP server is, and the credentials that must stay out of what is recorded of it."""

import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Final
from urllib.parse import parse_qsl, unquote, urlsplit

from runfold.producers.privacy.secret_patterns import is_secret, without_secrets
from runfold.producers.recording.withholding import masked_in
from runfold.workflows.errors import WorkflowError

Server = str | Sequence[str | os.PathLike[str]]

_MIN_SECRET_CHARS: Final = 8
"""To mask a shorter one would garble results."""
_HEADER: Final = re.compile(r"[\w!#$%&'*+.^`|~-]+\n([!-~]([\t -~]*[!-~])?)?", re.ASCII)
_SECRET_NAME: Final = re.compile(
    r"(?i)(?:key|token|secret|pass|pwd|auth|credential|salt|(?<![a-z])pat)s?(?:[_-]?\d+)?$"
)
"""Wider than for recorded text, since the application gave these values to the server itself."""
_RANDOM: Final = re.compile(r"(?=.*\d)(?=.*[A-Za-z])\w[\w+=]{31,}", re.ASCII)
_LOGIN: Final = re.compile(r"(//[^/\s:@]*:([^/\s]+))@")


def _secrets_in(name: str, value: str) -> Iterator[str]:
    is_named = _SECRET_NAME.search(name) and not (os.path.isabs(value) and os.path.exists(value))
    if is_named or is_secret(name, value) or _RANDOM.fullmatch(value):
        yield from (value, value.rpartition(" ")[2])
    without_secrets(value, found := set[str]())
    yield from found
    for login, password in _LOGIN.findall(value):
        yield from (password, unquote(password)) if len(password) >= _MIN_SECRET_CHARS else [login]


class Address:
    """As text it names the host or the program, and nothing that may be a credential."""

    def __init__(
        self,
        server: Server,
        headers: Mapping[str, str] | None,
        env: Mapping[str, str] | None,
        cwd: str | os.PathLike[str] | None,
    ) -> None:
        self.url = server if isinstance(server, str) else None
        self.command = [] if isinstance(server, str) else [os.fspath(each) for each in server]
        self.headers, self.env = dict(headers or {}), dict(env or {})
        self.cwd = Path(cwd or "").absolute()  # A restart must not depend on where the application has moved since.
        url = urlsplit(self.url or "")
        if not (self.command or (url.scheme in ("http", "https") and url.hostname)):
            raise WorkflowError("An MCP server is an http(s) URL, or a command as a list: ['python', 'shop.py'].")
        if (env or cwd) if self.url else headers:
            raise WorkflowError("`headers` are for an MCP server's URL, and `env` and `cwd` for its command.")
        for name, value in (self.headers | self.env).items():
            if not isinstance(value, str) or (self.url and not _HEADER.fullmatch(f"{name}\n{value}")):
                raise WorkflowError(f"The value of {name!r:.80} must be text, and in a header one trimmed ASCII line.")
        self._name = url.netloc.rpartition("@")[2] or Path(self.command[0]).name
        named = [*self.headers.items(), *self.env.items(), *parse_qsl(url.query)]
        named += [("", self.url or ""), ("", " ".join(self.command))]
        named += [(name, value) for name, _, value in (each.partition("=") for each in self.command)]
        named += [each for each in itertools.pairwise(self.command) if each[0].startswith("--")]
        secrets = {each for name, value in named for each in _secrets_in(name, value)}
        self._secrets = {each for each in secrets if len(each) >= _MIN_SECRET_CHARS}

    def __repr__(self) -> str:
        return f"the MCP server {self._name}"

    def masked(self, value: Any) -> Any:
        """Returns JSON from the server without the credentials that it was given."""
        return masked_in(value, self._secrets)
