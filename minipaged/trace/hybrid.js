// Draws the memory of a model whose layers keep different things: several tables, windows and states.
// It would take hundreds of arrows, so each block in the pool names its holder instead.
"use strict";

const NO_BLOCK = 2 ** 40; // as in memory/layout.py
const LABELLED_UP_TO = 72; // blocks. More are drawn as small cells.
const MOST_RANGES = 3; // of block numbers in one label. Pointing at it shows them all.

const isHybrid = (trace) => trace.windows?.length > 0;
const kindOf = (trace, table) => (table === undefined ? "state" : trace.windows[table] ? "window" : "full");

// The tables that have each window, with null for full attention.
function tablesByWindow(trace) {
  const tables = new Map(trace.windows.map((window) => [window, []]));
  trace.windows.forEach((window, table) => tables.get(window).push(table));
  return tables;
}

function describeLayout(trace, subject) {
  const tables = [...tablesByWindow(trace)].map(
    ([window, { length }]) => `${counted(length, "block table")} for ${window ? `the last ${window} tokens (a window)` : "all its tokens"}`,
  );
  const state = trace.state_blocks ? [`a state of ${counted(trace.state_blocks, "block")}`] : [];
  return `${subject} has ${new Intl.ListFormat("en-GB").format([...tables, ...state])}.`;
}

// Such as "window → 3–5, 9".
function addPlaces(parent, name, ids, where = "") {
  const ranges = [];
  for (const id of [...ids].sort((a, b) => a - b)) {
    if (ranges.at(-1)?.[1] === id - 1) ranges.at(-1)[1] = id;
    else ranges.push([id, id]);
  }
  const all = ranges.map(([first, last]) => (first === last ? first : `${first}–${last}`)).join(", ");
  const label = add(parent, "small", "", `${name} → ${ranges.length > MOST_RANGES ? counted(ids.length, `${where}block`) : where + all}`);
  label.title = all;
}

// Pointing at the element dims every block of the pools but these.
function followOnPointing(element, blocksOf) {
  for (const type of ["mouseenter", "mouseleave"]) {
    element.addEventListener(type, () => blocksOf().forEach((block) => block.classList.toggle("picked", type === "mouseenter")));
  }
}

// Returns its links: to the host's blocks if it is swapped out, and else to the pool's.
function drawHybridRequest(element, trace, references, row) {
  const isSaved = row.host_table.length > 0;
  const [where, stored] = isSaved ? ["host ", row.host_stored] : ["", row.stored];
  const tables = isSaved ? row.host_tables : [row.table, ...row.other_tables];
  const states = isSaved && trace.state_blocks ? { [stored]: row.host_table.slice(-trace.state_blocks) } : row.states;
  const blocks = add(element, "div", "blocks");
  const links = [];
  const link = (table, logical, physical) => links.push({ row: { ...row, stored }, table, logical, physical });
  const addBlock = (ids, className) => {
    const block = add(blocks, "div", `block ${className}${isSaved && ids.length ? " saved" : ""}`);
    block.classList.toggle("shared", ids.length > 0 && ids.every((id) => references[id] > 1));
    return block;
  };

  const numBlocks = Math.max(Math.ceil(row.known / trace.block_size), row.table.length);
  for (let logical = 0; logical < numBlocks; logical++) {
    const entries = tables.map((table) => table[logical]).filter((id) => id !== undefined);
    const held = entries.filter((id) => id !== NO_BLOCK);
    const block = addBlock(held, held.length ? "" : entries.length ? "outgrown" : "unplaced");
    drawTokens(block, trace, row, logical, entries.length > 0 && !isSaved);
    for (const [window, numbers] of tablesByWindow(trace)) {
      const ids = numbers.map((table) => tables[table]?.[logical]);
      const name = !window ? "full" : trace.windows.some((other) => other && other !== window) ? `window of ${window}` : "window";
      if (ids[0] === NO_BLOCK) {
        const isNow = row.given_back.some(([table, outgrown]) => table === numbers[0] && outgrown === logical);
        add(block, "small", isNow ? "move" : "gap", isNow ? `${name}: given back` : `${name}: none`);
      } else if (ids[0] !== undefined) {
        addPlaces(block, name, ids, where);
        numbers.forEach((table, i) => link(table, logical, ids[i]));
      }
    }
  }
  for (const [position, ids] of Object.entries(states)) {
    const block = addBlock(ids, "state");
    add(block, "div", "slab", position > stored ? "room for the next state" : `state after ${counted(Number(position), "token")}`);
    addPlaces(block, "state", ids, where);
    ids.forEach((id) => link(undefined, 0, id));
  }
  if (row.draft.length) drawDraft(blocks, row);
  return links;
}

