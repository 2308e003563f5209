// The queue of writes that wait for a person.

import { to } from "../address.js";
import { listed, timestamp } from "../format.js";
import { html } from "../html.js";
import { Action } from "../parts/actions.js";
import { Ago, Badge, Empty, Facts, Heading, Json, RunLink } from "../parts/basics.js";
import { QueueFilters } from "../parts/filters.js";
import { NoMatch, Queue } from "../parts/queue.js";
import { useSteadyPage } from "../steady.js";

const LIFETIMES = [[3600, "1 hour"], [900, "15 minutes"], [28_800, "8 hours"], [86_400, "1 day"]];

export function Approvals({ query: { all, run, tenant, cursor } }) {
  const live = useSteadyPage("approvals", { all, run_id: run, tenant, cursor }, { isLatestFirst: all });
  const none = html`<${Empty} icon="check" tone="good" title=${all ? "No approvals yet" : "Nothing waits for approval"}>
    A write that the policy leaves to a person appears here.
  <//>`;
  return html`
    <${Heading} title="Approvals">A grant allows one effect, with exactly these arguments. It runs nothing by itself.<//>
    <${QueueFilters} waiting="Open" />
    <${Queue} live=${live} card=${Approval}>${run || tenant ? html`<${NoMatch} />` : none}<//>
  `;
}

const Arguments = ({ approval }) => html`
  ${approval.arguments === null ? html`<p class="notice warn">The arguments were not recorded.</p>` : html`<${Json} value=${approval.arguments} />`}
  ${approval.redacted && html`<p class="notice warn">These are redacted: the arguments that would run differ from them.</p>`}
`;

const told = ({ actor, at, reason }) => listed(`by ${actor}`, timestamp(at), reason);

const EarlierDenials = ({ approval }) => approval.earlier_denials.map((each) => html`<p class="notice warn">Denied before, ${told(each)}</p>`);

/** The server answers an operator's second grant with their first. */
function outcomeOf({ tool, decided_at, expires_at }, given) {
  const isAsAsked = Math.abs(Date.parse(expires_at) - Date.parse(decided_at) - given.expires_in * 1000) < 1000;
  return isAsAsked ? `Granted ${tool}.` : `Nothing changed: you had already granted ${tool} at ${timestamp(decided_at)}, and that grant keeps its expiry.`;
}

function Decisions({ approval }) {
  const { id, state, tool, run_id, tenant } = approval;
  const about = { run: run_id, tenant, values: { id }, fields: html`<${Arguments} approval=${approval} />` };
  const said = (text) => html`${text} <a href=${to("run", { id: run_id })}>Open the run</a>`;
  if (["granted", "expired"].includes(state)) {
    return html`<${Action} key="revoke" ...${about} label=${state === "expired" ? "Close" : "Revoke"} path="approvals/revoke"
      title="Take back the grant of ${approval.actor}?"
      effect="The approval is then denied. The model is told your reason, and not your name."
      done=${() => said(`Revoked the grant of ${tool}.`)} />`;
  }
  const terms = html`
    ${about.fields}
    <${EarlierDenials} approval=${approval} />
    <label>Good for<select name="expires_in">${LIFETIMES.map(([value, text]) => html`<option value=${value}>${text}</option>`)}</select></label>
  `;
  return state === "open" && html`
    <${Action} ...${about} label="Deny" path="approvals/deny" title="Deny this ${tool}?"
      effect="The tool will not run with these arguments. The model is told your reason, and not your name."
      done=${() => said(`Denied ${tool}.`)} />
    <${Action} ...${about} label="Grant" primary path="approvals/grant" title="Grant this ${tool}?" fields=${terms}
      effect="It runs once, when the application resumes the run."
      done=${(granted, given) => said(`${outcomeOf(granted, given)} Its handler, or the application, must resume the run before ${timestamp(granted.expires_at)}.`)} />
  `;
}

function Approval({ item: approval }) {
  const { id, state, tool } = approval;
  const facts = {
    Run: html`<${RunLink} id=${approval.run_id} />`,
    Tenant: approval.tenant,
    "Asked by": listed(...approval.asked_by),
    "Revoked grant": approval.revoked_grant && told(approval.revoked_grant),
    "Decided by": approval.actor,
    Decided: approval.decided_at && timestamp(approval.decided_at),
    Why: approval.reason,
    Expired: state === "expired" && timestamp(approval.expires_at),
    Expires: ["open", "granted"].includes(state) && approval.expires_at && timestamp(approval.expires_at),
    Approval: html`<code>${id}</code>`,
  };
  return html`<article class="card padded stack">
    <div class="row apart">
      <div class="row"><h2>${tool}</h2><${Badge} state=${state} /><small>asked <${Ago} time=${approval.opened_at} /></small></div>
      <div class="row"><${Decisions} approval=${approval} /></div>
    </div>
    <${Arguments} approval=${approval} />
    <${EarlierDenials} approval=${approval} />
    ${state === "expired" && html`<p class="notice warn">The grant expired before it was spent. Resuming the run asks again.</p>`}
    <${Facts} values=${facts} />
  </article>`;
}
