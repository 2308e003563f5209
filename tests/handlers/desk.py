"""A workflow whose refunds need an approval, with a handler that notes its calls."""

import contextlib
import uuid

import sqlalchemy as sa

from runfold.handlers.resumer import ResumeIntervals
from runfold.ops.handlers import given_up
from runfold.projections.store.resumption_tables import resumptions
from runfold.workflows import ApprovalRequiredError, ToolRefusedError
from tests.log.kafka.support import eventually
from tests.workflows.shop import Shop

QUICK = ResumeIntervals(tick=0.03, scan=0.1, first_pause=0.01, longest_pause=0.05)


class Desk:
    def __init__(self, ledger, **terms):
        self.ledger, self.runtime, self.shop, self.calls, self.refusals = ledger, ledger._runtime, Shop(), [], []
        self.workflow, self.run_id = (f"{name}-{uuid.uuid4().hex[:8]}" for name in ("refunds", "run"))
        self.refund = self.shop.refund_tool(**terms)

    def enter(self, run_id=None, **options):
        options = {"tenant": "acme", "principal": "agent"} | options
        return self.ledger.run(self.workflow, run_id=run_id or self.run_id, **options)

    def ask(self, run_id=None, **options):
        """Returns the id of the approval that the run then waits for."""
        try:
            with self.enter(run_id, **options) as run:
                self.refund(run.run_id, 9000)
        except ApprovalRequiredError as error:
            self.ledger.wait(run_id or self.run_id)
            return error.result.approval_id
        raise AssertionError("It did not wait.")

    def granted(self, run_id=None, **options):
        return self.ledger.approvals.grant(self.ask(run_id, **options), actor="ann").id

    def pay(self, run, cents=9000):
        try:
            self.refund(run.run_id, cents)
        except ToolRefusedError as error:
            self.refusals.append(error.result.error)

    def handle(self, work=None, **options):
        @self.ledger.handler(self.workflow, tools=[self.refund], **options)
        def go_on(run):
            self.calls.append([cause.kind for cause in run.causes])
            (work or self.pay)(run)

    def resuming(self, intervals=QUICK, **options):
        context = self.ledger.resuming(**options)
        context.intervals = intervals
        return context

    def rows(self):
        with self.runtime.database.transaction() as db:
            return db.execute(sa.select(resumptions).filter_by(workflow=self.workflow)).all()

    def settle_down(self):
        """Waits until no run of the workflow is due or held."""
        self.runtime.refresh()
        eventually(lambda: all(row.due_at is None for row in self.rows()))

    def resume(self, until=lambda: True):
        """Resumes until there is nothing left to do, and returns the run."""
        with self.resuming():
            eventually(until)
            self.ledger.wait(self.run_id)
            self.settle_down()
        return self.ledger.wait(self.run_id)

    def queue(self):
        return [each for each in given_up(self.runtime, None).items if each.workflow == self.workflow]

    def lose_reply(self):
        """A small refund is paid, and neither its reply nor a look says so."""
        self.shop.after.append(ConnectionError())
        with contextlib.suppress(Exception), self.enter():
            self.refund(self.run_id, 900)
        return self.ledger.wait(self.run_id).tools[-1].operation_id
