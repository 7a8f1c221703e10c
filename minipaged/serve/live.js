// The live page. Text enters it only through textContent, and the key is kept only in memory.
"use strict";

const POLL_MILLISECONDS = 250;
const LATE_MILLISECONDS = 3000;
const ANSWER_TOKENS = 256;
const THINKER_TOKENS = 4096; // for a model that thinks: its thought and its answer together
const BURST = 12;
const BURST_HINT = "They begin alike, so they share blocks. Their text is not shown.";
// For other requests: not the oranges, which mean the viewer, nor the grey, which means cached.
const PALETTE = COLOURS.filter((colour) => !["#D55E00", "#E69F00", "#999999"].includes(colour));
const UNREACHABLE = "The server cannot be reached. It may have been stopped.";
const byId = (id) => document.getElementById(id);
const randomId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(16);
// Two viewers may have the same key and address. If they shared cached blocks, the counts and the
// picture would tell one that the other had sent the same text.
const SALT = randomId();
const log = byId("log");
let key = "";
let canChat = true;
let mostTokens = ANSWER_TOKENS;
let conversation = [];
let answering = null; // the turn in progress
let requestId = ""; // of the newest message. By it, the server says which blocks are the viewer's.
let drawn = null; // the pool on screen

// An error that is already worded for the viewer. Any other is the browser's, about the network.
class Refusal extends Error {
  constructor({ message, code }) {
    super(message);
    this.code = code;
  }
}
const explain = (error) => (error instanceof Refusal ? error.message : UNREACHABLE);

async function call(path, body, signal) {
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const post = body && { method: "POST", body: JSON.stringify({ ...body, cache_salt: SALT }) };
  const keySent = key;
  // A key is printable ASCII. Anything else is wrong, and could not even be put in a header.
  const response = /^[!-~]*$/.test(key) ? await fetch(path, { headers, signal, ...post }) : { status: 401 };
  if (response.status === 401) {
    if (key !== keySent) return call(path, body, signal);
    const message = key ? "That key was refused." : "This server needs its API key.";
    byId("unlock").hidden = false;
    showProblem(message);
    throw new Refusal({ message });
  }
  if (!response.ok) throw new Refusal((await response.json()).error);
  return response;
}

// Writing the same text again would drop the viewer's selection in it.
function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

// For a control that is about to go. The keyboard would otherwise start again from the top.
function handOnFocus(element) {
  if (element.contains(document.activeElement)) byId("prompt").focus({ preventScroll: true });
}

// The conversation

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  try {
    for (let read = await reader.read(); !read.done; read = await reader.read()) {
      const lines = (unfinished + read.value).split("\n\n");
      unfinished = lines.pop();
      yield* lines.filter((line) => line !== "data: [DONE]").map((line) => JSON.parse(line.slice(6)));
    }
  } finally {
    reader.cancel().catch(() => {}); // so that the server stops writing what nobody reads
  }
}

// Keeps the end of a box in view, unless the viewer has scrolled away from it.
function following(box, change) {
  const wasAtEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 8;
  change();
  if (wasAtEnd) box.scrollTop = box.scrollHeight;
}

function showError(message, offersClear) {
  const line = add(log, "p", "error", message);
  if (offersClear) add(line, "button", "", "Clear").onclick = clear;
  log.scrollTop = log.scrollHeight;
  return line;
}

// One message, and the reply to it.
class Turn {
  constructor(text) {
    this.text = text;
    this.controller = new AbortController();
    this.element = add(log, "div");
    add(this.element, "p", "user", text);
    const thinking = add(this.element, "details", "thought");
    Object.assign(thinking, { open: true, hidden: true, ariaLive: "off" });
    add(thinking, "summary", "", "Thinking");
    this.thought = add(thinking, "p");
    this.answer = add(this.element, "p", "assistant");
    this.status = add(this.element, "p", "status");
    this.showStatus(false);
    log.scrollTop = log.scrollHeight;
  }

