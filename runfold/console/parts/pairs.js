// The candidate's answers, each beside the stable bundle's to the same question.

import { addressWith } from "../address.js";
import { cost, listed, words } from "../format.js";
import { html } from "../html.js";
import { useSteadyPage } from "../steady.js";
import { Ago, Badge, Choices, Empty, RunLink, visible } from "./basics.js";
import { rowsOf } from "./conversation.js";
import { IfBehind } from "./lag.js";
import { Queue } from "./queue.js";
import { MOVES } from "./rollout-words.js";
import { Score } from "./scores.js";
import { Turn } from "./turn.js";

const MOST_SCORES = 6;

const idOf = (pair) => pair.candidate.run.run_id;

const Turns = ({ name, turns }) =>
  html`<ol class="turns">${rowsOf([{ items: turns }]).map(({ key, turn, answers }) => html`<${Turn} key=${key} name="${name} ${key}" turn=${turn} answers=${answers} />`)}</ol>`;

function Answer({ role, answer: { run, exchange, scores }, hasOwnQuestion }) {
  const turns = exchange && [hasOwnQuestion && exchange.question, ...exchange.answer].filter(Boolean);
  const moved = run.labels["rollout.moved"];
  return html`<section class="answer stack tight" aria-label=${role}>
    <header class="row apart">
      <div class="row"><h3>${role}</h3><small>${visible(run.labels.bundle ?? "")}</small></div>
      <div class="row"><small>${words(run.reason)}</small><${Badge} state=${run.state} /></div>
    </header>
    ${moved && html`<p class="notice warn">The stable bundle took this run over: ${MOVES[moved] ?? words(moved)}. The last words may be its own.</p>`}
    ${turns ? html`<${Turns} name=${run.run_id} turns=${turns} />` : html`<p class="soft">The bundle's model gave no reply in this run.</p>`}
    ${scores.length > 0 && html`<ul class="stack tight given" aria-label="Scores">${scores.map((score) => html`<${Score} key=${score.id} score=${score} />`)}</ul>`}
    <footer class="row apart">
      <small><${RunLink} id=${run.run_id} />${exchange?.has_more && " has more of the conversation"}</small>
      <small>${run.call_count > 0 && cost(run.cost_usd, run.unpriced_calls)}</small>
    </footer>
  </section>`;
}

function Pair({ item: { candidate, stable, fault, excused } }) {
  const question = candidate.exchange?.question ?? stable?.exchange?.question;
  const differs = Boolean(stable?.exchange?.question) && stable.exchange.question.text !== question.text;
  const isShadow = candidate.run.labels["rollout.role"] === "shadow";
  return html`<article class="card pairing" aria-label="Run ${candidate.run.run_id}">
    <header class="stack tight">
      <small>${listed(candidate.run.tenant && visible(candidate.run.tenant), isShadow && "the user got the stable answer")}${(candidate.run.tenant || isShadow) && " · "}<${Ago} time=${candidate.run.started_at} /></small>
      ${fault && html`<p class="notice bad"><b>Fault:</b> ${visible(fault)}</p>`}
      ${excused && html`<p class="notice plain"><b>Not the candidate's fault:</b> ${visible(excused)}</p>`}
      ${question && !differs && html`<${Turns} name="question ${idOf({ candidate })}" turns=${[question]} />`}
    </header>
    <div class="answers">
      ${stable ? html`<${Answer} role="Stable" answer=${stable} hasOwnQuestion=${differs} />` : isShadow && html`<p class="answer soft">The run that it shadowed is not in the ledger.</p>`}
      <${Answer} role="Candidate" answer=${candidate} hasOwnQuestion=${differs} />
    </div>
  </article>`;
}

/** `asked` names the rollout and the step. `figures` are its figures, once they have come. */
export function Pairs({ asked, stage, figures, query: { faults, lowest, cursor } }) {
  const live = useSteadyPage("rollout/pairs", { ...asked, faults, lowest, cursor }, { idOf, isLatestFirst: !lowest, seconds: 10 });
  const ranked = figures?.sides?.candidate.scores.filter((score) => score.mean != null || score.share != null).map((score) => score.name) ?? [];
  const choices = [
    ["Latest", addressWith({ faults: null, lowest: null }), !faults && !lowest],
    ["With a fault", addressWith({ faults: true, lowest: null }), Boolean(faults)],
    ...[...new Set([...ranked.slice(0, MOST_SCORES), lowest].filter(Boolean))].map((name) => [`Lowest ${visible(name)}`, addressWith({ faults: null, lowest: name }), lowest === name]),
  ];
  const [icon, heading] = faults ? ["check", "No run has a fault"] : lowest ? ["search", "No run has that score"] : ["call", "No answers yet"];
  return html`
    <div class="row apart">
      <${Choices} label="Which answers" choices=${choices} />
      ${stage !== "shadow" && html`<small>Past the shadow stage each run has one bundle, so most answers stand alone.</small>`}
    </div>
    <${Queue} live=${live} card=${Pair} idOf=${idOf}>
      <${Empty} icon=${icon} title=${heading}>This looks at the candidate's latest 1,000 runs in the step.<${IfBehind} /><//>
    <//>
  `;
}
