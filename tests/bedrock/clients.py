"""Clients of Bedrock on loopback, with made-up credentials."""

import functools

import aiobotocore.session
import boto3
from aiobotocore.config import AioConfig
from botocore.config import Config

MODEL = "us.anthropic.claude-haiku-4-5-20251001-v1:0"
KEY_ID, SECRET, TOKEN = "AKIAMADEUP0123456789", "madeUp/secret0123456789", "madeUpSessionToken0123456789"
HI = [{"role": "user", "content": [{"text": "hi"}]}]

_session = functools.cache(boto3.Session)
_async_session = functools.cache(aiobotocore.session.get_session)


def _options(url):
    keys = {"aws_access_key_id": KEY_ID, "aws_secret_access_key": SECRET, "aws_session_token": TOKEN}
    return keys | {"region_name": "us-east-1", "endpoint_url": url}


def client(url, attempts=1, service="bedrock-runtime"):
    config = Config(retries={"total_max_attempts": attempts}, proxies={})
    return _session().client(service, config=config, **_options(url))


def async_client(url, **config):
    config = AioConfig(retries={"total_max_attempts": 1}, proxies={}, **config)
    return _async_session().create_client("bedrock-runtime", config=config, **_options(url))


def ask(bedrock, streamed=False, **request):
    request = {"modelId": MODEL, "messages": HI} | request
    if streamed:
        return list(bedrock.converse_stream(**request)["stream"])
    return {name: value for name, value in bedrock.converse(**request).items() if name != "ResponseMetadata"}


async def ask_async(bedrock, streamed=False):
    if streamed:
        return [event async for event in (await bedrock.converse_stream(modelId=MODEL, messages=HI))["stream"]]
    reply = await bedrock.converse(modelId=MODEL, messages=HI)
    return {name: value for name, value in reply.items() if name != "ResponseMetadata"}