// Gives the blocks that `drawPool` drew the look of what they hold.
function markKinds(trace, blocks, links, snapshotIds) {
  for (const link of links) blocks.get(link.physical).classList.add(kindOf(trace, link.table));
  for (const id of snapshotIds) blocks.get(id).classList.add("state", "snapshot");
}

function drawHybridPool(area, trace, frame, links, ids, label) {
  const blocks = drawPool(area, trace, frame, links, ids, label);
  markKinds(trace, blocks, links, frame.snapshots.flatMap((snapshot) => snapshot.blocks));
  const nameOf = (row) => trace.requests[row.request].name;
  const kinds = new Map();
  for (const snapshot of frame.snapshots) snapshot.blocks.forEach((id) => kinds.set(id, "snapshot"));
  for (const [id, holders] of byBlock(links)) {
    const block = blocks.get(id);
    if (!kinds.has(id)) kinds.set(id, kindOf(trace, holders[0].table));
    block.lastChild.textContent = holders.map((link) => nameOf(link.row)).join(", ");
    block.dataset.holder = holders.length > 1 ? holders.length : nameOf(holders[0].row);
  }
  for (const [id, block] of blocks) add(block, "small", "kind", kinds.get(id) ?? "\u00a0");
  return blocks;
}

function drawHybridFrame(stage, trace, frame, blockIds) {
  stage.replaceChildren();
  stage.className = blockIds.pool.length > LABELLED_UP_TO ? "hybrid cells" : "hybrid";
  add(stage, "p", "layout", describeLayout(trace, "Each sequence"));
  const device = { ...frame, links: [], blocks: new Map() };
  const host = { references: hostReferences(frame), cached: [], snapshots: [], links: [], blocks: new Map() };
  drawQueues(stage, frame, (row) => {
    const memory = row.host_table.length ? host : device;
    const element = drawAbout(stage, trace, row, "computed");
    const links = drawHybridRequest(element, trace, memory.references, row);
    memory.links.push(...links);
    followOnPointing(element, () => links.map((link) => memory.blocks.get(link.physical)));
  });

  if (trace.state_blocks) {
    heading(stage, `Snapshots in the prefix cache${frame.snapshots.length ? "" : ": none"}`);
    const list = add(stage, "div", "blocks snapshots");
    for (const { request, position, blocks } of frame.snapshots) {
      const element = add(list, "div", "block state snapshot");
      add(element, "div", "slab", `${trace.requests[request].name} after ${counted(position, "token")}`);
      addPlaces(element, "state", blocks);
      followOnPointing(element, () => blocks.map((id) => device.blocks.get(id)));
    }
  }
  heading(stage, poolTitle(trace, frame));
  device.blocks = drawHybridPool(add(stage, "div", "device"), trace, device, device.links, blockIds.pool);
  if (blockIds.host.length) {
    const area = add(stage, "div", "area host");
    host.blocks = drawHybridPool(area, trace, host, host.links, blockIds.host, (id) => `host ${id}`);
    heading(area, hostTitle(host));
  }
  labelMoves(frame, device.blocks, host.blocks);
  for (const id of new Set(frame.rows.flatMap((row) => row.given_back.map(([, , physical]) => physical)))) {
    if (id !== NO_BLOCK) add(device.blocks.get(id), "small", "move", "given back");
  }
  for (const block of [...device.blocks.values(), ...host.blocks.values()]) {
    block.title = [...block.children].map((part) => part.textContent.trim()).filter(Boolean).join(" · ");
  }
}
