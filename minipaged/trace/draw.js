// Draws one frame of a trace. Text enters the page only through textContent, so it stays text.
"use strict";

const WHOLE_POOL_UP_TO = 48; // of a larger pool, only the blocks that the run touched are drawn

function add(parent, tag, className = "", text = "") {
  const element = parent.appendChild(document.createElement(tag));
  element.className = className;
  element.textContent = text;
  return element;
}

function counted(number, noun) {
  return `${number} ${noun}${number === 1 ? "" : "s"}`;
}

function heading(stage, text) {
  add(add(stage, "h2"), "span", "", text);
}

function colourOf(trace, row) {
  return trace.colours[row.request % trace.colours.length];
}

// How many sequences hold each block of host memory. Forking a swapped sequence shares its blocks.
function hostReferences(frame) {
  const references = {};
  for (const id of frame.rows.flatMap((row) => row.host_table)) references[id] = (references[id] || 0) + 1;
  return references;
}

function drawAbout(stage, trace, row, storedWord) {
  const stored = row.stored || row.host_stored;
  const element = add(stage, "div", `request ${row.state}`);
  element.style.setProperty("--colour", colourOf(trace, row));
  const about = add(element, "div", "about");
  add(about, "b", "", trace.requests[row.request].name);
  add(about, "span", "", row.state);
  add(about, "div", "counts", `${row.known} known, ${stored} ${row.host_stored ? "on host" : storedWord}`);
  return element;
}

function drawTokens(block, trace, row, logical, isPlaced) {
  const { tokens } = trace.requests[row.request];
  const stored = row.stored || row.host_stored;
  const slots = add(block, "div", "slots");
  for (let i = logical * trace.block_size; i < (logical + 1) * trace.block_size; i++) {
    if (i < stored) {
      add(slots, "span", `token stored${i >= stored - row.computed ? " fresh" : ""}`, tokens[i]);
    } else if (i < row.known) {
      add(slots, "span", "token known", tokens[i]);
    } else if (isPlaced) {
      add(slots, "span", "token", " ");
    }
  }
}

function drawRequest(stage, trace, frame, host, row, links) {
  const element = drawAbout(stage, trace, row, "stored");
  const blocks = add(element, "div", "blocks");
  const numBlocks = Math.max(Math.ceil(row.known / trace.block_size), row.draft.length ? row.table.length : 0);
  for (let logical = 0; logical < numBlocks; logical++) {
    const physical = row.table[logical];
    const isPlaced = physical !== undefined;
    const saved = row.host_table[logical];
    const block = add(blocks, "div", isPlaced ? "block" : saved === undefined ? "block unplaced" : "block saved");
    block.classList.toggle("shared", (isPlaced ? frame.references[physical] : host.references[saved]) > 1);
    drawTokens(block, trace, row, logical, isPlaced);
    if (isPlaced) {
      add(block, "small", "", `${logical} → ${physical}`);
      links.push({ row, element, block, logical, physical });
    } else if (saved !== undefined) {
      add(block, "small", "", `${logical} → host ${saved}`);
      host.links.push({ row: { ...row, stored: row.host_stored }, logical, physical: saved });
    }
  }
  if (row.draft.length) drawDraft(blocks, row);
}

function drawDraft(parent, row) {
  const draft = add(parent, "div", "draft");
  add(draft, "small", "", "draft");
  const fate = (i) => (i < row.accepted ? "accepted" : i < row.accepted + row.unused ? "unused" : "rejected");
  row.draft.forEach((label, i) => add(draft, "span", `token ${fate(i)}`, label));
}

// `holders` are the links to this block.
function drawBlock(pool, trace, label, count, isCached, holders) {
  const state = count > 1 ? "shared" : count ? "held" : isCached ? "cached" : "free";
  const block = add(pool, "div", `block physical ${state}`);
  if (holders.length) block.style.setProperty("--colour", colourOf(trace, holders[0].row));
  add(block, "small", "", label);
  const slots = add(block, "div", "slots");
  const stored = Math.max(0, ...holders.map((link) => link.row.stored - link.logical * trace.block_size));
  for (let offset = 0; offset < trace.block_size; offset++) {
    add(slots, "span", offset < stored ? "slot stored" : "slot");
  }
  add(block, "small", "count", count ? `${count} ref${count > 1 ? "s" : ""}` : state);
  return block;
}

function byBlock(links) {
  const holders = new Map(links.map((link) => [link.physical, []]));
  for (const link of links) holders.get(link.physical).push(link);
  return holders;
}

function drawPool(stage, trace, frame, links, blockIds, label = String) {
  const pool = add(stage, "div", trace.block_size > 8 ? "pool dense" : "pool");
  const cached = new Set(frame.cached);
  const elements = new Map();
  const holders = byBlock(links);
  for (const id of blockIds) {
    elements.set(id, drawBlock(pool, trace, label(id), frame.references[id] || 0, cached.has(id), holders.get(id) ?? []));
  }
  return elements;
}

