// oidc-provider on loopback. Only its login form is replaced, since the built-in one loads a font from the internet.
// Its argument is JSON: the client's redirect address, its secret, the signing keys and the accounts' claims.

import { createServer } from "node:http";
import { text } from "node:stream/consumers";
import Provider from "oidc-provider";

const { redirect, secret, keys, accounts } = JSON.parse(process.argv[2]);
const server = createServer();
await new Promise((listening) => server.listen(0, "127.0.0.1", listening));
const issuer = `http://127.0.0.1:${server.address().port}`;

const provider = new Provider(issuer, {
  clients: [
    { client_id: "runfold", client_secret: secret, redirect_uris: [redirect] },
    { client_id: "robot", client_secret: secret, grant_types: ["client_credentials"], response_types: [] },
  ],
  jwks: { keys },
  pkce: { required: () => true },
  claims: { email: ["email", "email_verified"], profile: ["preferred_username"], groups: ["groups"] },
  findAccount: (_, sub) => ({ accountId: sub, claims: () => ({ sub, ...accounts[sub] }) }),
  extraTokenClaims: (_, token) => accounts[token.clientId],
  features: {
    devInteractions: { enabled: false },
    clientCredentials: { enabled: true },
    resourceIndicators: { getResourceServerInfo: (_, resource) => ({ scope: "", audience: resource, accessTokenFormat: "jwt" }) },
  },
});

async function interact(request, response) {
  const { params } = await provider.interactionDetails(request, response);
  if (request.method === "GET") {
    response.setHeader("content-type", "text/html");
    return response.end('<link rel="icon" href="data:,"><form method="post"><label>Account<input name="account"></label></form>');
  }
  const accountId = new URLSearchParams(await text(request)).get("account");
  if (!accounts[accountId]) return provider.interactionFinished(request, response, { error: "access_denied" });
  const grant = new provider.Grant({ accountId, clientId: params.client_id });
  grant.addOIDCScope(params.scope);
  return provider.interactionFinished(request, response, { login: { accountId }, consent: { grantId: await grant.save() } });
}

const serve = provider.callback();
server.on("request", (request, response) => (request.url.startsWith("/interaction/") ? interact : serve)(request, response));
console.log(`Issuer ${issuer}`);
