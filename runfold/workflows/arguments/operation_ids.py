"""Finds the operation that a call is.

Its id is a hash of its key. runfold 0.1 spelt some keys and arguments otherwise, and what it claimed or had approved
keeps its id, key and digest: `reconcile` finds the effect by them, and the log names them. Likewise a call keeps
the digest that it got from code with more or fewer optional parameters: see `defaults.py`. If those are in its
key, it keeps the id too: see `related_operations.py`.
"""

import contextlib
import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Final, NamedTuple

import sqlalchemy as sa

from runfold.producers.recording.entry import OpenEntry
from runfold.projections.store.authority_tables import approvals, former_ids, kept_ids, operations
from runfold.projections.store.database import storable
from runfold.workflows.arguments.canonical_json import hashed
from runfold.workflows.arguments.keys import Key
from runfold.workflows.arguments.related_operations import RelatedOperations
from runfold.workflows.authority.store import HAS_HAPPENED, Phase, Row
from runfold.workflows.context import ToolContext
from runfold.workflows.executor import Proposal, subject_of
from runfold.workflows.log_check import restore_from_log
from runfold.workflows.tool_requests import Refusal

_ROWS_AT_ONCE: Final = 500


class Identity(NamedTuple):
    proposal: Proposal
    """The proposal, with the operation's id, key and digest."""
    refusal: Refusal = None


