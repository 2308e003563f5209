// One run: why it has its state, its totals, its conversation with its scores and timeline, and its replay.

import { to, useVisit } from "../address.js";
import { between, cost, count, duration, listed, number, timestamp, title, words } from "../format.js";
import { html } from "../html.js";
import { useGet } from "../live.js";
import { Badge, Chip, Choices, Collapsible, RunLink, Tiles, visible } from "../parts/basics.js";
import { Conversation } from "../parts/conversation.js";
import { ErrorNotice, Loaded } from "../parts/loaded.js";
import { tokensTile } from "../parts/outcomes.js";
import { Replay } from "../parts/replay.js";
import { Scores } from "../parts/scores.js";
import { Timeline } from "../parts/timeline.js";
import { GiveVerdict, Why, replayAddress } from "../parts/why.js";

const FEW_CHILDREN = 3;

/** A worse state can hide that a program is still in the run. */
const isRunning = (run) => run.reason !== "expired" && (run.state === "in_progress" || run.entries.some((each) => !each.closed_at && !each.taken_over));

function Header({ run, isReplay }) {
  const { run_id: id, workflow, tenant, session, user, service, release, parent_run_id: parent, child_run_ids: children } = run;
  const filter = (name, value, more) => value && html`<${Chip} name=${name} value=${value} href=${to("runs", { [name]: value, ...more })} />`;
  return html`<header class="stack tight">
    <div class="row apart">
      <div class="row"><h1>${id}</h1><${Badge} state=${run.state} /></div>
      <${Choices} label="View" choices=${[["Conversation", to("run", { id }), !isReplay], ["Replay", replayAddress(run), isReplay]]} />
    </div>
    <div class="row names">
      <small>${timestamp(run.started_at)}</small>
      ${session && html`<${Chip} name="session" value=${session} href=${to("session", { id: session, tenant })} />`}
      ${run.labels["rollout.role"] && html`<${Chip} name="rollout" value=${workflow} href=${to("rollout", { workflow, run: id, step: run.labels["rollout.step"] })} />`}
      ${filter("user", user, { tenant })}
      ${parent && html`<${Chip} name="parent" value=${parent} href=${to("run", { id: parent })} />`}
      ${children.length <= FEW_CHILDREN && children.map((child) => html`<${Chip} name="child" value=${child} href=${to("run", { id: child })} />`)}
      ${Object.entries({ workflow, tenant, service, release }).map(([name, value]) => filter(name, value))}
      ${Object.entries(run.labels).map(([name, value]) => html`<${Chip} name=${name} value=${value} href=${to("runs", { label: `${name}=${value}` })} />`)}
      ${run.consequential && html`<span class="chip"><b>consequential</b></span>`}
    </div>
    ${children.length > FEW_CHILDREN && html`<${Collapsible} name="children" label="${number(children.length)} children">
      ${() => html`<p class="row children">${children.map((child) => html`<${RunLink} id=${child} />`)}</p>`}
    <//>`}
  </header>`;
}

function withChildren(run, { data, error }) {
  if (!data) return ["Cost with children", "–", error ? "it could not be loaded" : "loading"];
  const sum = run.cost.usd == null && data.cost_usd == null ? null : run.cost.usd + data.cost_usd;
  return ["Cost with children", cost(sum, run.unpriced_calls + data.unpriced_calls), `${cost(data.cost_usd, data.unpriced_calls)} in ${count(data.runs, "run")} below it`];
}

function Totals({ run }) {
  const isParent = run.child_run_ids.length > 0;
  const descendants = useGet(isParent ? "descendants" : null, { run: run.run_id }, { seconds: 5 });
  const tiles = [
    [isParent ? "Own cost" : "Cost", cost(run.cost.usd, run.unpriced_calls), words(run.cost.note) ?? (run.cost.price_version && `prices: ${run.cost.price_version}`)],
    isParent && withChildren(run, descendants),
    tokensTile(run),
    ["Calls", number(run.call_count), run.bad_calls > 0 && `${number(run.bad_calls)} ended badly`],
    ["Took", duration(run.ended_at && between(run.started_at, run.ended_at)), !run.ended_at && "it has not ended"],
  ];
  return html`<div class="figures"><${Tiles} tiles=${tiles} /></div>`;
}

const Given = ({ verdict: { value, reason, actor, at, holds } }) =>
  html`<li>
    <p class=${holds ? "said" : "said soft"}>${listed(title(value), reason)}</p>
    <small>${listed(actor && `by ${visible(actor)}`, timestamp(at), !holds && "does not hold")}</small>
  </li>`;

const Verdict = ({ run }) =>
  html`<section class="card padded stack tight" aria-label="Verdict">
    <header class="row apart"><h2>Verdict</h2><small>It can change the run's state.</small></header>
    <div class="row apart">
      ${run.verdicts.length > 0 ? html`<ul class="stack tight">${run.verdicts.toReversed().map((each) => html`<${Given} verdict=${each} />`)}</ul>` : html`<p class="soft">None</p>`}
      <div class="row">${["accepted", "rejected"].map((each) => each !== run.verdict && html`<${GiveVerdict} run=${run} verdict=${each} />`)}</div>
    </div>
  </section>`;

const Overview = ({ run, why }) =>
  html`<${Totals} run=${run} />
    <div class="columns">
      <${Conversation} subject=${{ run: run.run_id }} isRunning=${isRunning(run)} version=${run.revision} following=${isRunning(run) ? run : null} calls=${run.calls}>
        ${isRunning(run) ? "No model has been called yet." : "This run called no model, so it has no conversation."}
      <//>
      <div class="stack">
        <${Scores} run=${run} />
        <section class="card padded stack tight"><h2>Timeline</h2><${Timeline} run=${run} /></section>
        ${why && html`<${Why} run=${run} why=${why} />`}
        <${Verdict} run=${run} />
      </div>
    </div>`;

export function Run({ query: { id, step, at } }) {
  const [live, visit] = [useGet(id ? "why" : null, { run: id }), useVisit()];
  if (!id) return html`<${ErrorNotice} error=${{ status: 404, message: "The address names no run." }} />`;
  const isReplay = step !== undefined || Boolean(at);
  const show = ({ run, why }) => {
    // What needs nobody's attention does not come before the conversation, which also stays put when a run ends well.
    const isCalm = run.state === "completed" ? !why.steps.length : isRunning(run) && ["entry_open", "call_open", "span_open", "tool_running"].includes(run.reason);
    return html`<${Header} run=${run} isReplay=${isReplay} />
      ${!isCalm && html`<${Why} run=${run} why=${why} />`}
      ${isReplay ? html`<${Replay} key=${visit.id} run=${run} step=${step} at=${at} />` : html`<${Overview} run=${run} why=${isCalm && why} />`}`;
  };
  return html`<${Loaded} live=${live}>${show}<//>`;
}