  showStatus(isQueued) {
    const hasBegun = this.thought.firstChild || this.answer.firstChild;
    const unqueued = hasBegun ? "" : "Waiting for the first token...";
    following(log, () => setText(this.status, isQueued ? "Waiting in the queue: the server is busy." : unqueued));
  }

  // Each piece is a new node, which keeps a selection in the earlier ones.
  append(thought, answer) {
    following(log, () => {
      if (thought) this.thought.parentNode.hidden = false;
      if (thought) following(this.thought, () => this.thought.append(thought));
      if (answer) this.answer.append(answer);
    });
    this.showStatus(false);
  }

  // A message with no answer is not in the history. So it leaves the log, and can be sent again.
  withdraw() {
    const box = byId("prompt");
    handOnFocus(this.element);
    this.element.remove();
    if (box.value) box.setRangeText(`${this.text} `, 0, 0, "preserve");
    else box.value = this.text;
  }
}

// Returns why the answer ended, and its counts of tokens.
async function streamAnswer(messages, turn) {
  const [path, body] = canChat ? ["v1/chat/completions", { messages }] : ["v1/completions", { prompt: turn.text }];
  const options = { stream: true, stream_options: { include_usage: true }, max_tokens: mostTokens, request_id: requestId };
  let reason;
  for await (const { error, choices, usage } of events(await call(path, { ...body, ...options }, turn.controller.signal))) {
    if (error) throw new Refusal(error);
    if (usage) return { reason, usage };
    const { reasoning, content } = choices[0].delta ?? { content: choices[0].text };
    if (reasoning && mostTokens < THINKER_TOKENS) {
      mostTokens = THINKER_TOKENS; // or the thought would leave no room for an answer
      return streamAnswer(messages, turn);
    }
    turn.append(reasoning, content);
    reason = choices[0].finish_reason;
  }
  throw new Error("The stream broke off.");
}

// These two return the line that they add to the log.
function showEnding({ reason, usage }, hasAnswer) {
  const isCut = reason === "length";
  if (isCut && usage.completion_tokens < mostTokens) {
    return showError("The answer stops here, because the conversation is as long as this server allows.", true);
  }
  if (!hasAnswer) {
    return showError(isCut ? `The model had not begun its answer after ${mostTokens} tokens.` : "The model wrote no answer.");
  }
  const cached = usage.prompt_tokens_details.cached_tokens;
  const what = canChat ? " (the whole conversation and its hidden instructions)" : "";
  const counts = `Read ${usage.prompt_tokens} tokens${what}, ${cached} of them from cached blocks. Wrote ${usage.completion_tokens}.`;
  return add(log, "p", "note", isCut ? `This page cuts answers at ${mostTokens} tokens. ${counts}` : counts);
}

function showFailure(failure, hasAnswer, isAlone) {
  if (failure.name === "AbortError") {
    return add(log, "p", "note", hasAnswer ? "Stopped." : "Stopped before any answer. Your message is back in the box.");
  }
  if (failure.code === "context_length_exceeded") {
    return showError(`This ${isAlone ? "message is longer" : "conversation has grown longer"} than this server allows.`, !isAlone);
  }
  return showError(explain(failure));
}

// What was said about a withdrawn message is out of date once it can be sent again.
function removeNotice() {
  const notice = byId("notice");
  if (notice) handOnFocus(notice);
  notice?.remove();
}

async function ask(text) {
  const messages = [...conversation, { role: "user", content: text }];
  const earlierId = requestId;
  requestId = `page-${randomId()}`;
  removeNotice();
  const turn = new Turn(text);
  setAnswering(turn);
  const ending = await streamAnswer(messages, turn).catch((failure) => ({ failure }));
  setAnswering(null);
  if (!turn.element.isConnected) return; // the conversation has been cleared
  const content = turn.answer.textContent; // without the thought
  const hasAnswer = content.trim() !== "";
  following(log, () => {
    turn.status.remove();
    const isAlone = messages.length === 1 || !canChat;
    const line = ending.failure ? showFailure(ending.failure, hasAnswer, isAlone) : showEnding(ending, hasAnswer);
    if (hasAnswer) {
      conversation = [...messages, { role: "assistant", content }];
    } else {
      turn.withdraw();
      line.id = "notice";
      requestId = earlierId;
    }
  });
}

