"""Imported once by the process that trials are forked from. A few refunds there fill the caches that all share."""

import contextlib
import gc
import importlib
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.crashes import participants
from benchmarks.crashes.deployment import silence_restores
from benchmarks.crashes.payments import Payments
from benchmarks.crashes.plans import Case, Plan
from benchmarks.crashes.resuming import application, plans
from benchmarks.crashes.resuming.journal import Journal, Role
from benchmarks.crashes.resuming.model import NEWS, Model
from runfold import Ledger, Settings
from runfold.testing import ScriptedProvider

_KAFKA = [f"runfold.log.kafka.{name}" for name in ("relay", "reader", "schemas", "control")]
for _name in (
    *_KAFKA,
    "runfold.runtime.kafka",
    "runfold.workflows.authority.approvals",
    "psycopg",
    "runfold.consumers.jobs",
):
    with contextlib.suppress(ImportError):
        importlib.import_module(_name)

with TemporaryDirectory() as _name:
    _folder = Path(_name)
    _settings = Settings.load(dir=_folder, kafka=None, database_url=None)
    participants.set_policy(_folder, participants.FORBIDS)  # So it needs no payments service.
    with Ledger(_settings, policy=_folder / "policy.cedar") as _ledger:
        _task = participants.ProcessTask(Plan("warm", Case.FORBIDDEN, 1, ()), _settings, Payments(0), _folder, "warm")
        participants.converse(_ledger, _task, lambda step: None)
        _ledger.wait("warm")

    participants.set_policy(_folder, participants.PERMITS)
    _plans = [
        plans.Plan(f"warm-{each}", plans.Case.DENIED, api=api, streams=True) for each, api in enumerate(plans.APIS)
    ]
    _plans += [replace(each, order=f"{each.order}-whole", streams=False) for each in _plans]
    with ScriptedProvider(Model(_plans, delay=0)) as _provider:
        _journal = Journal(_folder / "journal")
        _application = application.Application(
            application.Task({}, _settings, Payments(0), _provider.url, _journal, _folder)
        )
        with _application.ledger:
            for _plan in _plans:
                _application.take_turn(_plan, Role.WRITER, begin="Refund it.")
                application.decide(_application.ledger, _plan, _journal)
                _application.take_turn(_plan, Role.CUSTOMER, append=NEWS)

silence_restores()
gc.freeze()