class OperationResolver:
    def __init__(self, tool_context: ToolContext, entry: OpenEntry, proposal: Proposal, key: Key) -> None:
        self._tool_context, self._authority, self._entry = tool_context, tool_context.authority, entry
        self._contract, self._tenant, self._key = proposal.contract, entry.entry.tenant, key
        self._arguments = replace(proposal.arguments, key=key.text, known_digest=proposal.arguments.digest)
        self._given = proposal.arguments
        self._proposal = replace(proposal, arguments=self._arguments, short_digests=self._given.short_digests)
        self._current = proposal.operation_id
        self._former = self._current if key.former is None else self._id_of(key.former)
        self._related = RelatedOperations(self._contract, self._tenant, key)

    def _id_of(self, key: str) -> str:
        return self._contract.operation_id(self._tenant, key)

    def _filed_under(self, key: Key) -> str:
        return self._id_of(key.text) if key.masked is None else f"masked {self._id_of(key.masked)}"

    def identify(self) -> Identity:
        proposal, refusal = self._identify()
        if not self._contract.writes or refusal:
            return Identity(proposal, refusal)
        aliases = self._related.aliases(proposal.operation_id, proposal.arguments.key or self._key.text)
        return Identity(replace(proposal, aliases=aliases, find_rival=self._rival_of))

    def _rival_of(self, operation_id: str) -> str | None:
        with self._authority.transaction() as (db, _):
            rival = self._related.rival(db, operation_id)
        return None if rival is None else str(rival.id)

    def _identify(self) -> Identity:
        if self._contract.writes:
            self._ask_the_log()
        self._read_former_arguments()
        shorter = [] if self._contract.writes else list(map(self._id_of, self._given.short_digests))  # A read's key.
        with self._authority.transaction() as (db, now):
            filed = sa.select(former_ids.c.operation_id).filter_by(current_id=self._filed_under(self._key))
            ids = sorted({self._current, self._former, *db.scalars(filed)})
            claimed = db.execute(operations.select().where(operations.c.id.in_(ids)).order_by(operations.c.id)).all()
            unspent = approvals.select().where(
                approvals.c.operation_id.in_([*ids, *shorter]), approvals.c.state != "spent"
            )
            asked = db.execute(unspent.filter_by(version=self._contract.version)).all()
        sent = [each for each in claimed if each.state != Phase.ABSENT]
        if self._contract.writes and (related := self._among_related(ids, claimed)):
            return related
        if self._key.masked is not None:
            if sent and all(each.id != self._current for each in sent):
                return self._beside_masked(sent[0].id)
            ids = [self._current]
            sent, claimed = ([each for each in rows if each.id in ids] for rows in (sent, claimed))
            asked = [each for each in asked if each.operation_id in ids]
        if sent:
            return self._as_sent(sent, has_choice=len(ids) > 1)
        asked = [each for each in asked if self._is_same_call(each)]
        asked.sort(key=lambda each: (each.state == "granted" and each.expires_at > now, each.opened_at), reverse=True)
        known = [each.operation_id for each in asked] + [each.id for each in claimed]
        chosen = known[0] if known else self._current
        if known and len(ids) > 1 and chosen not in shorter:
            chosen = self._keep(chosen)
        claim = next((each for each in claimed if each.id == chosen), None)
        tried = claim.digest if claim and self._given.are_those_of(claim.digest, claim.short_digests) else None
        digest = next((each.digest for each in asked if each.operation_id == chosen), tried)
        return Identity(self._under(chosen, digest, claim))

    def _among_related(self, own_ids: Sequence[str], own_claims: Sequence[Row]) -> Identity | None:
        """Returns the call as an operation that code with another form of its key has sent or asked for, if any has."""
        respelt = next((each for each in own_claims if each.id == self._current and self._is_respelt(each)), None)
        if own := [each.id for each in own_claims if each.state != Phase.ABSENT]:
            return self._as_related(self._current, respelt) if respelt and own == [self._current] else None
        with self._authority.transaction() as (db, _):
            ids = sorted(self._related.same_key(db).difference(own_ids))
            other = self._related.sent_as_asked(db)
            if not (ids or other or respelt):
                return None
            claims = db.execute(operations.select().where(operations.c.id.in_(ids)).order_by(operations.c.id)).all()
            query = approvals.select().where(approvals.c.operation_id.in_([*ids, *own_ids]))
            asked = db.execute(query.order_by(approvals.c.opened_at, approvals.c.id)).all()
        if sent := [each for each in claims if each.state != Phase.ABSENT]:
            row = min(sent, key=lambda each: (not self._is_same_call(each), each.state != Phase.CONFIRMED))
            return self._as_related(row.id, row)
        if other is not None:
            if other.key is not None and (begun := self._as_begun(other)):
                return Identity(begun)
            message = (
                f"The operation {other.id} was sent for the same request, by code with other defaults or key order. "
                "If a new default is meant to make another operation, give its value."
            )
            return Identity(self._proposal, ("conflict", message))
        # Every code takes the id that was asked for first, so that a denial reaches all the grants.
        known = [each.operation_id for each in asked] + [each.id for each in (*own_claims, *claims)]
        if respelt:
            claims = [*claims, respelt]
        if not known or (known[0] in own_ids and not (respelt and respelt.id == known[0])):
            return None
        usable = (each for each in reversed(asked) if each.operation_id == known[0] and each.state != "spent")
        same = [each for each in usable if each.version == self._contract.version and self._is_same_call(each)]
        approval = min(same, key=lambda each: each.state != "granted", default=None)
        return self._as_related(known[0], next((each for each in claims if each.id == known[0]), None), approval)

    def _is_respelt(self, claim: Row) -> bool:
        """Returns whether an operation with this code's id was sent with another code's key."""
        if claim.key is not None:
            return bool(claim.key != storable(self._key.text))
        with self._authority.transaction() as (db, _):
            return not self._related.knows_key_of(db, claim)

    def _as_related(self, operation_id: str, claim: Row | None, approval: Row | None = None) -> Identity:
        same = approval or (claim if claim and self._is_same_call(claim) else None)
        proposal = self._under(operation_id, same.digest if same else None, None)
        key = (claim.key if claim else None) or self._related.keys.get(operation_id, self._key.text)
        proposal = replace(proposal, arguments=replace(proposal.arguments, key=key))
        if claim is None or claim.state == Phase.ABSENT:
            return Identity(proposal)
        with self._authority.transaction() as (db, _):  # Another call is reconciled from its row alone.
            has_key = self._related.knows_key_of(db, claim) if same else claim.key is not None
        if has_key or claim.state in HAS_HAPPENED:
            return Identity((None if same else self._as_begun(claim)) or proposal)
        message = (
            f"The operation {claim.id} was sent by code with another form of its key, which was not stored. So "
            f"`reconcile` cannot be asked for it. See: runfold operations show {claim.id}"
        )
        return Identity(proposal, ("conflict", message))

    def _ask_the_log(self) -> None:
        """Restores from the log the operations that this call could be.

        The executor asks the log too, but only once the id and the digest are chosen.
        """
        self._tool_context.runtime.refresh()
        is_plain = self._key.text != "0" and not any(mark in self._key.text for mark in "{[:")
        if is_plain and self._former == self._current and self._arguments.former_digest == self._arguments.digest:
            return  # It has no other spelling, so the write is spared a second look at Kafka.
        subject = subject_of(self._tool_context, self._entry, self._proposal)
        for each in sorted({self._current, self._former}):
            restore_from_log(self._tool_context, replace(subject, operation_id=each), self._contract.settle)

    def _under(self, operation_id: str, digest: str | None, claim: Row | None) -> Proposal:
        key, former = self._key.text, self._key.former
        if operation_id != self._current:
            key = (former if operation_id == self._former else claim and self._contract.stored_key(claim)) or key
        arguments = replace(self._arguments, key=key, known_digest=digest or self._arguments.digest)
        arguments = replace(arguments, former_key=None if operation_id == self._former or self._key.masked else former)
        short_digests = self._given.short_digests
        if arguments.digest != self._given.digest:
            short_digests += (self._given.digest,)
        return replace(self._proposal, operation_id=operation_id, arguments=arguments, short_digests=short_digests)

    def _is_same_call(self, row: Row) -> bool:
        """Returns whether an operation's or an approval's row has these arguments."""
        if self._given.are_those_of(row.digest, row.short_digests):
            return True
        stored = self._contract.signature.stored(row.arguments, row.digest, row.seal, row.short_digests)
        return stored is not None and (stored.normal or stored.json) == (self._arguments.normal or self._arguments.json)

    def _as_sent(self, sent: Sequence[Row], *, has_choice: bool) -> Identity:
        """Picks among the operations that were sent.

        There are several if runfold 0.1 sent it once for each spelling.
        """
        same = [each for each in sent if self._is_same_call(each)]
        row = min(same or sent, key=lambda each: each.state != Phase.CONFIRMED)
        if has_choice:
            self._keep(row.id)
        if not same and (begun := self._as_begun(row)):
            return Identity(begun)
        proposal = self._under(row.id, row.digest if same else None, row)
        if same or row.digest != hashed(self._arguments.json):
            return Identity(proposal)
        message = (
            f"The operation {row.id} was sent by an earlier version, which recorded no secret or hidden field. So "
            f"nothing tells whether it had these arguments. See: runfold operations show {row.id}"
        )
        return Identity(proposal, ("conflict", message))

    def _as_begun(self, row: Row) -> Proposal | None:
        """Returns the proposal with the arguments that this very request was sent with, before a default changed."""
        request, contract = self._proposal.request, self._contract
        if request is None or (sent := contract.stored_arguments(row)) is None:
            return None
        uses = self._tool_context.runtime.view(self._entry.owner.run_id).tools
        own = (use for use in uses if (use.request, use.operation_id, use.digest) == (request.id, row.id, row.digest))
        if (use := next(own, None)) is None:
            return None
        return replace(self._proposal, operation_id=row.id, arguments=sent, amount=use.amount, short_digests=())

    def _beside_masked(self, sent: str) -> Identity:
        """Refuses a call whose masked key was sent before.

        What runfold 0.1 sent under a masked key may have been this call, or any other.
        """
        message = (
            f"An earlier version sent {sent} under a key with a secret or hidden field, which it did not record. So "
            f"nothing tells whether that was this call. See: runfold operations show {sent}. If it had no effect, "
            f"settle it as absent. Otherwise, once no run will repeat it, add a constant to the key of "
            f"{self._contract.name}, which makes all its operations new."
        )
        return Identity(self._proposal, ("conflict", message))

    def _keep(self, operation_id: str) -> str:
        """Files the id where any spelling finds it. Returns the first that was kept for the key."""
        insert = self._authority.database.insert
        filed = {"operation_id": operation_id, "tool": self._contract.name, "tenant": self._tenant}
        with self._authority.transaction(writes=True) as (db, _):
            file = insert(former_ids).values(storable(filed | {"current_id": self._current}))
            db.execute(file.on_conflict_do_update(index_elements=["operation_id"], set_={"current_id": self._current}))
            keep = insert(kept_ids).values(current_id=self._current, operation_id=operation_id)
            db.execute(keep.on_conflict_do_nothing())
            return str(db.scalar(sa.select(kept_ids.c.operation_id).filter_by(current_id=self._current)))

    def _read_former_arguments(self) -> None:
        """Files the operations of runfold 0.1 under their present ids.

        Each row is read once, when its tenant first uses its tool. After that, this is one look at an index.
        """
        unread = sa.select(former_ids.c.operation_id).limit(_ROWS_AT_ONCE)
        unread = unread.filter_by(current_id=None, tool=self._contract.name, tenant=storable(self._tenant))
        while True:
            with self._authority.transaction() as (db, _):
                if not (ids := db.scalars(unread).all()):
                    return
                texts: dict[str, list[str]] = {each: [] for each in sorted(ids)}
                for column in (operations.c.id, approvals.c.operation_id):
                    stored = sa.select(column, column.table.c.arguments).where(column.in_(ids))
                    for operation_id, text in db.execute(stored):
                        texts[operation_id].append(text)
            rows = [{"former": each, "current": self._read(each, texts[each])} for each in texts]
            this = (former_ids.c.operation_id == sa.bindparam("former")) & former_ids.c.current_id.is_(None)
            with self._authority.transaction(writes=True, synced=False) as (db, _):
                db.execute(former_ids.update().where(this).values(current_id=sa.bindparam("current")), rows)

    def _read(self, operation_id: str, texts: Sequence[Any]) -> str:
        """Returns the id under which to file a former operation.

        Arguments that give the former id again still hold the key, whatever else was redacted.
        """
        for text in texts:
            with contextlib.suppress(Exception):  # The contract's own functions, on what an older one accepted.
                key = self._contract.spellings_of_key(self._contract.signature.from_program(json.loads(text)))
                if key.former is not None and self._id_of(key.former) == operation_id:
                    return self._filed_under(key)
        return operation_id
