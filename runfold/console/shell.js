// What surrounds every page: the menu with its queues, search, the consumer's lag, and who is signed in.

import { useVisit } from "./address.js";
import { dropToken, hasToken, keepTenant, post, session } from "./api.js";
import { useCarried } from "./filters.js";
import { listed, number } from "./format.js";
import { html } from "./html.js";
import { refresh, troubles } from "./live.js";
import { OpenDialog, Toast, announce } from "./parts/actions.js";
import { Icon } from "./parts/icons.js";
import { Lag, useStatus } from "./parts/lag.js";
import { SearchBox } from "./parts/search-box.js";

const MENU = [
  ["runs", "Runs", "runs"],
  ["charts", "Charts", "charts"],
  ["rollouts", "Rollouts", "branch"],
  ["quarantine", "Quarantine", "quarantine"],
  ["approvals", "Approvals", "check"],
  ["operations", "In doubt", "doubt"],
  ["handlers", "Given up", "alert"],
  ["api", "API", "code"],
];

const sectionOf = (page) => (page === "rollout" ? "rollouts" : MENU.some(([name]) => name === page) ? page : "runs");

export const Logo = () => html`<a class="logo" href="runs"><img src="static/icon.svg" alt="" width="28" height="28" />runfold</a>`;

export function restoreTheme() {
  document.documentElement.dataset.theme = localStorage.getItem("runfold-theme") ?? "";
}

function switchTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const next = (document.documentElement.dataset.theme || system) === "dark" ? "light" : "dark";
  localStorage.setItem("runfold-theme", next === system ? "" : next);
  restoreTheme();
}

async function signOut() {
  try {
    if (hasToken()) dropToken();
    else await post("../auth/sign-out", {});
    location.reload();
  } catch (error) {
    announce(`You are still signed in. ${error.message}`);
  }
}

/** The page's address is left behind, since its ids and filters are the former tenant's. */
function TenantChoice() {
  const { page } = useVisit();
  function choose(event) {
    keepTenant(event.target.value);
    location.assign(sectionOf(page));
  }
  const option = (tenant) => html`<option value=${tenant ?? ""} selected=${tenant === session.tenant}>${tenant ?? "All tenants"}</option>`;
  return html`<select class="acting" aria-label="Act for" onChange=${choose}>${session.tenants.map(option)}</select>`;
}

function Menu({ queues }) {
  const [{ page }, addressOf] = [useVisit(), useCarried()];
  const current = sectionOf(page);
  const link = ([name, label, icon]) =>
    html`<a href=${addressOf(name)} aria-current=${name === current ? "page" : null}>
      <${Icon} name=${icon} />${label}<span class="count">${queues?.[name] > 0 && number(queues[name])}</span>
    </a>`;
  return html`<nav aria-label="Sections">${MENU.map(link)}</nav>`;
}

function Who() {
  const tool = (label, icon, onClick) => html`<button class="quiet" aria-label=${label} title=${label} onClick=${onClick}><${Icon} name=${icon} /></button>`;
  return html`<div class=${session.tenants.length > 0 ? "who verified" : "who"}>
    ${session.tenants.length > 1 && html`<${TenantChoice} />`}
    <p title=${session.name}>${session.name.replace(/ \(oidc:.*/, "")}<small>${listed(session.role, session.tenant)}</small></p>
    ${tool("Switch between light and dark", "theme", switchTheme)}
    ${tool("Sign out", "leave", signOut)}
  </div>`;
}

/** It floats, so that the page does not move when it comes and goes. */
function Trouble() {
  const [text] = troubles.use().values();
  return html`<div class="trouble warn" role="status">${text && html`<span>${text}</span><button onClick=${refresh}>Try now</button>`}</div>`;
}

export function Shell({ main, children }) {
  const status = useStatus();
  return html`<div class="shell">
    <button class="skip" onClick=${() => main.current.focus()}>Skip to the content</button>
    <aside class="rail"><div class="side"><${Logo} /><${Menu} queues=${status.data?.queues} /><${Who} /></div></aside>
    <div>
      <div class="top"><${SearchBox} /><${Lag} status=${status} /></div>
      <main ref=${main} tabindex="-1">${children}</main>
    </div>
    <div class="floating"><${Trouble} /><${Toast} /></div>
    <${OpenDialog} />
  </div>`;
}
