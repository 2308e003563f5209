// All that happened in a run, in order and nested in its spans, each with a bar for when.

import { to, useRemembered } from "../address.js";
import { between, count, duration, listed, timestamp, tone, words } from "../format.js";
import { html, useMemo } from "../html.js";
import { Badge, Collapsible, Facts, visible } from "./basics.js";
import { Icon } from "./icons.js";
import { CallBadge, REPEAT, UseBadge, hasReplied, isBad, priced, tokensOf } from "./outcomes.js";
import { Failure, Payload, Said } from "./text.js";

const PAGE = 100;
const DEEPEST = 8;

const inset = (name, told) => html`<p class="inset"><b>${name}</b> <span class="soft">${told}</span></p>`;
const payload = (id, label, value) => value != null && html`<${Payload} name="${id} ${label}" label=${label} value=${value} />`;

function call(each) {
  const { id, usage } = each;
  const asked = [...each.tool_requests, ...each.approval_requests].map((request) => request.name ?? "a tool");
  const hosted = (use, index) => [
    inset(use.name, listed(use.is_error ? "failed" : use.status, `run by the ${words(use.executor)}`, `reaches ${words(use.authority)}`, `billed by ${words(use.billable_unit)}`)),
    use.evidence.length > 0 && payload(`${id} ${index}`, "Evidence", use.evidence),
  ];
  const facts = () => ({
    Tokens: tokensOf(usage),
    "Cached tokens": usage.cached_input_tokens,
    "Reasoning tokens": usage.reasoning_tokens,
    Cost: listed(priced(each.cost), words(each.cost.note)),
    Prices: each.cost.price_version,
    "First output after": each.first_output_at && duration(between(each.started_at, each.first_output_at)),
    API: each.api,
    Host: each.host,
    "HTTP status": each.http_status,
    "Requested model": each.requested_model,
    "Provider object": each.provider_object_id,
    Request: each.request_id,
    Trace: each.trace_id,
  });
  return {
    id,
    parent: each.span_id,
    icon: "call",
    name: each.model ?? each.requested_model ?? "A model call",
    state: hasReplied(each) ? "completed" : each.state,
    badge: html`<${CallBadge} call=${each} />`,
    note: listed(asked.length > 0 && `asked for ${[...new Set(asked)].join(", ")}`, each.attempt && `retry ${each.attempt}`, !each.standing && isBad(each.state) && "made up for"),
    start: each.started_at,
    end: each.ended_at,
    said: each.text || each.refusal,
    error: each.error,
    body: () => [html`<${Facts} values=${facts()} />`, each.hosted_tool_calls.map(hosted), payload(id, "Structured output", each.structured_output)],
  };
}

function toolUse(use) {
  const decision = (each) => inset(`Policy: ${words(each.answer)}`, listed(each.rules.join(", "), `at ${words(each.stage)}`, each.reason));
  const answer = (each) => inset(`Approval: ${each.state}`, listed(each.actor && `by ${each.actor}`, timestamp(each.at), each.reason, each.approval_id));
  const receipt = (each) =>
    inset(
      `${use.from_record ? "Earlier receipt" : "Receipt"}: ${words(each.receipt) ?? "none"}`,
      listed(`attempt ${each.number}`, each.source && each.source !== "earlier" && `from ${each.source}`, each.actor, each.external_id && `id ${each.external_id}`, each.error, each.reason && `${timestamp(each.at)}: ${each.reason}`),
    );
  // A use that stopped for an approval keeps that status after a later use has done its work.
  const onlyWaited = use.error?.code === "approval_required";
  const isOver = onlyWaited && !use.standing && ["waiting_for_approval", "approved"].includes(use.status);
  // A repeat copies the receipt that it was answered from, and a copy would read as a second effect.
  const receipts = use.receipts.filter((each) => each.source !== "earlier" || use.receipts.find(({ number }) => number === each.number) === each);
  return {
    id: use.id,
    parent: use.span_id,
    icon: "tool",
    name: use.tool,
    state: use.from_record || isOver ? null : use.status,
    badge: isOver ? html`<${Badge}>Asked for approval<//>` : (use.access === "write" || use.status !== "succeeded") && html`<${UseBadge} status=${use.status} isRepeat=${use.from_record} />`,
    note: listed(`${use.access} tool`, !use.standing && !isOver && use.status !== "succeeded" && use.access === "write" && "made up for"),
    start: use.started_at,
    end: use.ended_at,
    error: !onlyWaited && use.error,
    isOpen: use.access === "write" && !use.from_record && !isOver,
    body: () => [
      use.from_record && html`<p class="soft">${REPEAT}</p>`,
      payload(use.id, "Arguments", use.arguments),
      use.decisions.map(decision),
      use.approval_decisions.map(answer),
      use.approval_id && !use.approval_decisions.length && inset(`Approval: ${use.approval_state}`, listed(use.decided_by && `by ${use.decided_by}`, use.approval_id)),
      use.access !== "read" && receipts.map(receipt),
      payload(use.id, use.from_record ? "Earlier result" : "Result", use.result),
      use.operation_id && html`<small>Operation ${use.operation_id}</small>`,
    ],
  };
}

