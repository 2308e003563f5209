import hashlib
import os
import secrets
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated

from fastapi import BackgroundTasks, Body, Cookie, Depends, FastAPI
from fastapi.responses import HTMLResponse, JSONResponse
from openai import AsyncOpenAI
from starlette.routing import Route

from runfold import Ledger, Run
from runfold.asgi import ReplyStream
from runfold.examples.support.articles import instructions_for
from runfold.workflows import aconverse, mcp_tools

HERE, MODEL = Path(__file__).parent, os.environ.get("MODEL", "gpt-5")
CHECK = {"tool": "find_refunds", "arguments": {"order": "$order"}, "found": {"reference": "$operation_id"}}
REFUND = {"key": "order", "amount": "cents", "operation_id": "reference", "reconcile": CHECK, "rejected": "Declined:"}

ledger = Ledger(policy=HERE / "policy.cedar")
client = AsyncOpenAI(http_client=ledger.async_http_client())
tools = mcp_tools([sys.executable, HERE / "shop.py"], reads=["get_order"], writes={"refund": REFUND})


@ledger.handler("support", tools=tools)  # After an approval or a crash, it is called without a question.
async def answer(run: Run, question: str | None = None) -> None:
    with ledger.span("retrieve", input=question) as span:
        span.output = prompt = instructions_for(question or "refund")
    await aconverse(run, client.responses.create, model=MODEL, instructions=prompt, append=question, stream=True)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with tools, ledger.resuming():
        yield


def session(login: Annotated[str, Cookie(min_length=32)]) -> str:
    return hashlib.sha256(login.encode()).hexdigest()[:32]  # Whoever sees this id cannot log in with it.


Session = Annotated[str, Depends(session)]
Question = Annotated[str, Body(embed=True, min_length=1, max_length=4000)]


async def entered(chat: int, session: Session, question: Question) -> AsyncIterator[Run]:
    async with ledger.run("support", run_id=f"{session}-{chat}", session=session, principal="bot", tools=tools) as run:
        yield run


app = FastAPI(lifespan=lifespan)
app.routes.append(Route("/replies", ReplyStream(ledger)))


@app.get("/")
def page(login: Annotated[str, Cookie()] = "") -> HTMLResponse:
    response = HTMLResponse((HERE / "page.html").read_bytes())
    response.set_cookie("login", login or secrets.token_urlsafe(), httponly=True, samesite="lax")
    return response


@app.get("/chats/{chat}")
def history(chat: int, session: Session) -> dict[str, object]:
    turns = ledger.conversation(run_id) if ledger.view(run_id := f"{session}-{chat}") else []
    questions = [{"reply": turn.call_id, "text": turn.text} for turn in turns if turn.role == "user"]
    return {"questions": questions, "token": ledger.reply_token(run_id)}


@app.post("/chats/{chat}")
def ask(question: Question, run: Annotated[Run, Depends(entered)], tasks: BackgroundTasks) -> JSONResponse:
    tasks.add_task(answer, run, question)  # It goes on if the page is reloaded.
    # If the task raises, uvicorn drops this connection, so no later request may use it.
    return JSONResponse(ledger.reply_token(run.run_id), 202, {"connection": "close"})
