// The live page. Text enters it only through textContent, and the key is kept only in memory.
"use strict";

const POLL_MILLISECONDS = 250;
const ANSWER_TOKENS = 256;
const BURST = 12;
const byId = (id) => document.getElementById(id);
let key = "";
let canChat = true;
let conversation = [];
let answering = null;

async function call(path, body, signal) {
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { headers, signal, ...(body && { method: "POST", body: JSON.stringify(body) }) });
  byId("unlock").hidden = response.status !== 401;
  if (response.status === 401) throw new Error("This server needs its API key.");
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (unfinished + read.value).split("\n\n");
    unfinished = lines.pop();
    yield* lines.filter((line) => line !== "data: [DONE]").map((line) => JSON.parse(line.slice(6)));
  }
}

async function ask(text) {
  const log = byId("log");
  const messages = [...conversation, { role: "user", content: text }];
  add(log, "p", "user", text);
  const answer = add(log, "p", "assistant");
  answering = new AbortController();
  byId("send").disabled = true;
  try {
    const [path, body] = canChat ? ["v1/chat/completions", { messages }] : ["v1/completions", { prompt: text }];
    const response = await call(path, { ...body, stream: true, max_tokens: ANSWER_TOKENS }, answering.signal);
    for await (const { error, choices } of events(response)) {
      if (error) throw new Error(error.message);
      answer.textContent += canChat ? choices[0].delta.content : choices[0].text;
      log.scrollTop = log.scrollHeight;
    }
    conversation = [...messages, { role: "assistant", content: answer.textContent }];
  } catch (error) {
    if (error.name !== "AbortError") add(log, "p", "error", error.message);
  }
  byId("send").disabled = false;
}

// A browser opens only six connections to a server, so the burst is one request of many prompts.
async function burst() {
  const opening = "These are notes from a long walk along the coast, written one evening for each day.";
  const prompt = Array.from({ length: BURST }, (_, i) => `${opening} Day ${i + 1}:${" We walked on.".repeat(i)}`);
  byId("outcome").textContent = "Running...";
  try {
    const response = await call("v1/completions", { prompt, max_tokens: 64, temperature: 1 });
    const { usage } = await response.json();
    const cached = usage.prompt_tokens_details.cached_tokens;
    byId("outcome").textContent = `${usage.completion_tokens} new tokens; ${cached} of the prompts' were cached.`;
  } catch (error) {
    byId("outcome").textContent = error.message;
  }
}

async function drawForever() {
  try {
    if (!document.hidden) {
      const pool = await (await call("pool")).json();
      const part = pool.blocks.length < pool.num_blocks ? ` The ${pool.blocks.length} used last are drawn.` : "";
      canChat = pool.can_chat;
      byId("model").textContent = pool.model;
      byId("load").textContent =
        `${pool.running} running, ${pool.waiting} waiting. ` +
        `${pool.held} of ${pool.num_blocks} blocks held, of ${pool.block_size} tokens each.${part}`;
      byId("stage").replaceChildren();
      drawPool(byId("stage"), { ...pool, colours: COLOURS }, { ...pool, moves: [] }, pool.links, pool.blocks);
      byId("problem").textContent = "";
    }
  } catch (error) {
    byId("problem").textContent = error.message;
  }
  setTimeout(drawForever, POLL_MILLISECONDS);
}

byId("ask").onsubmit = (event) => {
  event.preventDefault();
  ask(byId("prompt").value);
  byId("prompt").value = "";
};
byId("clear").onclick = () => {
  answering?.abort();
  conversation = [];
  byId("log").replaceChildren();
};
byId("unlock").onsubmit = (event) => {
  event.preventDefault();
  key = byId("key").value.trim();
};
byId("burst").onclick = burst;
drawForever();
