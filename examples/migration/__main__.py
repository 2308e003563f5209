"""Moves the refunds workflow from OpenAI's API to Anthropic's, on the scripted provider."""

import argparse
import contextlib
import itertools
import sys
import tempfile
from pathlib import Path
from typing import Any

from runfold import Ledger, UnknownEventError
from runfold.examples.migration.shop import ORDERS, Books, Models, SupportAgent
from runfold.examples.refunds.workflow import POLICY
from runfold.rollout import Bundle, Clients, Corpus, Decision, Manifest, Rollout, RolloutError, decide, evaluate, verify
from runfold.rollout.corpus.scripted import ScriptedClients, scripted_model

FOLDER = Path(__file__).parent
ACTOR = "example"
RUNS_A_STEP = 2
OWN_LEDGER: dict[str, Any] = {
    "kafka": None,
    "database_url": None,
    "capture": "full",
    "allow": frozenset(),
    "notify_url": None,
}
"""Whatever the RUNFOLD_* variables say."""


class Migration:
    """The operator's part, and the customers'."""

    def __init__(self, ledger: Ledger, clients: Clients, models: Models, books: Books) -> None:
        self.ledger, self.clients, self.models, self.books = ledger, clients, models, books
        self.manifest, self.rollout = Manifest.load(FOLDER), Rollout(ledger, FOLDER, clients=clients, scripted=True)
        self.support, self.orders, self.tickets = SupportAgent(self.rollout, books), iter(ORDERS), itertools.count(1)
        models.before_stable_asks = self.rollout.wait_for_shadows
        self.asked: list[str] = []
        """The orders that customers want refunded."""
        self.in_canary = ""
        """A customer who is. The canary is sticky, so that customer's later tickets reach it too."""

    def play(self) -> None:
        self.rollout.adopt("gpt", actor=ACTOR, reason="It is what runs today.")
        self.bring_to_capabilities("claude-latest")
        self.meet_a_fault("claude-latest")
        self.bring_to_capabilities("claude-pinned")
        self.customers_write()
        self.advance("promoted")
        say(
            "promoted",
            f"A new ticket gets {self.support.handle('last', 'anyone', self.refund()).bundle.name}.",
        )

    def bring_to_capabilities(self, name: str) -> None:
        ledger, manifest, clients = self.ledger, self.manifest, self.clients
        candidate, baseline = Bundle.named(manifest, name), Bundle.named(manifest, "gpt")
        self.in_canary = ""
        print(f"\nFrom gpt to {name}")
        verify(ledger, manifest, candidate.target_name, clients)
        self.rollout.start(name, actor=ACTOR, reason="A second provider.", min_runs=RUNS_A_STEP, max_fault_percent=0)
        say(
            "parity", f"{candidate.target_name} meets the manifest. Layers changed: {candidate.changed_from(baseline)}."
        )

        evaluation = evaluate(ledger, manifest, candidate, baseline, Corpus.load(FOLDER), clients=clients)
        decide(ledger, manifest, Decision.load(FOLDER).model_copy(update={"candidate": name}), clients=clients)
        self.advance("evaluation")
        say("evaluation", f"It {evaluation.verdict} in {evaluation.trials} trials, and the decision is recorded.")

        for stage, percent in (("shadow", 100), ("read_only", 50), ("canary", 25)):
            self.advance(stage, percent)
            say(stage, f"{percent}% of customers: {self.customers_write()}")
        self.advance("capabilities")
        self.customers_write()
        self.rollout.enable("prompt_caching", actor=ACTOR, reason="The probe saw a cache hit.")
        say("capabilities", "The canary has prompt_caching now.")

    def meet_a_fault(self, name: str) -> None:
        """Plays a fault and its rollback.

        Three of the canary's tickets are caught in it. Their work is done again after the rollback.
        """
        handle, customer = self.support.handle, self.in_canary
        messages = {"large": self.refund(24_000), "lost": self.refund(), "drifted": self.refund()}
        self.books.is_failing.add(self.asked[-2])
        self.models.drifted = Bundle.named(self.manifest, name).target.model
        for ticket, message in messages.items():
            with contextlib.suppress(UnknownEventError):
                handle(ticket, customer, message)
            run = self.ledger.wait(ticket)
            say("FAULT", f"The canary's ticket {ticket!r} reads {run.state} ({run.reason}).")
        try:
            self.advance("promoted")
        except RolloutError as error:
            for reason in error.reasons:
                say("refused", reason)

        self.rollout.kill(name, actor=ACTOR, reason="It sends what we cannot read.")
        self.books.is_failing.clear()
        report = self.rollout.roll_back(name, actor=ACTOR, reason="The alias moved.", tools=self.support.tools)
        say(
            "rollback",
            f"{report.restored} is restored. Cancelled: {report.cancelled_runs}. Approvals denied: "
            f"{len(report.denied_approvals)}. Writes in doubt: {list(report.settled_operations.values())}.",
        )
        for ticket, message in messages.items():
            served = handle(f"{ticket}-again", customer, message)
            if (waiting := served.value.waiting_on) and waiting.approval_id:
                self.ledger.approvals.grant(waiting.approval_id, actor=ACTOR)
                served = handle(served.run_id, customer)
            paid = "was paid before" if served.value.results[0].is_duplicate else "is paid now"
            say("again", f"{ticket!r} reads {served.value.state} on {served.bundle.name}, and {paid}.")

    def customers_write(self) -> str:
        """Sends tickets until the candidate has had enough.

        The first to reach it is a refund, the next a question.
        """
        for count in itertools.count(1):
            number = next(self.tickets)
            customer = self.in_canary or f"customer-{number}"
            had = len(self.candidate_runs())
            served = self.support.handle(f"ticket-{number}", customer, "How long can I wait?" if had else self.refund())
            self.rollout.wait_for_shadows()
            self.in_canary = customer if served.role == "canary" else self.in_canary
            if len(runs := self.candidate_runs()) == RUNS_A_STEP:
                return f"of {count} tickets it had {' and '.join(reversed(runs))}."
        raise AssertionError

    def candidate_runs(self) -> list[str]:
        step = [event.id for event in self.rollout.history() if event.act in ("advance", "enable")][-1]
        runs = self.ledger.runs(labels={"rollout.step": step})
        return [f"{run.run_id} ({'write held back' if run.reason == 'write_denied' else run.state})" for run in runs]

    def refund(self, cents: int = 1900) -> str:
        self.asked.append(next(self.orders))
        return f"Refund {cents} cents of order {self.asked[-1]}."

    def advance(self, stage: str, percent: int | None = None) -> None:
        self.rollout.advance(stage, actor=ACTOR, reason="The evidence is there.", percent=percent)