const span = (each, run) => ({
  id: each.id,
  parent: each.parent_id,
  icon: "code",
  name: each.name,
  state: each.status,
  badge: each.status !== "succeeded" && html`<${Badge} state=${each.status} />`,
  start: each.started_at,
  end: each.ended_at,
  error: each.error,
  body: () =>
    each.input == null && each.output == null
      ? html`<p class="soft">${run.entries.some((entry) => entry.capture === "metadata") ? "The run keeps no content, so its input and output were not recorded." : "It has no input or output."}</p>`
      : [payload(each.id, "Input", each.input), payload(each.id, "Output", each.output)],
});

const entry = (each, run) => ({
  id: each.id,
  icon: "enter",
  name: each.id === run.entries[0].id ? "Entered" : "Entered again",
  state: each.error ? "failed" : null,
  badge: each.error && html`<${Badge} state="failed">Raised<//>`,
  note: listed(each.principal && `as ${each.principal}`, each.taken_over ? "taken over since" : !each.closed_at && "not left"),
  start: each.opened_at,
  end: each.closed_at,
  error: each.error,
  body: () => html`<${Facts} values=${{ Workflow: each.workflow, Service: each.service, Release: each.release, Capture: each.capture }} />`,
});

function unknown(each, run) {
  const hasStopped = run.consequential && !each.allowed_by;
  const [state, label] = each.released ? ["released", "Released"] : each.allowed_by ? [null, "Allowed"] : hasStopped ? ["failed", "In quarantine"] : ["incomplete", "Flagged"];
  return {
    key: `${each.stream_id}:${each.seq}`,
    icon: "alert",
    name: `Unknown ${words(each.category)}`,
    state,
    badge: html`<${Badge} state=${state}>${label}<//>`,
    note: each.allowed_by ? `by ${each.allowed_by}, so it stopped nothing` : !run.consequential && "it stopped nothing",
    start: each.at,
    isOpen: hasStopped && !each.released,
    body: () => [html`<a href=${to("quarantine", { type: each.type, run: run.run_id })}>${visible(each.type)}</a>`, each.cause && html`<p class="soft">${each.cause}</p>`],
  };
}

const otherRequest = (each) => ({
  parent: each.span_id,
  icon: "globe",
  name: `${each.purpose === "unread" ? `Unread ${each.method === "POST" ? "POST" : "WebSocket"}` : each.method} ${each.path ?? ""}`,
  state: each.state,
  badge: each.state && each.state !== "completed" && html`<${Badge} state=${each.state} />`,
  start: each.at,
  body: () => html`<${Facts} values=${{ Host: each.host, "HTTP status": each.http_status, Model: each.model, Tokens: each.usage?.input_tokens, Cost: priced(each.cost) }} />`,
});

