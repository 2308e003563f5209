// Talks to the JSON API. The token lives in this tab alone and travels in a header, so no other site can use it.
// A session's cookie counts only beside the header Runfold-Console, which no other site can send.

import { query } from "./address.js";

const TOKEN = "runfold-token";
const TENANT = "runfold-tenant";
const PATIENCE_MS = 20_000;

/** Who is signed in: name, role, tenant, may_operate, tenants. */
export const session = {};

export const hasToken = () => sessionStorage.getItem(TOKEN) !== null;
export const keepToken = (token) => sessionStorage.setItem(TOKEN, token);
export const dropToken = () => sessionStorage.removeItem(TOKEN);

/** For a person with roles in several tenants: the one that this tab acts for. */
export const keptTenant = () => sessionStorage.getItem(TENANT);
export const keepTenant = (tenant) => sessionStorage.setItem(TENANT, tenant ?? "");

export class ApiError extends Error {
  constructor(status, message, code) {
    super(message);
    this.status = status;
    this.code = code;
    /** The server understood and said no, so asking again at once will not help. */
    this.isRefusal = status >= 400 && status < 500 && ![408, 429].includes(status);
  }
}

/** A long account number must be shown as it was written, not as the nearest double. */
const exact = (_, value, context) =>
  typeof value === "number" && Math.abs(value) > Number.MAX_SAFE_INTEGER && context ? JSON.rawJSON(context.source) : value;

function parsed(text) {
  try {
    return JSON.parse(text, exact);
  } catch {
    return null;
  }
}

const withCredentials = (headers) => ({
  ...headers,
  ...(hasToken() ? { "Runfold-Token": sessionStorage.getItem(TOKEN) } : { "Runfold-Console": "1" }),
  ...(session.tenants?.length > 0 && session.tenant && { "Runfold-Tenant": encodeURIComponent(session.tenant) }),
});

async function request(path, { signal, patienceMs = PATIENCE_MS, ...options }) {
  const headers = withCredentials(options.headers);
  const deadline = AbortSignal.timeout(patienceMs);
  let response, text;
  try {
    response = await fetch(`../api/${path}`, { ...options, headers, signal: AbortSignal.any([deadline, signal].filter(Boolean)) });
    text = await response.text();
  } catch {
    throw new ApiError(0, deadline.aborted ? `The server gave no answer in ${patienceMs / 1000} s.` : "The server does not answer.");
  }
  const body = parsed(text);
  if (response.ok && (body !== null || response.status === 204)) return body;
  if (response.status === 401 && session.name) location.reload(); // The token was withdrawn, or the session has ended.
  throw new ApiError(response.status, body?.error?.message ?? `The server answered with status ${response.status}.`, body?.error?.code);
}

/** `options` are `signal` and `patienceMs`. */
export const get = (path, values = {}, options = {}) => request(path + query(values), options);

/** Returns the response to a GET whose body is not JSON. Only `signal` limits its time. */
export async function openResponse(path, values, { signal, headers }) {
  const response = await fetch(`../api/${path}${query(values)}`, { signal, headers: withCredentials(headers) });
  if (!response.ok) throw new ApiError(response.status, `The server answered with status ${response.status}.`);
  return response;
}

export const post = (path, body) =>
  request(path, { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) });
