// An official MCP client. It lists the tools, then makes the call in each line of its input, and prints each result.
import { createInterface } from "node:readline";

const [kind, url, headers] = process.argv.slice(2);
const { Client, StreamableHTTPClientTransport } =
  kind === "sdk"
    ? {
        ...(await import("@modelcontextprotocol/sdk/client/index.js")),
        ...(await import("@modelcontextprotocol/sdk/client/streamableHttp.js")),
      }
    : await import("@modelcontextprotocol/client");

const options = kind === "sdk" ? {} : { versionNegotiation: { mode: { pin: "2026-07-28" } } };
const client = new Client({ name: "test", version: "1" }, options);
await client.connect(new StreamableHTTPClientTransport(new URL(url), { requestInit: { headers: JSON.parse(headers) } }));
console.log(JSON.stringify((await client.listTools()).tools));
for await (const line of createInterface({ input: process.stdin })) {
  console.log(JSON.stringify(await client.callTool(JSON.parse(line))));
}
await client.close();
