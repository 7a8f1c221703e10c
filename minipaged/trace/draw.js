// Draws one frame of a trace. Text enters the page only through textContent, so it stays text.
"use strict";

const WHOLE_POOL_UP_TO = 48; // of a larger pool, only the blocks that the run touched are drawn

function add(parent, tag, className = "", text = "") {
  const element = parent.appendChild(document.createElement(tag));
  element.className = className;
  element.textContent = text;
  return element;
}

function heading(stage, text) {
  add(add(stage, "h2"), "span", "", text);
}

function colourOf(trace, row) {
  return trace.colours[row.request % trace.colours.length];
}

function drawRequest(stage, trace, row, links) {
  const request = trace.requests[row.request];
  const element = add(stage, "div", `request ${row.state}`);
  element.style.setProperty("--colour", colourOf(trace, row));
  const about = add(element, "div", "about");
  add(about, "b", "", request.name);
  add(about, "span", "", row.state);
  add(about, "div", "", `${row.known} known, ${row.stored} stored`);

  const blocks = add(element, "div", "blocks");
  for (let logical = 0; logical * trace.block_size < row.known; logical++) {
    const physical = row.table[logical];
    const isPlaced = physical !== undefined;
    const saved = row.host_table[logical];
    const block = add(blocks, "div", isPlaced ? "block" : saved === undefined ? "block unplaced" : "block saved");
    const slots = add(block, "div", "slots");
    for (let i = logical * trace.block_size; i < (logical + 1) * trace.block_size; i++) {
      if (i < row.stored) {
        add(slots, "span", `token stored${i >= row.stored - row.computed ? " fresh" : ""}`, request.tokens[i]);
      } else if (i < row.known) {
        add(slots, "span", "token known", request.tokens[i]);
      } else if (isPlaced) {
        add(slots, "span", "token", " ");
      }
    }
    if (isPlaced) {
      add(block, "small", "", `${logical} → ${physical}`);
      links.push({ row, element, block, logical, physical });
    } else if (saved !== undefined) {
      add(block, "small", "", `${logical} → host ${saved}`);
    }
  }
}

function drawPool(stage, trace, frame, links, blockIds) {
  const pool = add(stage, "div", trace.block_size > 8 ? "pool dense" : "pool");
  const cached = new Set(frame.cached);
  const elements = new Map();
  for (const id of blockIds) {
    const count = frame.references[id] || 0;
    const state = count > 1 ? "shared" : count ? "held" : cached.has(id) ? "cached" : "free";
    const block = add(pool, "div", `block physical ${state}`);
    add(block, "small", "", id);
    const slots = add(block, "div", "slots");
    const holders = links.filter((link) => link.physical === id);
    for (let offset = 0; offset < trace.block_size; offset++) {
      const slot = add(slots, "span", "slot");
      const holder = holders[Math.floor((offset * holders.length) / trace.block_size)];
      if (holder && holder.logical * trace.block_size + offset < holder.row.stored) {
        slot.classList.add("stored");
        slot.style.setProperty("--colour", colourOf(trace, holder.row));
      }
    }
    add(block, "small", "count", count ? `${count} ref${count > 1 ? "s" : ""}` : state);
    for (const [kind, source, target] of frame.moves) {
      if (kind === "copy" && target === id) add(block, "small", "move", `copy of ${source}`);
      if (kind === "swap in" && target === id) add(block, "small", "move", `← host ${source}`);
      if (kind === "swap out" && source === id) add(block, "small", "move", `→ host ${target}`);
    }
    elements.set(id, block);
  }
  return elements;
}

function drawArrows(stage, trace, links, physicalBlocks) {
  const namespace = "http://www.w3.org/2000/svg";
  const svg = document.createElementNS(namespace, "svg");
  const origin = stage.getBoundingClientRect();
  for (const link of links) {
    const from = link.block.getBoundingClientRect();
    const to = physicalBlocks.get(link.physical).getBoundingClientRect();
    const [x1, y1] = [from.x + from.width / 2 - origin.x, from.bottom - origin.y];
    const [x2, y2] = [to.x + to.width / 2 - origin.x, to.top - origin.y];
    const arrow = svg.appendChild(document.createElementNS(namespace, "path"));
    arrow.setAttribute("class", "arrow");
    arrow.setAttribute("stroke", colourOf(trace, link.row));
    arrow.setAttribute("d", `M${x1},${y1} C${x1},${y1 + 50} ${x2},${y2 - 60} ${x2},${y2} m-4,-7 l4,7 l4,-7`);
    link.element.addEventListener("mouseenter", () => arrow.classList.add("followed"));
    link.element.addEventListener("mouseleave", () => arrow.classList.remove("followed"));
  }
  stage.prepend(svg);
}

function blocksToDraw(trace) {
  if (trace.num_blocks <= WHOLE_POOL_UP_TO) return [...Array(trace.num_blocks).keys()];
  const touched = new Set(trace.frames.flatMap((frame) => frame.rows.flatMap((row) => row.table)));
  return [...touched].sort((a, b) => a - b);
}

function drawFrame(stage, trace, frame, blockIds) {
  stage.replaceChildren();
  const links = [];
  const inQueue = (row) => row.table.length === 0;
  const groups = { Queue: frame.rows.filter(inQueue), "Running batch": frame.rows.filter((row) => !inQueue(row)) };
  for (const [title, rows] of Object.entries(groups)) {
    heading(stage, rows.length ? title : `${title}: empty`);
    rows.forEach((row) => drawRequest(stage, trace, row, links));
  }
  add(stage, "div").style.height = "36px";
  drawArrows(stage, trace, links, drawPool(stage, trace, frame, links, blockIds));
  const held = Object.keys(frame.references).length;
  heading(stage, `Physical pool: ${held} of ${trace.num_blocks} blocks held`); // below the arrows
}
