// A run's scores, and the form that gives one.

import { post, session } from "../api.js";
import { listed } from "../format.js";
import { html, useEffect, useRef, useState } from "../html.js";
import { refresh } from "../live.js";
import { Ago, Collapsible, visible } from "./basics.js";
import { Icon } from "./icons.js";
import { Said } from "./text.js";

const FORMS = { boolean: ["Thumbs", "helpful"], number: ["Number", "rating"], category: ["Category", "issue"] };

/** Where a score came from, by its `source`. */
export const SOURCES = {
  model: "a model's judgement",
  scripted: "a scripted judgement",
  function: "a judge's function",
};

function Value({ value }) {
  if (typeof value !== "boolean") return html`<span class="chip"><b>${visible(typeof value === "string" ? value : JSON.stringify(value))}</b></span>`;
  return html`<span class="thumb"><${Icon} name=${value ? "thumbUp" : "thumbDown"} />${value ? "Yes" : "No"}</span>`;
}

export const Score = ({ score, isPending }) =>
  html`<li class="score">
    <p class="row">
      <b>${visible(score.name)}</b><${Value} value=${score.value} />
      <small>${isPending ? "recorded, and not yet processed" : html`${listed(score.actor && `by ${visible(score.actor)}`, score.source !== "operator" && (SOURCES[score.source] ?? score.source))} · <${Ago} time=${score.at} />`}</small>
    </p>
    ${score.comment && html`<${Said} name="score ${score.id}" text=${score.comment} limits=${{ chars: 400, lines: 6 }} />`}
  </li>`;

/** A score replaces the operator's earlier one of its name, so the comment starts as `commentOf(name)`. */
function ScoreForm({ run, given, commentOf }) {
  const [[type, setType], [problem, setProblem], [isSending, setSending], form] = [useState("boolean"), useState(""), useState(false), useRef()];
  const [[name, setName], [draft, setDraft]] = [useState(FORMS.boolean[1]), useState(null)];

  function choose({ target: { value } }) {
    setType(value);
    setName(FORMS[value][1]);
  }

  async function send(event) {
    event.preventDefault();
    if (isSending) return;
    const typed = Object.fromEntries(new FormData(form.current, event.submitter));
    const value = type === "boolean" ? typed.value === "true" : type === "number" ? Number(typed.value) : typed.value.trim();
    const score = { name: typed.name.trim(), value, comment: typed.comment.trim() || null };
    setProblem("");
    setSending(true);
    try {
      await post(`runs/${encodeURIComponent(run.run_id)}/scores`, score);
      given(score);
      setDraft(null);
    } catch (error) {
      setProblem(error.isRefusal ? error.message : `${error.message} Try again: a score replaces your earlier one of its name.`);
    }
    setSending(false);
    refresh();
  }

  // Enter in a field would press the first button, and so give a thumbs up that nobody chose.
  const guard = (event) => type === "boolean" && event.key === "Enter" && event.target.matches("input") && event.preventDefault();
  const thumb = (value, icon, label) => html`<button name="value" value=${value}><${Icon} name=${icon} />${label}</button>`;
  return html`<form ref=${form} class="scoring stack tight" aria-label="Give a score" onSubmit=${send} onKeyDown=${guard}>
    <div class="pair">
      <label>Kind<select onChange=${choose}>${Object.entries(FORMS).map(([name, [label]]) => html`<option value=${name}>${label}</option>`)}</select></label>
      <label>Name<input name="name" value=${name} onInput=${(event) => setName(event.target.value)} required pattern=".*\\S.*" /></label>
    </div>
    <label>Comment<textarea name="comment" rows="2" maxlength="10000" placeholder="Optional" value=${draft ?? commentOf(name.trim()) ?? ""} onInput=${(event) => setDraft(event.target.value)} /></label>
    <div class="row">
      ${type === "boolean"
        ? html`${thumb("true", "thumbUp", "Thumbs up")}${thumb("false", "thumbDown", "Thumbs down")}`
        : html`<input key=${type} name="value" aria-label="Value" placeholder="Value" required ...${type === "number" ? { type: "number", step: "any" } : {}} /><button class="primary">Save</button>`}
      ${isSending && html`<small role="status">Waiting for the server…</small>`}
    </div>
    <p class="notice bad" role="alert">${problem}</p>
  </form>`;
}

export function Scores({ run }) {
  // A score is in the log at once, and in the view only when a worker has folded it.
  const [pending, setPending] = useState([]);
  const mine = (name) => run.scores.find((each) => each.name === name && each.actor === session.name && each.source === "operator");
  const waiting = pending.filter((each) => mine(each.name)?.id === each.replaces);
  useEffect(() => void (waiting.length < pending.length && setPending(waiting)));
  const given = (score) => setPending((all) => [...all.filter((each) => each.name !== score.name), { ...score, id: `new ${score.name}`, replaces: mine(score.name)?.id }]);
  const commentOf = (name) => (waiting.find((each) => each.name === name) ?? mine(name))?.comment;
  const shown = [...run.scores.filter((score) => !waiting.some((each) => each.replaces === score.id)), ...waiting];
  return html`<section class="card padded stack tight" aria-label="Scores">
    <header class="row apart"><h2>Scores</h2><small>They never change the run's state.</small></header>
    ${shown.length > 0 && html`<ul class="stack tight">${shown.map((score) => html`<${Score} key=${score.id} score=${score} isPending=${waiting.includes(score)} />`)}</ul>`}
    ${session.may_operate
      ? html`<${Collapsible} class="adding" name="score form" label="Give a score"><${ScoreForm} run=${run} given=${given} commentOf=${commentOf} /><//>`
      : !shown.length && html`<p class="soft">None. Giving one here needs the operator role.</p>`}
  </section>`;
}
