// The queue of writes whose outcome nobody knows.

import { get } from "../api.js";
import { h } from "../dom.js";
import { listed, moment, words } from "../format.js";
import { live } from "../live.js";
import { action } from "../parts/actions.js";
import { ago, badge, empty, facts, heading, json, runLink, visible } from "../parts/basics.js";
import { noMatch, queueFilters } from "../parts/filters.js";
import { icon } from "../parts/icons.js";
import { pager } from "../parts/table.js";

export function operations({ all, run, tenant, cursor }, signal) {
  const none = () => run || tenant ? noMatch() : empty("check", "good", all ? "No operations yet" : "Nothing is in doubt", "A write that was sent, and has no receipt or confirmation, appears here.");
  return [
    heading("Operations in doubt", "These writes may have happened. Look in the system of record, and say what it shows."),
    queueFilters("Unsettled"),
    live(signal, () => get("operations", { all, run_id: run, tenant, cursor }), (page) => [page.items.length ? page.items.map(card) : none(), pager(page)]),
  ];
}

const nameOf = ({ tool, key }) => visible(listed(tool, key));

function settle(operation) {
  const { id, tool, attempts } = operation;
  const outcomes = [["", "Choose…"], ["done", "It happened"], ["absent", "It did not happen, and may be sent again"]];
  return action({
    label: "Settle",
    primary: true,
    title: `Settle ${nameOf(operation)}`,
    effect: "This sends nothing. Every run that met the operation is told.",
    fields: () => [
      h("label", "The system of record shows", h("select", { name: "outcome", required: true }, outcomes.map(([value, text]) => h("option", { value }, text)))),
      h("label", "Its id there, if it happened", h("input", { name: "external_id", maxlength: 256, autocomplete: "off" })),
    ],
    path: "operations/settle",
    values: { id, attempt: attempts.at(-1)?.number },
    done: (settled) => `The ${tool} is settled as ${settled.state}.`,
  });
}

function attempt({ number, receipt, error, actor, claimed_at }) {
  const told = listed(receipt ? words(receipt) : "no receipt", error, actor && `by ${actor}`, moment(claimed_at));
  return h("div.inset.row", icon("receipt"), h("h3", `Attempt ${number}`), h("span.soft", told));
}

function card(operation) {
  const { state } = operation;
  return h(
    "article.card.padded.stack",
    h(
      "div.row.apart",
      h("div.row", h("h2", nameOf(operation)), badge(state), h("small", ago(operation.updated_at))),
      ["in_doubt", "unconfirmed"].includes(state) && settle(operation),
    ),
    operation.arguments !== null && json(operation.arguments),
    operation.attempts.map(attempt),
    facts({
      Runs: h("span.row", operation.run_ids.map((id) => runLink(id))),
      Tenant: operation.tenant,
      "May land until": state === "in_doubt" && moment(operation.settles_at),
      "External id": operation.external_id,
      Operation: h("code", operation.id),
    }),
  );
}
