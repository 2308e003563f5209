// A run's or a session's conversation: its pages, and the replies that are still being written.

import { query, useRemembered } from "../address.js";
import { get } from "../api.js";
import { count } from "../format.js";
import { html, useEffect, useMemo, useState } from "../html.js";
import { useLive } from "../live.js";
import { Loaded } from "./loaded.js";
import { isUnderWay } from "./outcomes.js";
import { useReplies } from "./replies.js";
import { Turn } from "./turn.js";

const PAGE = 100;
const SECONDS = 1.5;
const WAITING = ["waiting_for_approval", "approved", "approval_expired", "running", "in_doubt", "unconfirmed"];

const isSettled = (page) => page.next !== null && !page.items.some((turn) => isUnderWay(turn.state));

/** Loads the first `wanted` pages, and again only those that can change. A reader who has reached the end stays at it. */
async function loadPages(subject, wanted, signal, soFar = []) {
  const most = soFar.at(-1)?.next === null ? Infinity : Math.max(wanted, soFar.length);
  const pages = [];
  for (let cursor = null; !pages.length || (cursor !== null && pages.length < most); cursor = pages.at(-1).next) {
    const known = soFar[pages.length];
    const isKnown = known?.cursor === cursor && isSettled(known);
    pages.push(isKnown ? known : { ...(await get("conversation", { ...subject, cursor, limit: PAGE }, { signal })), cursor });
  }
  return pages;
}

/** Returns the tool call of a row that a result answers. It takes the place of a result that only said to wait. */
function callAnswered({ turn, answers }, result) {
  const calls = turn.parts.filter((part) => part.type === "tool_call" && (result.tool_call_id ? part.tool_call_id === result.tool_call_id : part.name === result.name));
  const hasWaited = (part) => result.tool_call_id && answers.get(part).parts.some((each) => WAITING.includes(each.status));
  return calls.find((part) => !answers.has(part)) ?? calls.find(hasWaited);
}

/** Returns a row for each turn, but for a tool's result that directly follows its call: that goes in the call's `answers`. */
export function rowsOf(pages) {
  const [rows, ids, replies, latest] = [[], new Set(), new Map(), new Map()];
  for (const turn of pages.flatMap((page) => page.items)) {
    const id = JSON.stringify([turn.run_id, turn.id]);
    if (ids.has(id)) continue;
    ids.add(id);
    const result = turn.role === "tool" && !turn.change && turn.parts.find((part) => part.type === "tool_result");
    const asker = latest.get(turn.thread);
    const call = result && asker?.turn.run_id === turn.run_id && (!turn.note || turn.note === asker.turn.note) && callAnswered(asker, result);
    if (call) {
      asker.answers.set(call, turn);
      continue;
    }
    // A reply has the same key before the ledger has it, so its elements stay.
    const isFirstReply = turn.state != null && !replies.has(replyKey(turn));
    const row = { key: isFirstReply ? replyKey(turn) : id, turn, answers: new Map() };
    if (isFirstReply) replies.set(row.key, row);
    if (turn.role !== "tool") latest.set(turn.thread, row);
    rows.push(row);
  }
  return rows;
}

const replyKey = (turn) => JSON.stringify([turn.run_id, turn.call_id, "reply"]);

/** Returns the turn with what the stream has of its text and reasoning beyond what was folded. */
function extended(turn, reply) {
  const parts = [...turn.parts];
  for (const type of ["reasoning", "text"]) {
    const folded = parts.filter((part) => part.type === type).map((part) => part.text).join("");
    if (reply[type].length <= folded.length || !reply[type].startsWith(folded)) continue;
    const last = parts.findLastIndex((part) => part.type === type);
    const rest = reply[type].slice(folded.length);
    if (last >= 0) parts[last] = { ...parts[last], text: parts[last].text + rest };
    else parts.splice(type === "text" ? parts.length : 0, 0, { type, text: rest });
  }
  return { ...turn, parts };
}

/** The stream comes from the log, so it is ahead of the conversation by the worker's lag. */
function withReplies(rows, replies, isAtEnd) {
  const unseen = new Map(replies.map((reply) => [replyKey(reply), reply]));
  const shown = rows.map((row) => {
    const reply = unseen.get(row.key);
    unseen.delete(row.key);
    return reply && isUnderWay(row.turn.state) ? { ...row, turn: extended(row.turn, reply) } : row;
  });
  for (const [key, reply] of unseen) {
    if (!(reply.text || reply.reasoning) || (reply.isOver && !isAtEnd)) continue;
    const turn = { ...reply, role: "assistant", state: "in_progress", parts: [], thread: 1, isAhead: true };
    shown.push({ key, turn: extended(turn, reply) });
  }
  return shown;
}