// Labels the blocks at both ends of each swap, and returns the ends for `drawArrows`.
function labelMoves(frame, pool, host) {
  const swaps = [];
  const label = (block, text) => add(block, "small", "move", text);
  for (const [kind, source, target] of frame.moves) {
    if (kind === "copy") {
      label(pool.get(target), `copy of ${source}`);
      continue;
    }
    const isOut = kind === "swap out";
    const [id, hostId] = isOut ? [source, target] : [target, source];
    label(pool.get(id), `${isOut ? "to" : "from"} host ${hostId}`);
    label(host.get(hostId), `${isOut ? "from" : "to"} ${id}`);
    swaps.push({ block: pool.get(id), hostBlock: host.get(hostId), isOut });
  }
  return swaps;
}

function drawArrows(stage, trace, links, pool, swaps) {
  const namespace = "http://www.w3.org/2000/svg";
  const svg = document.createElementNS(namespace, "svg");
  const origin = stage.getBoundingClientRect();
  const join = (upper, lower, className, pointsDown) => {
    const [from, to] = [upper.getBoundingClientRect(), lower.getBoundingClientRect()];
    const [x1, y1] = [from.x + from.width / 2 - origin.x, from.bottom - origin.y];
    const [x2, y2] = [to.x + to.width / 2 - origin.x, to.top - origin.y];
    const bend = Math.min(55, (y2 - y1) * 0.7);
    const head = pointsDown ? "m-4,-7 l4,7 l4,-7" : `M${x1},${y1} m-4,7 l4,-7 l4,7`;
    const path = svg.appendChild(document.createElementNS(namespace, "path"));
    path.setAttribute("class", className);
    path.setAttribute("d", `M${x1},${y1} C${x1},${y1 + bend} ${x2},${y2 - bend} ${x2},${y2} ${head}`);
    return path;
  };
  for (const link of links) {
    const arrow = join(link.block, pool.get(link.physical), "arrow", true);
    arrow.setAttribute("stroke", colourOf(trace, link.row));
    link.element.addEventListener("mouseenter", () => arrow.classList.add("followed"));
    link.element.addEventListener("mouseleave", () => arrow.classList.remove("followed"));
  }
  for (const { block, hostBlock, isOut } of swaps) join(block, hostBlock, isOut ? "swap out" : "swap in", isOut);
  stage.prepend(svg);
}

// The ids to draw in every frame, so that a block keeps its place.
function blocksToDraw(trace) {
  const pool = new Set(trace.num_blocks <= WHOLE_POOL_UP_TO ? Array(trace.num_blocks).keys() : []);
  const host = new Set();
  for (const frame of trace.frames) {
    for (const id of [...Object.keys(frame.references), ...frame.cached]) pool.add(Number(id));
    for (const row of frame.rows) {
      row.host_table.forEach((id) => host.add(id));
      row.given_back?.forEach(([, , id]) => id < trace.num_blocks && pool.add(id));
    }
    for (const [kind, source, target] of frame.moves) {
      (kind === "swap in" ? host : pool).add(source);
      (kind === "swap out" ? host : pool).add(target);
    }
  }
  const sorted = (ids) => [...ids].sort((a, b) => a - b);
  return { pool: sorted(pool), host: sorted(host) };
}

function drawQueues(stage, frame, drawRow) {
  const inQueue = (row) => row.table.length === 0;
  const groups = { Queue: frame.rows.filter(inQueue), "Running batch": frame.rows.filter((row) => !inQueue(row)) };
  for (const [title, rows] of Object.entries(groups)) {
    heading(stage, rows.length ? title : `${title}: empty`);
    rows.forEach(drawRow);
  }
}

function poolTitle(trace, frame) {
  return `Physical pool: ${Object.keys(frame.references).length} of ${trace.num_blocks} blocks held`;
}

function hostTitle(host) {
  return `Host memory: ${counted(Object.keys(host.references).length, "block")} held`;
}

function drawFrame(stage, trace, frame, blockIds) {
  stage.replaceChildren();
  const links = [];
  const host = { references: hostReferences(frame), cached: [], links: [] };
  drawQueues(stage, frame, (row) => drawRequest(stage, trace, frame, host, row, links));

  // Each area's heading is below its blocks, clear of the arrows that arrive from above.
  const poolArea = add(stage, "div", "area device");
  const pool = drawPool(poolArea, trace, frame, links, blockIds.pool);
  heading(poolArea, poolTitle(trace, frame));
  let hostPool = new Map();
  if (blockIds.host.length) {
    const hostArea = add(stage, "div", "area host");
    hostPool = drawPool(hostArea, trace, host, host.links, blockIds.host, (id) => `host ${id}`);
    heading(hostArea, hostTitle(host));
  }
  drawArrows(stage, trace, links, pool, labelMoves(frame, pool, hostPool));
}
