// Buttons that change something. Each says what will happen, and to whom, and most ask for a reason first.

import { post, session } from "../api.js";
import { html, store, useLayoutEffect, useRef, useState } from "../html.js";
import { refresh } from "../live.js";
import { Facts, visible } from "./basics.js";

const [toast, asked] = [store(null), store(null)];
let fading;

/** Says something for a few seconds. It may hold links. */
export function announce(content) {
  toast.set(content);
  clearTimeout(fading);
  fading = setTimeout(() => toast.set(null), 10_000);
}

export const closeDialog = () => asked.set(null);

/**
 * A button whose dialog posts `values`, the reason and the named inputs in `fields` to `path`, then announces `done(answer, given)`.
 * The dialog has a `title`, tells the `effect`, and names `run` (one id or several), `tenant` and any other `facts`.
 * It keeps all of these as they were at the click, so that what is sent is what the operator saw.
 */
export function Action({ label, primary, danger, forAllTenants, ...question }) {
  const obstacle =
    (!session.may_operate && "This needs the operator role.") ||
    (forAllTenants && session.tenant && "This holds for every tenant, so it needs a token without one.");
  const ask = () => asked.set({ label, danger, forAllTenants, ...question });
  return html`<button class=${danger ? "danger bad" : primary ? "primary" : null} disabled=${Boolean(obstacle)} title=${obstacle || null} onClick=${ask}>${label}</button>`;
}

function subjectOf({ run, tenant, forAllTenants, facts }) {
  const runs = [run ?? []].flat();
  const whose = forAllTenants ? "Every tenant" : tenant ? visible(tenant) : html`<span class="soft">None</span>`;
  return { [runs.length > 1 ? "Runs" : "Run"]: runs.map(visible).join(", "), Tenant: whose, ...facts };
}

function Dialog({ question }) {
  const { label, danger, title, effect, fields, path, values, done, needsNoReason } = question;
  const [dialog, [problem, setProblem], [isSending, setSending]] = [useRef(), useState(""), useState(false)];
  useLayoutEffect(() => {
    dialog.current.showModal();
    dialog.current.querySelector("[required], footer button").focus();
  }, []);

  async function send(event) {
    event.preventDefault();
    const given = Object.fromEntries([...new FormData(event.target)].filter(([, value]) => value.trim()));
    if (!needsNoReason && !given.reason) return setProblem("Give a reason.");
    setProblem("");
    setSending(true);
    try {
      announce(done(await post(path, { ...values, ...given }), given));
      dialog.current?.close();
    } catch (error) {
      const text = error.isRefusal || error.code === "kill_incomplete" ? error.message : `${error.message} The change may have been made all the same, so look before you try again.`;
      if (dialog.current) setProblem(text);
      else announce(`${label}: ${text}`);
    }
    setSending(false);
    refresh();
  }

  return html`<dialog ref=${dialog} aria-labelledby="question" onClose=${() => asked.get() === question && closeDialog()}>
    <form onSubmit=${send}>
      <h2 id="question">${title}</h2>
      <${Facts} values=${subjectOf(question)} />
      <p class="soft">${effect}</p>
      ${fields}
      ${!needsNoReason && html`
        <label>Reason<textarea name="reason" rows="3" required maxlength="1000" /></label>
        <small>It is recorded with your name, ${session.name}.</small>
      `}
      <p class="notice bad" role="alert">${problem}</p>
      <footer>
        ${isSending && html`<small role="status">Waiting for the server…</small>`}
        <button type="button" onClick=${() => dialog.current.close()}>${isSending ? "Close" : "Cancel"}</button>
        <button class=${danger ? "danger bad" : "primary"} disabled=${isSending}>${label}</button>
      </footer>
    </form>
  </dialog>`;
}

/** The dialog lies outside the page, so it stays when its button goes. */
export function OpenDialog() {
  const question = asked.use();
  return question && html`<${Dialog} key=${question} question=${question} />`;
}

export const Toast = () => html`<div class="toast" role="status">${toast.use()}</div>`;
