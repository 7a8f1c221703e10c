// A conversation through Vercel's AI SDK at its defaults, for test_clients.py. It prints what happened.
import { openai } from "@ai-sdk/openai";
import { generateText, isStepCount, streamText, tool } from "ai";
import { z } from "zod";

const [mode, toolUse, ...questions] = process.argv.slice(2);
const seen = { answers: [], cities: [], itemTypes: [] };

const fetchAnything = globalThis.fetch;
globalThis.fetch = (url, request) => {
  if (new URL(url).hostname !== "127.0.0.1") throw new Error("This test allows only loopback.");
  seen.itemTypes.push(...JSON.parse(request.body).input.map((item) => item.type ?? "message"));
  return fetchAnything(url, request);
};

const getWeather = tool({
  description: "Get the current weather in a city.",
  inputSchema: z.object({ city: z.string() }),
  execute: ({ city }) => {
    seen.cities.push(city);
    return "Sleet, 2 C";
  },
});
const tools = toolUse === "tools" ? { tools: { get_weather: getWeather }, stopWhen: isStepCount(3) } : {};

const messages = [];
for (const question of questions) {
  messages.push({ role: "user", content: question });
  const options = { model: openai("tiny"), messages, ...tools };
  const result = mode === "streamed" ? streamText(options) : await generateText(options);
  let answer = mode === "streamed" ? "" : result.text;
  for await (const part of mode === "streamed" ? result.stream : []) {
    if (part.type === "error") throw part.error; // a stream only reports it
    if (part.type === "text-delta") answer += part.text;
  }
  seen.answers.push(answer);
  messages.push(...(await result.responseMessages));
}
console.log(JSON.stringify(seen));