const webhook = (each) => ({
  icon: "enter",
  name: `Webhook ${each.type}`,
  start: each.received_at,
  body: () => html`<${Facts} values=${{ Provider: each.provider, Object: each.object_id, Delivery: each.id }} />`,
});

/** Returns the run's moments, each span before what is in it. One whose span is not there stands at the top. */
function momentsOf(run) {
  const kinds = [[run.entries, entry], [run.spans, span], [run.calls, call], [run.tools, toolUse], [run.unknown_events, unknown], [run.other_requests, otherRequest], [run.webhooks, webhook]];
  const all = kinds.flatMap(([things, make]) => things.map((each) => make(each, run)));
  // A Date drops the microseconds, which the text still has.
  all.sort((a, b) => between(b.start, a.start) || (a.start < b.start ? -1 : Number(a.start > b.start)));
  const [spans, inside] = [new Set(run.spans.map((each) => each.id)), Map.groupBy(all, (each) => each.parent)];
  const placed = new Set();
  for (const root of [...all.filter((each) => !spans.has(each.parent)), ...all]) {
    for (const waiting = [[root, 0]]; waiting.length; ) {
      const [each, depth] = waiting.pop();
      if (placed.has(each)) continue;
      placed.add(Object.assign(each, { depth, key: each.key ?? each.id ?? `${each.name} ${each.start}` }));
      if (spans.has(each.id)) for (const child of inside.get(each.id)?.toReversed() ?? []) waiting.push([child, depth + 1]);
    }
  }
  return [...placed];
}

function Moment({ run, moment, whole, isReplay }) {
  const { key, id, icon, name, state, badge, note, start, end, said, error, depth, isOpen, body } = moment;
  const [from, took] = [Math.max(between(run.started_at, start), 0), end && between(start, end)];
  const head = html`<${Icon} name=${icon} />
    <span class="row"><b>${visible(name)}</b>${badge}${note && html`<small>${note}</small>`}</span>
    <small class="number">${end && duration(took)}</small>
    <span class="track"><i style=${{ "--from": `${(100 * from) / whole}%`, "--width": `${(100 * (took ?? 0)) / whole}%` }} /></span>`;
  const details = () => html`<div class="stack tight">
    ${body()}
    <small class="row"><span>${timestamp(start)}, ${duration(from)} into the run</span>${id && html`<a href=${to("run", { id: run.run_id, at: id })}>Show in the replay</a>`}</small>
  </div>`;
  return html`<li class="moment ${tone(state)}" aria-level=${depth + 1} style=${{ "--depth": Math.min(depth, DEEPEST) }}>
    <${Collapsible} name="moment ${key}" label=${head} open=${Boolean(isOpen)}>${details}<//>
    ${isReplay && said && html`<${Said} name="moment ${key}" text=${said} limits=${{ chars: 2500, lines: 30 }} />`}
    ${error && html`<${Failure} name="moment ${key}" error=${error} />`}
  </li>`;
}

/** A replay has no conversation beside it, so there each call shows its text, and a long list shows its end. */
export function Timeline({ run, isReplay }) {
  const [most, setMost] = useRemembered("moments", PAGE);
  const all = useMemo(() => momentsOf(run), [run]);
  const whole = all.reduce((longest, each) => Math.max(longest, between(run.started_at, each.end ?? each.start)), 1);
  const hidden = all.length - most;
  const more = hidden > 0 && html`<p class="more row">
    <small>${count(hidden, isReplay ? "earlier item" : "more item")}</small>
    <button onClick=${() => setMost(most + PAGE)}>Show more</button><button onClick=${() => setMost(Infinity)}>Show all</button>
  </p>`;
  const shown = isReplay ? all.slice(-most) : all.slice(0, most);
  return html`${isReplay && more}
    <ol class="timeline" aria-label="Timeline">${shown.map((each) => html`<${Moment} key=${each.key} run=${run} moment=${each} whole=${whole} isReplay=${isReplay} />`)}</ol>
    ${!isReplay && more}`;
}
