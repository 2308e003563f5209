"""The shape of the package: its imports, and where it uses the private parts of other libraries."""

import graphlib
import importlib
import inspect
import re
import tomllib
from pathlib import Path
from typing import NamedTuple

import grimp
import pytest

ROOT = Path(__file__).parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


class PrivateParts(NamedTuple):
    distribution: str
    file: str
    """The only one that may name them."""
    names: dict[str, str]
    """By the library's module that has them."""


HTTPX = {"_client": "_transport_for_url _init_transport", "_models": "_get_content_decoder"}
PRIVATE_PARTS = [
    PrivateParts(
        "aiokafka",
        "runfold/log/kafka/_aiokafka.py",
        {
            "aiokafka.consumer.consumer": "_fetcher _coordinator",
            "aiokafka.consumer.fetcher": "_partition_records _records_iterator _consumer_record _topic_partition "
            "_update_position _prefetch_backoff",
            "aiokafka.producer.producer": "_message_accumulator",
            "aiokafka.producer.sender": "sender_task",
            "aiokafka.admin.client": "_send_request",
            "aiokafka.client": "force_metadata_update fetch_all_metadata",
        },
    ),
    PrivateParts(
        "faust-streaming",
        "consumers/worker/faust_driver.py",
        {
            "faust.transport.drivers.aiokafka": "_create_worker_consumer _ensure_consumer _fetch_records "
            "_new_consumer_thread",
            "faust.transport.consumer": "_read_offset _getmany",
            "faust.app.base": "_new_transport _create_directories",
        },
    ),
    *(
        PrivateParts(name, "producers/tap/http_libraries.py", {f"{name}.{each}": HTTPX[each] for each in HTTPX})
        for name in ("httpx2", "httpx")
    ),
    PrivateParts(
        "google-genai",
        "producers/tap/_genai.py",
        {
            "google.genai._api_client": "_use_aiohttp _async_httpx_client _http_options",
            "google.genai._transformers": "t_contents",
            "google.genai.client": "_api_client",
        },
    ),
    *(
        PrivateParts(name, "runfold/rollout/targets.py", {f"{name}._base_client": "_custom_headers"})
        for name in ("openai", "anthropic")
    ),
    PrivateParts("openai", "producers/tap/_socket_owners.py", {"openai.lib._websocket": "_open_sync"}),
    *(
        PrivateParts(name, "producers/tap/_botocore.py", {"botocore.endpoint": "_endpoint_prefix"})
        for name in ("botocore", "aiobotocore")
    ),
    PrivateParts("anyio", "producers/context/threads.py", {"anyio._backends._asyncio": "run_sync_in_worker_thread"}),
    PrivateParts("aiohttp", "producers/gateway/upstream.py", {"aiohttp.streams": "_read_nowait"}),
]
each_library = pytest.mark.parametrize("parts", PRIVATE_PARTS, ids=lambda parts: parts.distribution)


@pytest.fixture(scope="module")
def imports():
    """It has the imports inside functions and under TYPE_CHECKING too."""
    return grimp.build_graph("runfold", cache_dir=None)


@pytest.fixture(scope="module")
def sources():
    folders = ("runfold", "schemas", "producers", "consumers", "projections")
    paths = {path.resolve() for folder in folders for path in (ROOT / folder).rglob("*.py")}
    return {path.relative_to(ROOT.resolve()).as_posix(): path.read_text() for path in paths}


def test_no_module_imports_itself_through_others(imports):
    graph = {module: imports.find_modules_directly_imported_by(module) for module in imports.modules}
    graphlib.TopologicalSorter(graph).prepare()  # Its CycleError names the modules.


def test_every_top_level_module_has_a_layer(imports):
    [layers] = [
        each["layers"]
        for each in PROJECT["tool"]["importlinter"]["contracts"]
        if "runfold.cli" in each.get("layers", ())
    ]
    assert {name.strip() for layer in layers for name in layer.split("|")} == imports.find_children("runfold")


@each_library
def test_one_file_names_a_librarys_private_parts(sources, parts):
    for name in " ".join(parts.names.values()).split():
        use = re.compile(rf"""(?:\.|"| def ){name}\b""")
        assert [path for path, text in sources.items() if use.search(text)] == [parts.file], name


@each_library
def test_the_installed_library_has_those_parts(parts):
    for module, names in parts.names.items():
        source = inspect.getsource(importlib.import_module(module))
        assert [name for name in names.split() if not re.search(rf"\b{name}\b", source)] == [], module


@each_library
def test_the_library_has_an_upper_bound(parts):
    project = PROJECT["project"]
    required = [
        *project["dependencies"],
        *project["optional-dependencies"]["server"],
        *PROJECT["dependency-groups"]["dev"],
    ]
    [requirement] = [each for each in required if re.match(rf"{parts.distribution}[\[>]", each)]
    assert "<" in requirement


@pytest.mark.parametrize(("module", "name"), [("threading", "_target"), ("asyncio.selector_events", "_process_events")])
def test_the_standard_library_has_the_private_parts_that_threads_and_loops_use(module, name):
    assert name in inspect.getsource(importlib.import_module(module))
