// Calls each API through the gateway with the official Node SDKs, and prints what came of each call as JSON.
import Anthropic from "@anthropic-ai/sdk";
import OpenAI from "openai";

const [gateway, run, consequential] = process.argv.slice(2);
const messages = [{ role: "user", content: "Hi" }];

function options(path, name) {
  const defaultHeaders = { "Runfold-Run": `${run}-${name}`, "Runfold-Consequential": consequential };
  return { apiKey: "unused", baseURL: gateway + path, defaultHeaders };
}

const calls = {
  responses: async (name) =>
    (await new OpenAI(options("/openai/v1", name)).responses.create({ model: "m", input: "Hi" })).output_text,
  responsesStream: async (name) => {
    const stream = new OpenAI(options("/openai/v1", name)).responses.stream({ model: "m", input: "Hi" });
    return (await stream.finalResponse()).output[0].content[0].text;
  },
  chatStream: (name) =>
    new OpenAI(options("/openai/v1", name)).chat.completions.stream({ model: "m", messages }).finalContent(),
  messages: async (name) =>
    (await new Anthropic(options("/anthropic", name)).messages.create({ model: "m", max_tokens: 9, messages }))
      .content[0].text,
  messagesStream: (name) =>
    new Anthropic(options("/anthropic", name)).messages.stream({ model: "m", max_tokens: 9, messages }).finalText(),
};

const results = {};
for (const [name, call] of Object.entries(calls)) {
  results[name] = await call(name).catch((error) => `raised: ${error.message}`);
}
console.log(JSON.stringify(results));
