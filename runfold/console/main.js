// Starts the console, and shows the page that the URL names.

import { navigate, useVisit } from "./address.js";
import { html, render, useErrorBoundary, useLayoutEffect, useRef } from "./html.js";
import { Approvals } from "./pages/approvals.js";
import { Charts } from "./pages/charts.js";
import { Handlers } from "./pages/handlers.js";
import { Operations } from "./pages/operations.js";
import { Quarantine } from "./pages/quarantine.js";
import { Reference } from "./pages/reference.js";
import { Rollout } from "./pages/rollout.js";
import { Rollouts } from "./pages/rollouts.js";
import { Run } from "./pages/run.js";
import { Runs } from "./pages/runs.js";
import { Session } from "./pages/session.js";
import { closeDialog } from "./parts/actions.js";
import { ErrorNotice } from "./parts/loaded.js";
import { usePlace } from "./place.js";
import { Shell, restoreTheme } from "./shell.js";
import { SignedIn } from "./signin.js";

/** Each is a component that is given the URL's `query`. It starts afresh when `query.id` changes, and otherwise stays. */
const PAGES = {
  run: Run,
  session: Session,
  runs: Runs,
  charts: Charts,
  rollouts: Rollouts,
  rollout: Rollout,
  quarantine: Quarantine,
  approvals: Approvals,
  operations: Operations,
  handlers: Handlers,
  api: Reference,
};

function followLink(event) {
  const link = event.target.closest("a[href]:not([target], [download])");
  if (!link || event.defaultPrevented || event.button || event.metaKey || event.ctrlKey || event.shiftKey || event.altKey) return;
  event.preventDefault();
  navigate(link.getAttribute("href"));
}

function Page({ visit: { id, page, query } }) {
  const [error, reset] = useErrorBoundary((caught) => console.error(caught));
  useLayoutEffect(() => void (error && reset()), [id]);
  return error ? html`<${ErrorNotice} error=${error} retry=${reset} />` : html`<${PAGES[page]} query=${query} />`;
}

function Console() {
  const [visit, main] = [useVisit(), useRef()];
  usePlace(visit, main);
  useLayoutEffect(() => {
    closeDialog();
    document.title = `${visit.query.id ?? main.current.querySelector("h1")?.textContent ?? "Console"} · runfold`;
  }, [visit.id]);
  return html`<${Shell} main=${main}><${Page} key=${`${visit.page} ${visit.query.id}`} visit=${visit} /><//>`;
}

restoreTheme();
addEventListener("click", followLink);
document.body.replaceChildren();
render(html`<${SignedIn}><${Console} /><//>`, document.body);
