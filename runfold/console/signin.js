// Finds out who is at the console, and asks for a token if the server wants one.

import { dropToken, get, hasToken, keepToken, session } from "./api.js";
import { fill, h } from "./dom.js";
import { logo } from "./shell.js";

export async function signIn() {
  const { tokens } = await (await fetch("access.json")).json();
  if (!tokens) dropToken();
  try {
    if (!tokens || hasToken()) return void Object.assign(session, await get("session"));
  } catch (error) {
    if (!tokens || ![401, 403].includes(error.status)) throw error;
    dropToken();
  }
  await new Promise(askForToken);
}

function askForToken(resolve) {
  const problem = h("p.notice.bad", { role: "alert" });
  const input = h("input", { type: "password", required: true, autocomplete: "current-password" });
  const send = async (event) => {
    event.preventDefault();
    keepToken(encodeURI(input.value.trim().toWellFormed())); // A real token is unchanged, and any other fits a header.
    try {
      resolve(Object.assign(session, await get("session")));
    } catch (error) {
      dropToken();
      problem.textContent = error.status === 401 ? "The server does not know this token." : error.message;
    }
  };
  const form = h("form", { onsubmit: send }, h("label", "Token", input), problem, h("button.primary", "Sign in"));
  const lead = h("p.soft", "Use a reader's or an operator's token. It is kept until you close this tab.");
  document.title = "Sign in · runfold";
  fill(document.body, h("main.card.door", logo(), h("h1", "Sign in"), lead, form));
  input.focus();
}