function setAnswering(turn) {
  answering = turn;
  handOnFocus(byId(turn ? "send" : "stop"));
  byId("send").hidden = byId("send").disabled = Boolean(turn);
  byId("stop").hidden = !turn;
}

function clear() {
  answering?.controller.abort();
  conversation = [];
  requestId = "";
  handOnFocus(log);
  log.replaceChildren();
}

// The pool

function showOutcome(text, isError) {
  setText(byId("outcome"), text);
  byId("outcome").classList.toggle("failed", isError);
}

// A browser opens only six connections to a server. So a burst is one request, and one runs at a time.
async function burst() {
  const button = byId("burst");
  if (button.ariaDisabled) return;
  const opening = "These are notes from a long walk along the coast, written one evening for each day.";
  const prompt = Array.from({ length: BURST }, (_, i) => `${opening} Day ${i + 1}:${" We walked on.".repeat(i)}`);
  button.ariaDisabled = "true"; // `disabled` would drop the focus
  showOutcome("Running...", false);
  try {
    const { usage } = await (await call("v1/completions", { prompt, max_tokens: 64, temperature: 1 })).json();
    const cached = `${usage.prompt_tokens_details.cached_tokens} of the prompts' ${usage.prompt_tokens}`;
    showOutcome(`${usage.completion_tokens} new tokens. ${cached} tokens were already in blocks.`, false);
  } catch (error) {
    const isTooLong = error.code === "context_length_exceeded";
    showOutcome(isTooLong ? "This server has too little room for these prompts." : explain(error), true);
  }
  button.ariaDisabled = null;
}

function drawBlocks(stage, pool) {
  const blocks = drawPool(stage, { ...pool, colours: PALETTE }, pool, pool.links, pool.blocks);
  if (isHybrid(pool)) markKinds(pool, blocks, pool.links, pool.snapshots);
  for (const id of pool.own) {
    const block = blocks.get(id);
    block.classList.add("own");
    block.style.setProperty("--colour", "var(--own)");
    if (pool.references[id] === 1) block.lastChild.textContent = "yours";
  }
  for (const id of pool.reusable) blocks.get(id).classList.add("reusable");
}

// A change of size moves every block, so it is not done merely because some text has wrapped.
function fitBlocks() {
  const stage = byId("stage");
  for (const size of ["", "small", "smallest"]) {
    stage.className = size;
    if (stage.scrollHeight <= stage.clientHeight) break;
  }
}

function showTotals(pool) {
  const counts = { held: pool.num_held, cached: pool.num_cached, free: pool.num_blocks - pool.num_held - pool.num_cached };
  for (const [name, count] of Object.entries(counts)) byId(`bar-${name}`).style.flexGrow = count;
  const totals = `Blocks: ${counts.held} of ${pool.num_blocks} in use, ${counts.cached} cached, ${counts.free} free.`;
  const part = pool.blocks.length < pool.num_blocks ? ` The picture shows ${pool.blocks.length}.` : "";
  const kept = pool.num_reusable ? ` Cached for your next message: ${pool.num_reusable}.` : "";
  const own = pool.num_own ? ` Yours: ${pool.num_own}.` : kept;
  setText(byId("totals"), totals + part + own);
  setText(byId("load"), `Requests: ${pool.running} running, ${pool.waiting} waiting.`);
}

function redraw(pool) {
  if (JSON.stringify(pool) === JSON.stringify(drawn)) return;
  const stage = byId("stage");
  const scrolled = stage.scrollTop;
  stage.replaceChildren();
  drawBlocks(stage, pool);
  if (pool.blocks.length !== drawn?.blocks.length) fitBlocks();
  stage.scrollTop = scrolled;
  drawn = pool;
}

