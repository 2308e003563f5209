// Talks to the JSON API. The token lives in this tab alone and travels in a header, so no other site can use it.

import { query } from "./address.js";

const TOKEN = "runfold-token";

/** Who is signed in: name, role, tenant, may_operate. */
export const session = {};

export const hasToken = () => sessionStorage.getItem(TOKEN) !== null;
export const keepToken = (token) => sessionStorage.setItem(TOKEN, token);
export const dropToken = () => sessionStorage.removeItem(TOKEN);

export class ApiError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** A long account number must be shown as it was written, not as the nearest double. */
const exact = (_, value, context) =>
  typeof value === "number" && Math.abs(value) > Number.MAX_SAFE_INTEGER && context ? JSON.rawJSON(context.source) : value;

async function request(path, options) {
  const headers = { ...options.headers, ...(hasToken() && { "Runfold-Token": sessionStorage.getItem(TOKEN) }) };
  const response = await fetch(`../api/${path}`, { ...options, headers }).catch(() => {
    throw new ApiError(0, "The server does not answer.");
  });
  const body = await response.text().then((text) => JSON.parse(text, exact)).catch(() => null);
  if (response.ok && body !== null) return body;
  if (response.status === 401 && session.name) location.reload(); // The token was withdrawn.
  throw new ApiError(response.status, body?.error?.message ?? `The server answered with status ${response.status}.`);
}

export const get = (path, values = {}, options = {}) => request(path + query(values), options);

export const post = (path, body) =>
  request(path, { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) });
