// What was done to a rollout, by whom, and on what evidence.

import { useRemembered } from "../address.js";
import { count, listed, number, timestamp, title, words } from "../format.js";
import { html } from "../html.js";
import { Facts, visible } from "./basics.js";
import { share } from "./figures.js";
import { EvaluationLink, actOf } from "./rollout-words.js";

const LATEST = 12;
const SHADES = { kill: "bad", roll_back: "bad", flag_off: "warn", new_tools: "warn", accept_tools: "warn", advance: "brand", start: "brand" };
const RULES = { faults: "Too many faults", score: "A score under its bar", gate: "A hard gate" };
/** Digests, which mean nothing to a reader. */
const UNSHOWN = ["tools", "shape", "step"];

const told = (value) =>
  value !== null && typeof value === "object"
    ? Object.entries(value).filter(([name]) => !UNSHOWN.includes(name)).map(([name, each]) => `${words(name)} ${told(each)}`).join(", ")
    : visible(String(value));

const TELLERS = {
  layers: (layers) => ["Changes", words(layers)],
  parity: ({ model, verified }) => ["Verified", listed(model && visible(model), timestamp(verified))],
  evaluation: (id) => ["Evaluation", html`<${EvaluationLink} id=${id} />`],
  decision: ({ id, owner }) => ["Decision", listed(visible(id), visible(owner))],
  runs: ({ sound, faults, excused, pending }) => [
    "Runs of the step before",
    listed(`${number(sound)} sound`, `${number(faults)} with a fault`, excused > 0 && `${number(excused)} excused`, pending > 0 && `${number(pending)} pending`),
  ],
};

export function Evidence({ event: { evidence, reason } }) {
  const { stop, ...rest } = evidence;
  const ofStop = stop && {
    Rule: listed(RULES[stop.rule] ?? stop.rule, stop.name && visible(stop.name)),
    "Runs against it by then, across steps": stop.runs > 0 && `${number(stop.bad)} of ${number(stop.runs)} (${share(stop.bad / stop.runs)})`,
  };
  const others = Object.entries(rest).filter(([name, value]) => !UNSHOWN.includes(name) && value !== reason);
  return html`<${Facts} values=${{ ...ofStop, ...Object.fromEntries(others.map(([name, value]) => TELLERS[name]?.(value) ?? [title(name), told(value)])) }} />`;
}

const Event = ({ event }) =>
  html`<li class=${event.void ? "plain" : event.stage === "promoted" ? "good" : (SHADES[event.act] ?? "plain")}>
    <span class="dot" />
    <div>
      <p class="row apart"><b>${event.void ? html`<s>${actOf(event)}</s>` : actOf(event)}</b><small>${listed(event.actor && visible(event.actor), timestamp(event.at))}</small></p>
      ${event.void && html`<p class="warn toned">It changed nothing: ${visible(event.void)}</p>`}
      ${event.reason && html`<p class="said soft">${visible(event.reason)}</p>`}
      <${Evidence} event=${event} />
    </div>
  </li>`;

export function History({ events }) {
  const [isWhole, setWhole] = useRemembered("whole history", false);
  const shown = events.toReversed().slice(0, isWhole ? Infinity : LATEST);
  return html`<section class="card padded stack" aria-label="History">
    <h2>History</h2>
    <ol class="history">${shown.map((event) => html`<${Event} key=${event.id} event=${event} />`)}</ol>
    ${events.length > LATEST && html`<div><button class="plainly" aria-expanded=${isWhole} onClick=${() => setWhole(!isWhole)}>${isWhole ? "Show less" : `Show all ${count(events.length, "event")}`}</button></div>`}
  </section>`;
}