// Each sample is a pool of one block, drawn by the same code as the real ones.
function drawLegend(pool = {}) {
  const orange = isHybrid(pool) ? "your next message can start from it" : "it is your text";
  const samples = [
    [1, false, true, "Yours", "your message holds it until the answer ends. A dot is one token."],
    [1, false, false, "1 ref", "one other request refers to it. Five colours take turns."],
    [3, false, false, "2 or more refs", "requests that begin alike share it, and store it once."],
    [0, true, false, "Cached", `kept in case the same beginning comes again. Orange if ${orange}.`],
    [0, false, false, "Free", "any request may take it. Cached blocks go when these run out."],
  ];
  if (pool.windows?.some(Boolean)) {
    samples.push([1, false, false, "Window", "round dots. Given back once its tokens are too old for these layers.", "window"]);
  }
  if (pool.state_blocks) {
    samples.push([1, false, false, "State", "striped. Part of a summary of all the tokens, which never grows.", "state"]);
  }
  byId("legend").replaceChildren();
  for (const [count, isCached, isOwn, name, meaning, kind] of samples) {
    const item = add(byId("legend"), "li");
    const links = count ? [{ row: { request: 0, stored: count > 1 ? 16 : 10 }, logical: 0, physical: 0 }] : [];
    const marks = { cached: isCached ? [0] : [], own: isOwn ? [0] : [], reusable: [] };
    drawBlocks(item, { block_size: 16, blocks: [0], references: [count], links, ...marks });
    if (kind) item.querySelector(".physical").classList.add(kind);
    const text = add(item, "span");
    add(text, "strong", "", `${name}: `);
    text.append(meaning);
  }
}

function explainLayout(pool) {
  const text = isHybrid(pool) ? describeLayout(pool, "With this model, each request") : "";
  if (byId("layout").textContent === text) return;
  byId("layout").textContent = text;
  drawLegend(pool);
}

function showProblem(message) {
  setText(byId("problem"), message);
  byId("picture").classList.add("stale");
  setText(byId("load"), drawn ? "The pool, when it was last seen." : "");
}

// The errors that the problem caused end with it.
function endProblem() {
  if (!byId("problem").textContent) return;
  byId("problem").textContent = "";
  byId("picture").classList.remove("stale");
  if (byId("outcome").matches(".failed")) showOutcome(BURST_HINT, false);
  if (byId("notice")?.matches(".error")) removeNotice();
}

async function drawOnce() {
  const late = "The server is not answering. It may be in a long step, or frozen.";
  const timer = setTimeout(() => showProblem(late), LATE_MILLISECONDS);
  const viewer = requestId;
  try {
    const pool = await (await call(`pool?viewer=${viewer}`)).json();
    canChat = pool.can_chat;
    setText(byId("model"), pool.model);
    setText(byId("size"), String(pool.block_size));
    explainLayout(pool);
    endProblem();
    showTotals(pool);
    redraw(pool);
    if (viewer === requestId) answering?.showStatus(pool.is_queued);
  } catch (error) {
    showProblem(explain(error));
  }
  clearTimeout(timer);
}

async function drawForever() {
  if (!document.hidden && byId("unlock").hidden) await drawOnce(); // a refused key is not tried again
  setTimeout(drawForever, POLL_MILLISECONDS);
}

byId("ask").onsubmit = (event) => {
  event.preventDefault();
  if (answering) return;
  const text = byId("prompt").value;
  byId("prompt").value = "";
  ask(text);
};
byId("unlock").onsubmit = (event) => {
  event.preventDefault();
  key = byId("key").value.trim();
  handOnFocus(byId("unlock"));
  byId("unlock").hidden = true;
  showProblem("Trying that key...");
};
// Stop takes the place of Send, so the second click of a double click is not meant for it.
byId("stop").onclick = (event) => event.detail < 2 && answering?.controller.abort();
byId("clear").onclick = clear;
byId("burst").onclick = burst;
window.onresize = fitBlocks;
showOutcome(BURST_HINT, false);
drawLegend();
drawForever();
