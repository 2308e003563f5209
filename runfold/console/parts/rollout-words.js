// How a rollout, its steps and its events read, in the same words in the list and on its page.

import { to } from "../address.js";
import { listed, title, words } from "../format.js";
import { html } from "../html.js";
import { visible } from "./basics.js";

export const STAGES = ["parity", "evaluation", "shadow", "read_only", "canary", "capabilities", "promoted"];

/** Why a run moved to the stable bundle. */
export const MOVES = { write: "it wanted a write", failure: "it failed", unsupported: "its API could not carry the request", stopped: "its bundle was stopped" };

export const stageName = (stage) => (stage === "read_only" ? "Read-only" : title(stage));
export const stepName = ({ stage, percent }) => listed(stageName(stage), percent > 0 && `${percent}%`);

export const rolloutAddress = ({ workflow, scripted }, values) => to("rollout", { workflow, scripted: scripted || null, ...values });

export const EvaluationLink = ({ id }) => html`<a href=${to("runs", { label: `evaluation=${id}` })} title="Its runs">${visible(id)}</a>`;

/** A bundle is often named after its model, which is then not said twice. */
export const modelOf = ({ name, model }) => model !== name && visible(model);

export const Rehearsal = () => html`<span class="chip" title="It runs on the scripted provider, apart from real traffic."><b>rehearsal</b></span>`;

/** The event that ended the last candidate's rollout, if no other has begun. */
export const endingOf = ({ candidate, history }) =>
  !candidate && history.findLast((event) => !event.void && (event.act === "roll_back" || event.stage === "promoted"));

function standingOf(rollout) {
  const { problem, stable, candidate, flag } = rollout;
  if (problem) return ["bad", "Unreadable"];
  if (stable?.stopped) return ["bad", "Stable bundle killed"];
  if (candidate?.stopped) return ["bad", "Killed"];
  if (candidate) return flag ? ["busy", stepName(rollout)] : ["warn", `${stageName(rollout.stage)} · flag off`];
  const ending = endingOf(rollout);
  if (!ending) return ["plain", "No candidate"];
  return ending.act === "roll_back" ? ["bad", ending.is_automatic ? "Rolled back automatically" : "Rolled back"] : ["good", "Promoted"];
}

export function Standing({ rollout }) {
  const [shade, text] = standingOf(rollout);
  return html`<span class="badge ${shade}">${text}</span>`;
}

export function actOf(event) {
  const { act, stage, percent, capability } = event;
  const name = visible(event.bundle_name ?? "");
  const told = {
    adopt: () => `Adopted ${name} as the stable bundle`,
    start: () => `Made ${name} the candidate`,
    advance: () => (stage === "promoted" ? `Promoted ${name}` : `Advanced ${name} to ${stageName(stage).toLowerCase()}${percent ? `, at ${percent}%` : ""}`),
    share: () => `Set the share of ${name} to ${percent}%`,
    enable: () => `Enabled ${words(capability)}`,
    disable: () => `Disabled ${words(capability)}`,
    flag_off: () => "Turned the flag off",
    flag_on: () => "Turned the flag on",
    kill: () => `Killed ${name}`,
    revive: () => `Revived ${name}`,
    new_tools: () => "The application's tools changed",
    accept_tools: () => "Accepted changed tools for both sides, as an exception",
    roll_back: () => `${event.is_automatic ? "Automatically rolled" : "Rolled"} back ${name}`,
  };
  return told[act]?.() ?? listed(title(act), name);
}
