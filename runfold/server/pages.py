"""Serves the console's files. They hold no data, so they need no token."""

import html
from pathlib import Path
from typing import Final

from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.routing import BaseRoute, Route

FOLDER: Final = Path(__file__).parent.parent / "console"

PAGES: Final = (
    *("", "runs", "run", "session", "charts", "rollouts", "rollout"),
    *("quarantine", "approvals", "operations", "handlers", "api"),
)
_REDIRECTS: Final = {"/": "console/", "/console": "console/", "/api/docs": "../console/api"}
_TYPES: Final = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml", ".html": "text/html"}

SECURITY_HEADERS: Final = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob:; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; "
        "trusted-types 'none'"
    ),
    "x-frame-options": "DENY",
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "cache-control": "no-store",
}
"""The console's files and every answer of the API carry these."""


def routes(sign_in_url: str | None = None) -> list[BaseRoute]:
    """Returns a route for each file, so no request names a path on disk. Addresses are relative, for proxies."""

    def response_of(file: Path) -> Response:
        return Response(file.read_bytes(), media_type=_TYPES[file.suffix])

    files = [file for file in FOLDER.rglob("*") if file.suffix in _TYPES.keys() - {".html"}]
    answers = {f"/console/static/{file.relative_to(FOLDER).as_posix()}": response_of(file) for file in files}
    index = (FOLDER / "index.html").read_text("utf-8").format(sign_in_url=html.escape(sign_in_url or ""))
    answers |= dict.fromkeys((f"/console/{page}" for page in PAGES), HTMLResponse(index))
    answers |= {path: RedirectResponse(target) for path, target in _REDIRECTS.items()}
    return [_route(path, answer) for path, answer in answers.items()]


def not_signed_in(status: int, cause: str, retry_url: str) -> Response:
    """Returns the page that says why a sign-in failed."""
    page = (FOLDER / "not-signed-in.html").read_text("utf-8")
    return HTMLResponse(page.format(cause=html.escape(cause), retry_url=html.escape(retry_url)), status)


def _route(path: str, answer: Response) -> Route:
    async def serve(request: Request) -> Response:
        return answer

    return Route(path, serve, include_in_schema=False)
