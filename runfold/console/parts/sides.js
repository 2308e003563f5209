// The stable bundle's figures beside the candidate's.

import { cost, count, duration, listed, number, title, tone, words } from "../format.js";
import { html } from "../html.js";
import { visible } from "./basics.js";
import { decimal, share } from "./figures.js";
import { MOVES } from "./rollout-words.js";
import { SOURCES } from "./scores.js";

const ERROR = ".error";
const NONE = { text: "–" };
const UNSCORED = { text: "–", note: "not scored" };

/** A cell is {value, text, note}. Only values that are known on both sides are compared. */
const part = (some, all) => (all ? { value: some / all, text: share(some / all), note: `${number(some)} of ${number(all)}` } : NONE);
const time = (ms) => (ms == null ? NONE : { value: ms, text: duration(ms) });

const rounded = (value) => Number(value.toFixed(Math.abs(value) < 10 ? 1 : 0));
const signed = (value, text) => (value === 0 ? "same" : `${value > 0 ? "+" : "−"}${text(Math.abs(value))}`);
const POINTS = (old, now) => signed(rounded((now - old) * 100), (value) => `${value} ${value === 1 ? "pt" : "pts"}`);
const PERCENT = (old, now) => old > 0 && signed(rounded((now / old - 1) * 100), (value) => `${number(value)}%`);
const DIFFERENCE = (old, now) => signed(Number((now - old).toFixed(3)), decimal);

const unique = (items, keyOf) => [...new Map(items.map((each) => [JSON.stringify(keyOf(each)), each])).values()];

function outcomeRows(sides) {
  const outcomes = unique([{ state: "completed", reason: null, moved: null }, ...sides.flatMap((side) => side.outcomes)], (each) => [each.state, each.reason, each.moved]);
  const ofRuns = ({ state, reason, moved }) => ({
    name: html`<span class="named ${moved ? "plain" : tone(state)}"><span class="dot" /></span>${moved ? "Moved to stable" : title(state)}`,
    note: moved ? listed(MOVES[moved] ?? words(moved), `then ${words(state)}`, words(reason)) : words(reason),
    cell: (side) => part(side.outcomes.find((each) => each.state === state && each.reason === reason && each.moved === moved)?.runs ?? 0, side.runs),
    change: POINTS,
  });
  const ofCalls = (cause) => ({ name: "Calls that ended badly", note: visible(words(cause)), cell: (side) => part(side.bad_calls[cause] ?? 0, side.calls), change: POINTS });
  return [...outcomes.map(ofRuns), ...[...new Set(sides.flatMap((side) => Object.keys(side.bad_calls)))].map(ofCalls)];
}

function scoreRows(sides, isWanted) {
  const keyOf = ({ name, source, judge }) => [name, source, judge];
  return unique(sides.flatMap((side) => side.scores).filter(isWanted), keyOf).flatMap((score) => {
    const own = (side) => side.scores.find((each) => String(keyOf(each)) === String(keyOf(score)));
    const isError = score.judge && score.name.endsWith(ERROR);
    const detail = score.judge && listed(SOURCES[score.source] ?? score.source, visible(score.judge));
    const row = (what, cell, change) => ({ name: visible(score.name), note: what, detail, cell: (side) => (own(side) ? cell(own(side), side) : UNSCORED), change });
    const measured = (field, what, format, change) =>
      sides.some((side) => own(side)?.[field] != null) &&
      row(what, (each) => (each[field] == null ? NONE : { value: each[field], text: format(each[field]), note: count(each.runs, "run") }), change);
    const category = (value) =>
      isError
        ? { ...row("", (each, side) => part(each.categories[value] ?? 0, side.runs)), name: visible(score.name.slice(0, -ERROR.length)), note: `the judge failed: ${words(value)}` }
        : row(`is ${visible(value)}`, (each) => part(each.categories[value] ?? 0, each.runs), POINTS);
    const categories = new Set(sides.flatMap((side) => Object.keys(own(side)?.categories ?? {})));
    return [measured("mean", "mean", decimal, DIFFERENCE), measured("share", "share of yes", share, POINTS), ...[...categories].map(category)].filter(Boolean);
  });
}

/** A cost that lacks some prices is only a floor, so it is not compared. */
const costOf = ({ usd_per_run: usd, unpriced_calls: unpriced }) => ({
  value: unpriced ? null : usd,
  text: cost(usd, unpriced),
  note: unpriced > 0 && `${count(unpriced, "call")} without a price`,
});

const SPENT = [
  { name: "Cost for each run", cell: costOf, change: PERCENT },
  { name: "Model calls", cell: (side) => ({ text: number(side.calls) }) },
  ...[["call_latency", "Time of a call"], ["run_latency", "Model time in a run"]].flatMap(([field, name]) =>
    [["p50_ms", "median"], ["p95_ms", "95th percentile"]].map(([rank, note]) => ({ name, note, cell: (side) => time(side[field]?.[rank]), change: PERCENT })),
  ),
];

/** `names` are those of the two bundles, the stable one's first. */
export function SidesTable({ stable, candidate, names }) {
  const sides = [stable, candidate];
  const groups = [
    ["Outcomes", outcomeRows(sides)],
    ["Judges", scoreRows(sides, (score) => score.judge)],
    ["Users' feedback", scoreRows(sides, (score) => !score.judge && score.source !== "operator")],
    ["Operators' scores", scoreRows(sides, (score) => score.source === "operator")],
    ["Cost and latency", SPENT],
  ];
  function line({ name, note, detail, cell, change }) {
    const [old, now] = sides.map(cell);
    return html`<tr>
      <th scope="row">${name}${note && html` <small>${note}</small>`}${detail && html` <small class="detail">${detail}</small>`}</th>
      ${[old, now].map((each) => html`<td class="number">${each.text}${each.note && html` <small>${each.note}</small>`}</td>`)}
      <td class="number soft optional">${old.value != null && now.value != null && change?.(old.value, now.value)}</td>
    </tr>`;
  }
  const head = (role, side, name) => html`<th scope="col" class="number">${role} <b>${visible(name)}</b> <small>${count(side.runs, "run")}</small></th>`;
  return html`<table class="sides" aria-label="Both sides">
    <thead><tr><td />${head("Stable", stable, names[0])}${head("Candidate", candidate, names[1])}<th scope="col" class="number optional">Change</th></tr></thead>
    ${groups.map(([name, rows]) => rows.length > 0 && html`<tbody key=${name}><tr class="group"><th scope="rowgroup" colspan="4">${name}</th></tr>${rows.map(line)}</tbody>`)}
  </table>`;
}
