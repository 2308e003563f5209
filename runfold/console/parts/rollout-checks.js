// What stands in the way of a rollout's next stage, and how a step's runs stand against the bar.

import { addressWith } from "../address.js";
import { session } from "../api.js";
import { count, listed, number, words } from "../format.js";
import { html } from "../html.js";
import { RunLink, visible } from "./basics.js";
import { share } from "./figures.js";
import { Icon } from "./icons.js";
import { Loaded } from "./loaded.js";
import { EvaluationLink, STAGES, stageName } from "./rollout-words.js";
import { SOURCES } from "./scores.js";

const MOST_CAUSES = 8;

const withEvaluations = (text) => text.split(/\b(ev-[0-9a-f]+)\b/).map((piece, index) => (index % 2 ? html`<${EvaluationLink} id=${piece} />` : piece));

/** A sentence may end with the command that sees to it. */
const withCommand = (text) => visible(text).split(/(?<=(?:See|Run|why): )(runfold [a-z -]+)$/).map((piece, index) => (index % 2 ? html`<code>${piece}</code>` : withEvaluations(piece)));

const Findings = ({ label, shade, icon, texts }) =>
  texts.length > 0 && html`<ul class="findings ${shade}" aria-label=${label}>${texts.map((text) => html`<li><${Icon} name=${icon} /><span>${withCommand(text)}</span></li>`)}</ul>`;

/** It never reads as ready while a check was left out. */
function verdictOf(checks) {
  if (!checks || checks.is_pending) return ["plain", "Not known"];
  if (checks.objections.length > 0) return ["warn", "Blocked"];
  return checks.unchecked.length > 0 ? ["plain", "Not fully checked"] : ["good", "Ready"];
}

export function NextStage({ rollout: { stage, scripted }, checks }) {
  const [next, [shade, verdict]] = [STAGES[STAGES.indexOf(stage) + 1], verdictOf(checks.data)];
  function show({ is_pending, objections, unchecked, warnings, is_watched }) {
    if (is_pending) return html`<p class="soft" role="status">The checks take long, and are still running…</p>`;
    return html`
      <${Findings} label="Objections" shade="warn" icon="stop" texts=${objections} />
      ${shade === "good" && html`<p>Nothing stands in the way.</p><pre>runfold rollout advance --to ${next}${scripted && " --scripted"} --actor NAME --reason TEXT</pre>`}
      ${unchecked.length > 0 && !objections.length && html`<p>Nothing that was checked stands in the way.</p>`}
      ${unchecked.length > 0 && html`<div class="stack tight">
        <p class="caption">Not checked, since this server cannot read the workflow's folder</p>
        <${Findings} label="Not checked" shade="plain" icon="doubt" texts=${unchecked} />
        <small>Run <code>runfold rollout status</code> in the workflow's folder, or serve with <code>--rollout FOLDER</code>.</small>
      </div>`}
      ${warnings.map((text) => html`<p class="notice warn">${withCommand(text)}</p>`)}
      ${is_watched && html`<${Findings} label="Watcher" shade="good" icon="check" texts=${[`A watcher is alive. ${stage === "shadow" ? "From the next stage on, it" : "It"} rolls back a candidate that breaks the bar or a hard gate.`]} />`}
    `;
  }
  return html`<section class="card padded stack" aria-label="Next stage">
    <header class="row apart"><h2>Next: ${stageName(next).toLowerCase()}</h2><span class="badge ${shade}">${verdict}</span></header>
    ${session.tenant ? html`<p class="soft">The checks rest on every tenant's runs, so they need a token without a tenant.</p>` : html`<${Loaded} live=${checks}>${show}<//>`}
  </section>`;
}

const Meter = ({ name, note, text, part, shade }) =>
  html`<div class="meter ${shade}">
    <p class="row apart"><span>${name}</span><span class="number">${text}</span></p>
    <i style=${{ "--share": Math.min(part || 0, 1) }} />
    <small>${note}</small>
  </div>`;

function Causes({ label, causes, action }) {
  const all = Object.entries(causes);
  const item = ([cause, ids]) => html`<li><span>${visible(cause)}</span><small><${RunLink} id=${ids[0]}>latest<//></small><b class="number">${number(ids.length)}</b></li>`;
  return all.length > 0 && html`<div class="stack tight">
    <p class="row apart"><span class="caption">${label}</span><small>${action}</small></p>
    <ul class="causes" aria-label=${label}>${all.slice(0, MOST_CAUSES).map(item)}</ul>
    ${all.length > MOST_CAUSES && html`<small>and ${count(all.length - MOST_CAUSES, "other cause")}</small>`}
  </div>`;
}

function Meters({ traffic: { sound, faults, carried, pending, idle, scores }, bar }) {
  const [bad, own] = [Object.keys(faults).length, Object.keys(faults).filter((id) => !carried.includes(id)).length];
  const judged = sound.length + own;
  const worse = bad / (judged + carried.length) > own / (judged || 1) ? [bad, judged + carried.length] : [own, judged];
  const rate = (some, all, limit) => ({
    text: listed(all ? `${number(some)} of ${number(all)}` : "none yet", some > 0 && share(some / all)),
    part: some / all,
    shade: some * 100 > limit * all ? "bad" : "warn",
  });
  function score({ name, judge, scored, below, errors }) {
    const limit = bar.scores.find((each) => each.name === name)?.max_below_percent;
    const note = [
      judge && `The score is ${judge === "function" ? "from " : ""}${SOURCES[judge]}.`,
      limit == null ? "A run that fails it has a fault." : `The bar allows ${limit}%.`,
      ...Object.entries(errors).map(([cause, runs]) => `It could not score ${count(runs, "run")}: ${words(cause)}.`),
    ].filter(Boolean).join(" ");
    return html`<${Meter} name="Failing ${visible(name)}" note=${note} ...${rate(below, scored, limit ?? bar.max_fault_percent)} />`;
  }
  const left = listed(pending > 0 && `${number(pending)} not ended or not judged yet`, idle > 0 && `${number(idle)} that say nothing of the candidate`);
  return html`
    <${Meter} name="Runs judged" note="The step needs ${number(bar.min_runs)}." text=${number(judged)} part=${judged / bar.min_runs} shade=${judged >= bar.min_runs ? "good" : "brand"} />
    <${Meter} name="With a fault" note="The bar allows ${bar.max_fault_percent}%." ...${rate(...worse, bar.max_fault_percent)} />
    ${scores.map(score)}
    ${left && html`<small>Not counted: ${left}</small>`}
  `;
}

export function Bar({ figures: { traffic, faults, excused, sides } }) {
  return html`<section class="card padded stack" aria-label="The bar">
    <h2>${traffic ? "The candidate against its bar" : "The candidate's faults"}</h2>
    ${traffic ? html`<${Meters} traffic=${traffic} bar=${sides.step.candidate.bar} />` : !Object.keys(faults).length && html`<p class="soft">None in this tenant's runs.</p>`}
    ${traffic && sides.step.until && html`<${Findings} label="Hard gates" shade="bad" icon="stop" texts=${traffic.alarms} />`}
    <${Causes} label="Faults by cause" causes=${faults} action=${html`<a href=${addressWith({ view: "answers", faults: true })}>See their answers</a>`} />
    <${Causes} label="Not the candidate's fault" causes=${excused} />
  </section>`;
}
