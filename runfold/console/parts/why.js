// Why a run has its state, and the next steps, each with a way to take it.

import { to } from "../address.js";
import { count, headline, tone } from "../format.js";
import { html } from "../html.js";
import { Action, announce } from "./actions.js";
import { Collapsible } from "./basics.js";
import { Icon } from "./icons.js";
import { isTroubled } from "./replay.js";

export const replayAddress = (run) => to("run", { id: run.run_id, ...(isTroubled(run) ? { at: "failure" } : { step: 0 }) });

const VERDICTS = {
  accepted: ["Accept", "It says that the outcome is fine, so calls that ended badly and writes that were refused no longer count against the run."],
  rejected: ["Reject", "The run then reads failed. To rate an answer and leave the state alone, give a score."],
};

export function GiveVerdict({ run, verdict }) {
  const [label, effect] = VERDICTS[verdict];
  return html`<${Action}
    label=${label}
    title="${label} this run?"
    effect=${effect}
    run=${run.run_id}
    tenant=${run.tenant}
    path="runs/${encodeURIComponent(run.run_id)}/verdict"
    values=${{ verdict, revision: run.verdict_revision }}
    done=${() => `Recorded: you ${verdict} this run.`}
  />`;
}

function Command({ text }) {
  const copy = () => navigator.clipboard.writeText(text).then(() => announce("Copied."), () => announce("The browser does not allow copying."));
  return html`<div class="command">
    <code>${text}</code>
    ${navigator.clipboard && html`<button class="quiet" aria-label="Copy the command" onClick=${copy}><${Icon} name="copy" /></button>`}
  </div>`;
}

/** Returns, by a step's topic, the words and the address of the page on which it is taken. */
function linksOf(run) {
  const [duplicated] = Object.entries(run.operations_duplicated);
  const queue = (name) => to(name, { run: run.run_id });
  const replay = [isTroubled(run) ? "Replay it from the failure" : "Replay it", replayAddress(run)];
  return {
    replay,
    show: replay,
    quarantine: ["Open the quarantine", queue("quarantine")],
    approvals: ["Open its approvals", to("approvals", { run: run.run_id, all: run.reason === "approval_granted" ? true : null })],
    handlers: ["Open its handler's queue", queue("handlers")],
    operations: [duplicated ? `Open the operation ${duplicated[0]}, which had ${count(duplicated[1].length, "effect")}` : "Open its operations in doubt", queue("operations")],
  };
}

/** What waits for a person gets a link even where a worse reason hides it. */
const waitingTopics = (run) =>
  [
    run.quarantined > 0 && "quarantine",
    run.tools.some((use) => use.approval_state === "open" || (use.standing && use.status === "approval_expired")) && "approvals",
    (run.in_doubt > 0 || Object.keys(run.operations_duplicated).length > 0 || run.tools.some((use) => use.status === "unconfirmed")) && "operations",
  ].filter(Boolean);

export function Why({ run, why }) {
  const links = linksOf(run);
  const link = (topic) => links[topic] && html`<a key=${topic} class="next" href=${links[topic][1]}>${links[topic][0]} →</a>`;
  const step = ({ text, command, topic }) =>
    html`<li class="stack tight">
      <p>${text}</p>
      ${topic === "verdict" ? html`<div><${GiveVerdict} run=${run} verdict="accepted" /></div>` : link(topic)}
      ${command && topic !== "why" && html`<${Command} text=${command} />`}
    </li>`;
  const [first, ...later] = why.steps;
  return html`<section class="card padded why ${tone(run.state)}" aria-label="Why it has this state">
    <div class="stack tight">
      <h2 class="toned">${headline(why)}</h2>
      ${why.details.map((each) => html`<p>${each}</p>`)}
      ${waitingTopics(run).filter((topic) => topic !== first?.topic).map(link)}
    </div>
    ${first && html`<div class="stack tight">
      <h3>Next step</h3>
      <ol>${step(first)}</ol>
      ${later.length > 0 && html`<${Collapsible} name="steps" label=${count(later.length, "more step")}>${() => html`<ol class="stack">${later.map(step)}</ol>`}<//>`}
    </div>`}
  </section>`;
}
