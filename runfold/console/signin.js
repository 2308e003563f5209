// Finds out who is at the console, by a token in the link or in this tab, or by a session. Else it asks.

import { pageName, query, queryValues } from "./address.js";
import { dropToken, get, hasToken, keepTenant, keepToken, keptTenant, session } from "./api.js";
import { html, useLayoutEffect, useRef, useState } from "./html.js";
import { useLive } from "./live.js";
import { Loaded } from "./parts/loaded.js";
import { Logo } from "./shell.js";

/** Empty unless the server has an OpenID Connect provider. */
const SIGN_IN_URL = document.querySelector('meta[name="sign-in"]').content;

/** A browser sends no fragment to any server. It leaves the address at once, so that the address can be shared. */
function takeTokenFromLink() {
  const token = location.hash.match(/^#token=(.+)/)?.[1];
  if (!token) return false;
  keepToken(token);
  history.replaceState(history.state, "", location.pathname + location.search);
  return true;
}

takeTokenFromLink();
addEventListener("hashchange", () => takeTokenFromLink() && location.reload()); // Pasted into an open tab.

/** A link opens in the tenant of what it names. */
function wantedTenant() {
  const values = queryValues();
  const fitting = (name) => (name?.length <= 256 && !name.includes("\0") ? name : null);
  return { prefer: fitting(values.tenant) ?? keptTenant(), run: fitting(pageName() === "run" ? values.id : values.run) };
}

async function isKnown(signal) {
  try {
    if (hasToken() || SIGN_IN_URL) Object.assign(session, await get("session", SIGN_IN_URL ? wantedTenant() : {}, { signal }));
    if (session.tenants?.length > 1) keepTenant(session.tenant);
  } catch (error) {
    if (![401, 403].includes(error.status)) throw error;
    dropToken();
  }
  return Boolean(session.name);
}

/** Shows its children once `session` is filled in. */
export function SignedIn({ children }) {
  const [known, [, redraw]] = [useLive("signed in", isKnown, { seconds: null }), useState()];
  if (session.name) return children;
  return known.data === undefined ? html`<main><${Loaded} live=${known} /></main>` : html`<${TokenForm} onDone=${() => redraw({})} />`;
}

function TokenForm({ onDone }) {
  const [input, provider, [problem, setProblem]] = [useRef(), useRef(), useState("")];
  const goToProvider = () => location.assign(SIGN_IN_URL + query({ next: pageName() + location.search }));
  useLayoutEffect(() => {
    document.title = "Sign in · runfold";
    (provider.current ?? input.current).focus();
  }, []);

  async function send(event) {
    event.preventDefault();
    keepToken(encodeURI(input.current.value.trim().toWellFormed())); // A real token is unchanged, and any other fits a header.
    try {
      Object.assign(session, await get("session"));
      onDone();
    } catch (error) {
      dropToken();
      setProblem(error.status === 401 ? "The server does not know this token." : error.message);
    }
  }

  return html`<main class="card door">
    <${Logo} />
    <h1>Sign in</h1>
    ${SIGN_IN_URL && html`<button ref=${provider} class="primary" onClick=${goToProvider}>Sign in with your company account</button>`}
    <p class="soft">${SIGN_IN_URL ? "Or" : "Open the link that runfold serve printed, or"} give a token. This tab alone keeps it.</p>
    <form onSubmit=${send}>
      <label>Token<input ref=${input} type="password" required autocomplete="current-password" /></label>
      <p class="notice bad" role="alert">${problem}</p>
      <button class=${SIGN_IN_URL ? null : "primary"}>Sign in</button>
    </form>
  </main>`;
}