/** Returns the number of each side conversation, by its thread. A run that resends no history begins the session's next turn. */
function sideNumbers(turns) {
  const [main, sides] = [new Set(), new Map()];
  for (const ofRun of Map.groupBy(turns, (turn) => turn.run_id).values()) {
    if (!ofRun.some((turn) => main.has(turn.thread))) main.add(ofRun[0].thread);
  }
  for (const { thread } of turns) if (!main.has(thread) && !sides.has(thread)) sides.set(thread, sides.size + 1);
  return sides;
}

/** While a reply grows, the other turns are not drawn again. */
const Row = ({ row, call }) => useMemo(() => html`<${Turn} name=${row.key} turn=${row.turn} call=${call} answers=${row.answers} />`, [row, call]);

function More({ shown, isLoading, isGoingToEnd, more, goToEnd }) {
  return html`<li class="more row">
    <small role="status">${isLoading ? `Loading, after ${count(shown, "turn")}…` : `These are the first ${count(shown, "turn")}.`}</small>
    <button onClick=${more}>Show more</button>
    <button onClick=${() => goToEnd(!isGoingToEnd)}>${isGoingToEnd ? "Stop" : "Show all"}</button>
  </li>`;
}

/**
 * `subject` is {run} or {session, tenant}. It is asked again while `isRunning`, and otherwise when `version` changes.
 * `following` is a run whose replies grow live. `heading(runId)` is drawn where the turns of a run begin.
 */
export function Conversation({ subject, isRunning, version, following, calls, heading, children }) {
  const [[wanted, setWanted], [isGoingToEnd, goToEnd]] = [useRemembered("pages of turns", 1), useState(false)];
  const options = { seconds: isRunning ? SECONDS : null, version: `${wanted} ${isRunning || version}` };
  const live = useLive(`conversation${query(subject)}`, (signal, soFar) => loadPages(subject, wanted, signal, soFar), options);
  const pages = live.data;
  const isAtEnd = pages?.at(-1).next === null;
  useEffect(() => void (isGoingToEnd && !isAtEnd && pages && setWanted(pages.length + 1)), [isGoingToEnd, pages]);
  const { replies, isBroken } = useReplies(following);
  const rows = useMemo(() => pages && rowsOf(pages), [pages]);
  const callsById = useMemo(() => new Map(calls?.map((call) => [call.id, call])), [calls]);

  function list() {
    const [items, all] = [[], withReplies(rows, replies, isAtEnd)];
    const sides = sideNumbers(rows.map((row) => row.turn));
    for (const [index, row] of all.entries()) {
      const [{ turn }, before] = [row, all[index - 1]?.turn];
      if (heading && turn.run_id !== before?.run_id) items.push(html`<li key="run ${row.key}" class="divider">${heading(turn.run_id)}</li>`);
      const side = sides.get(turn.thread);
      if (side !== sides.get(before?.thread) && !turn.isAhead) {
        items.push(html`<li key="thread ${row.key}" class="divider"><small>${side ? `Side conversation ${side}` : "Main conversation"}</small></li>`);
      }
      items.push(html`<${Row} key=${row.key} row=${row} call=${turn.state ? callsById.get(turn.call_id) : undefined} />`);
    }
    if (!isAtEnd) {
      const shown = pages.reduce((sum, page) => sum + page.items.length, 0);
      const more = html`<${More} key="more" shown=${shown} isLoading=${wanted > pages.length} isGoingToEnd=${isGoingToEnd} more=${() => setWanted(pages.length + 1)} goToEnd=${goToEnd} />`;
      items.splice(items.length - (all.length - rows.length), 0, more);
    }
    return items.length ? html`<ol class="turns">${items}</ol>` : html`<p class="soft">${children}</p>`;
  }

  return html`<section class="card padded stack conversation" aria-label="Conversation">
    <h2>Conversation</h2>
    <${Loaded} live=${live}>${list}<//>
    ${isBroken && html`<small role="status">The live stream is interrupted, so replies may lag. Reconnecting…</small>`}
  </section>`;
}