def say(label: str, text: str) -> None:
    print(f"  {label:<13}{text}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="a new folder in which to keep the ledger")
    kept = parser.parse_args().keep
    if kept and kept.exists():
        parser.error(f"{kept} exists already.")
    print("SCRIPTED PROVIDER: real SDKs and made-up answers. This says nothing of any real provider.")
    with contextlib.ExitStack() as stack:
        home, models = kept or Path(stack.enter_context(tempfile.TemporaryDirectory())), Models()
        provider = stack.enter_context(scripted_model(Corpus.load(FOLDER), otherwise=models))
        ledger = stack.enter_context(Ledger(dir=home, policy=POLICY, **OWN_LEDGER))
        books = Books(home / "payments.db")
        migration = Migration(ledger, ScriptedClients(ledger, provider), models, books)
        migration.play()
        return audit(books, migration.asked)


def audit(books: Books, asked: list[str]) -> int:
    """Prints the counts, and returns the exit status."""
    by_order, by_role = books.audit()
    wrong = {
        "duplicate effects": sum(by_order.values()) - len(by_order),
        "effects from shadow runs": by_role["shadow"],
        "effects from read-only runs": by_role["read_only"],
        "refunds that were asked for and not paid": len(set(asked) - by_order.keys()),
    }
    print(f"\nIn the system of record (scripted provider): {by_order.total()} refunds")
    for what, count in wrong.items():
        print(f"  {count} {what}")
    return int(any(wrong.values()))


if __name__ == "__main__":
    sys.exit(main())
