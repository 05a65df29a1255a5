// Draws the model that model.h describes. Its text reaches the page only as text nodes.
"use strict";

const WIDTH = 1050;
const FREE = -1, PENDING = -2;
const COLOURS = ["#2a6fd0", "#e8862e", "#2f9e6e", "#c4508f", "#7d5fd0", "#c9a800", "#27a5b8",
                 "#a8642f", "#86a832", "#d9594c"];
const OTHERS = "#6f7f99";
const tip = document.getElementById("tip");

function fill(element, parent, attributes, text) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  if (text !== undefined) element.textContent = text;
  return parent.appendChild(element);
}

function html(parent, name, text, attributes = {}) {
  return fill(document.createElement(name), parent, attributes, text);
}

function svg(parent, name, attributes, text) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", name), parent, attributes, text);
}

function size(bytes) {
  const step = bytes < 1024 ? 0 : Math.min(6, Math.floor(Math.log2(bytes) / 10));
  return `${Number((bytes / 1024 ** step).toFixed(2))} ${step ? " KMGTPE"[step] + "i" : ""}B`;
}

const number = (value) => value.toLocaleString("en", { maximumFractionDigits: 1 });

function colourOf(owner) {
  if (owner < 0) return owner === FREE ? "var(--free)" : "var(--pending)";
  return COLOURS[owner] ?? OTHERS;
}

function swatch(parent, colour) {
  html(parent, "span", "", { class: "swatch", style: `background: ${colour}` });
}

function legend(parent, entries) {
  const line = html(parent, "p");
  for (const [label, colour] of entries) {
    const key = html(line, "span", undefined, { class: "key" });
    swatch(key, colour);
    key.append(label);
  }
}

// `describe` gives the text for a pointer event, or nothing.
function explainOnHover(element, describe) {
  element.addEventListener("pointermove", (event) => {
    const text = describe(event);
    tip.hidden = !text;
    tip.textContent = text ?? "";
    tip.style.left = `${Math.max(0, Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20))}px`;
    tip.style.top = `${Math.min(event.clientY + 14, innerHeight - tip.offsetHeight)}px`;
  });
  element.addEventListener("pointerleave", () => { tip.hidden = true; });
}

function drawSizeAxis(chart, left, right, most, y) {
  const tick = Math.max(1, 2 ** Math.ceil(Math.log2(most / 6)));
  for (let bytes = 0; bytes <= most * 1.04; bytes += tick) {
    svg(chart, "path", { d: `M${left} ${y(bytes)}H${right}`, stroke: "var(--rule)" });
    svg(chart, "text", { x: left - 8, y: y(bytes) + 4, "text-anchor": "end" }, size(bytes));
  }
}

function drawChart(parent, { points, step, unit, mark, mark_label: markLabel, refusal, group }) {
  if (!points.length) return;
  const left = 70, top = 18, bottom = 218, right = WIDTH - 30;
  const held = Math.max(1024, group?.limit_bytes ?? 0, ...points.flat());
  // An absurd request would flatten all else, so it leaves the chart at the top.
  const most = Math.max(held, refusal ? Math.min(refusal.live_bytes + refusal.requested_bytes, 4 * held) : 0);
  const ceiling = most * 1.04;
  const x = (i) => left + (right - left) * i / points.length;
  const y = (bytes) => bottom - (bottom - top) * bytes / ceiling;
  const limited = points.some((point) => point[2]);
  const leaves = points.some(([live, reserved]) => live > reserved);

  html(parent, "h3", "Memory over time");
  legend(parent, [["live", "var(--live)"], ["reserved", "var(--reserved)"],
                  ...(leaves ? [["live beyond what the card held", "var(--away)"]] : []),
                  ...(limited ? [["limit", "var(--limit)"]] : []),
                  ...(group ? [["the group's other members, as at the snapshot", "var(--members)"]] : []),
                  ...(refusal ? [[`the refused request of ${size(refusal.requested_bytes)}`, "var(--refused)"]] : [])]);
  const chart = svg(parent, "svg", { class: "chart", viewBox: `0 0 ${WIDTH} ${bottom + 22}`,
                                     role: "img", "aria-label": "Live and reserved bytes over time" });
  drawSizeAxis(chart, left, right, most, y);
  if (group) {
    const floor = Math.max(0, group.limit_bytes - group.others_bytes);
    svg(chart, "rect", { class: "members", x: left, y: y(group.limit_bytes), width: right - left,
                         height: y(floor) - y(group.limit_bytes), fill: "var(--members)" });
  }
  const layers = [["reserved", (point) => point[1]], ["live", (point) => Math.min(point[0], point[1])]];
  for (const [name, bytesAt] of leaves ? [["away", (point) => point[0]], ...layers] : layers) {
    const steps = points.map((point, i) => `V${y(bytesAt(point))}H${x(i + 1)}`).join("");
    svg(chart, "path", { class: name, d: `M${left} ${bottom}${steps}V${bottom}Z`, fill: `var(--${name})` });
  }
  if (limited) {
    const d = points.map((point, i) => point[2] ? `M${x(i)} ${y(point[2])}H${x(i + 1)}` : "").join("");
    svg(chart, "path", { class: "limit", d, stroke: "var(--limit)", "stroke-width": 2 });
  }

  const span = points.length * step || 1, decade = 10 ** Math.floor(Math.log10(span / 4));
  const stride = Math.max(step, decade * [1, 2, 5, 10].find((factor) => span / decade / factor <= 8));
  for (let at = 0; at <= span; at += stride) {
    svg(chart, "text", { x: left + (right - left) * at / span, y: bottom + 17, "text-anchor": "middle" },
        at ? number(at) : `0 ${unit}`);
  }
  const marked = x(Math.min(mark + 0.5, points.length));
  svg(chart, "path", { d: `M${marked} ${top - 4}V${bottom}`, stroke: "var(--ink)", "stroke-dasharray": "3 3" });
  svg(chart, "text", { x: Math.min(marked, WIDTH - 50), y: top - 8, "text-anchor": "middle" }, markLabel);
  if (refusal) {
    const to = Math.min(refusal.live_bytes + refusal.requested_bytes, ceiling);
    svg(chart, "path", { class: "refusal", stroke: "var(--refused)", "stroke-width": 8,
                         d: `M${x(refusal.point + 0.5)} ${y(refusal.live_bytes)}V${Math.min(y(to), y(refusal.live_bytes) - 2)}` });
  }

  explainOnHover(chart, (event) => {
    const box = chart.getBoundingClientRect();
    const i = Math.floor(((event.clientX - box.left) * WIDTH / box.width - left) / (right - left) * points.length);
    const point = points[i];
    return point && `From ${number(i * step)} ${unit}, at most\nlive ${size(point[0])}\n` +
      `reserved ${size(point[1])}${point[2] ? `\nlimit ${size(point[2])}` : ""}`;
  });
}

// One bar for the whole limit: this process first, then the other members, and what was left.
function drawHolders(parent, { title, parts }) {
  const total = parts.reduce((sum, part) => sum + part.bytes, 0) || 1;
  const colour = (rank) => rank === parts.length - 1 ? "var(--free)" : colourOf(rank);
  html(parent, "h3", title);
  const bar = svg(parent, "svg", { class: "holders", viewBox: `0 0 ${WIDTH} 26`, role: "img", "aria-label": title });
  const table = html(parent, "table"), head = html(html(table, "thead"), "tr"), body = html(table, "tbody");
  for (const heading of ["Holder", "Held", "Share"]) html(head, "th", heading);
  let start = 0;
  parts.forEach(({ name, bytes }, rank) => {
    svg(bar, "rect", { x: WIDTH * start / total, y: 2, width: WIDTH * bytes / total, height: 22, fill: colour(rank) });
    start += bytes;
    const row = html(body, "tr"), cell = html(row, "td");
    swatch(cell, colour(rank));
    cell.append(name);
    html(row, "td", size(bytes));
    html(row, "td", `${(100 * bytes / total).toFixed(1)}%`);
  });
}

function describePiece([address, bytes, owner, ranges, live, gap, asleep, onHost], owners) {
  const name = owner === FREE ? "free" : owner === PENDING ? "waiting for a stream or graph"
    : owners[owner].name;
  return `${size(bytes)} at ${address}\n` +
    (ranges > 1 ? `${number(ranges)} small ranges, ${size(live)} of them live\nmostly: ${name}` : name) +
    (asleep ? `\n${size(asleep)} asleep` : "") + (onHost ? `\n${size(onHost)} on the host` : "") +
    (gap ? `\nafter ${size(gap)} of addresses with no memory` : "");
}

const isOffCard = ([, bytes, , , , , asleep, onHost]) => 2 * (asleep + onHost) > bytes;

// The addresses run like lines of text. Those with no memory take no room, and leave a mark.
function drawMap(parent, { title, pieces }, owners) {
  const total = pieces.reduce((sum, piece) => sum + piece[1], 0);
  if (!total) return;
  const rows = 8, height = 20, perRow = total / rows, described = new Map();
  html(parent, "h3", title);
  legend(parent, [["free", colourOf(FREE)], ["waiting", colourOf(PENDING)],
                  [`live, in its owner's colour. A row is ${size(perRow)}; a tall mark is a gap.`, COLOURS[0]]]);
  if (pieces.some(isOffCard)) html(parent, "p", "Thin blocks are asleep or on the host.");
  const map = svg(parent, "svg", { class: "map", viewBox: `0 0 ${WIDTH} ${rows * height}`, role: "img",
                                   "aria-label": title });
  let start = 0;
  for (const piece of pieces) {
    const [, bytes, owner, , live, gap] = piece, end = start + bytes, inset = isOffCard(piece) ? 5 : 0;
    for (let row = Math.floor(start / perRow); row < rows && row * perRow < end; row++) {
      const from = Math.max(start / perRow - row, 0) * WIDTH, to = Math.min(end / perRow - row, 1) * WIDTH;
      const box = { x: from, y: row * height + 1 + inset, width: Math.max(0, to - from - (to - from > 4 ? 0.6 : 0)),
                    height: height - 3 - 2 * inset };
      const share = live ? 0.3 + 0.7 * live / bytes : 1;
      described.set(svg(map, "rect", { ...box, fill: colourOf(owner), "fill-opacity": share }), piece);
      if (gap && start >= row * perRow)
        svg(map, "path", { d: `M${from} ${row * height}v${height - 1}`, stroke: "var(--ink)" });
    }
    start = end;
  }
  explainOnHover(map, ({ target }) => described.has(target) ? describePiece(described.get(target), owners) : null);
}

// Time runs to the right, and offsets upwards.
function drawPlan(parent, { start, end, height, lower_bound: lowerBound, capacity, boxes, others, grid }) {
  if (!boxes.length) return;
  const left = 70, top = 10, bottom = 490, right = WIDTH - 10, described = new Map();
  const showsCapacity = capacity && capacity <= 2 * height;
  const most = Math.max(height, lowerBound, showsCapacity ? capacity : 0);
  const x = (share) => left + (right - left) * share;
  const y = (bytes) => bottom - (bottom - top) * bytes / (most * 1.04);

  html(parent, "h3", "Offsets over time");
  legend(parent, [["a buffer, in any colour", COLOURS[0]],
                  ...(others ? [[`${number(others)} smaller buffers`, OTHERS]] : []),
                  ["lower bound", "var(--ink)"], ...(showsCapacity ? [["capacity", "var(--limit)"]] : [])]);
  const plan = svg(parent, "svg", { class: "plan", viewBox: `0 0 ${WIDTH} ${bottom + 22}`, role: "img",
                                    "aria-label": "Each buffer's bytes over its lifetime" });
  drawSizeAxis(plan, left, right, most, y);
  svg(plan, "text", { x: left, y: bottom + 17 }, `time ${start}`);
  svg(plan, "text", { x: right, y: bottom + 17, "text-anchor": "end" }, end);
  const cells = grid.flatMap((row, i) => [...row.matchAll(/#+/g)].map(({ 0: run, index }) =>
    `M${x(index / row.length)} ${y(height * i / grid.length)}H${x((index + run.length) / row.length)}` +
    `V${y(height * (i + 1) / grid.length)}H${x(index / row.length)}Z`));
  if (others) svg(plan, "path", { class: "others", d: cells.join(""), fill: OTHERS });
  boxes.forEach((box, rank) => {
    const [, , from, to, offset, bytes] = box;
    const shape = { x: x(from), y: y(offset + bytes), width: x(to) - x(from), height: y(offset) - y(offset + bytes) };
    const edge = Math.min(0.6, shape.width / 8, shape.height / 8);
    described.set(svg(plan, "rect", { ...shape, fill: COLOURS[rank % COLOURS.length], stroke: "var(--paper)",
                                      "stroke-width": edge }), box);
  });
  if (showsCapacity)
    svg(plan, "path", { class: "limit", d: `M${left} ${y(capacity)}H${right}`, stroke: "var(--limit)", "stroke-width": 2 });
  svg(plan, "path", { d: `M${left} ${y(lowerBound)}H${right}`, stroke: "var(--ink)", "stroke-dasharray": "6 4" });
  explainOnHover(plan, ({ target }) => {
    if (!described.has(target)) return null;
    const [id, lifetime, , , offset, bytes] = described.get(target);
    return `${id}\n${size(bytes)} at offset ${number(offset)}\nalive from ${lifetime}`;
  });
}

function drawRegions(parent, regions) {
  html(parent, "h3", "Regions");
  const table = html(parent, "table"), head = html(html(table, "thead"), "tr"), body = html(table, "tbody");
  for (const title of ["Region", "State", "Live", "Reserved", "Asleep", "On the host"]) html(head, "th", title);
  for (const region of regions) {
    const row = html(body, "tr");
    html(row, "td", region.name);
    html(row, "td", region.state);
    for (const key of ["live", "reserved", "asleep", "host"]) html(row, "td", size(region[`${key}_bytes`]));
  }
}

function drawOwners(parent, owners) {
  if (!owners.length) return;
  const total = owners.reduce((sum, owner) => sum + owner.live_bytes, 0) || 1;
  html(parent, "h3", "Largest owners");
  const table = html(parent, "table"), head = html(html(table, "thead"), "tr"), body = html(table, "tbody");
  const places = [["Asleep", "asleep_bytes"], ["On the host", "host_bytes"]]
    .filter(([, key]) => owners.some((owner) => owner[key]));
  for (const title of ["Owner", "Blocks", "Live", ...places.map(([name]) => name), "Share"]) html(head, "th", title);
  owners.forEach((owner, rank) => {
    const row = html(body, "tr"), cell = html(row, "td");
    const details = owner.stack.length ? html(cell, "details") : null;
    const label = details ? html(details, "summary") : cell;
    swatch(label, colourOf(rank));
    label.append(owner.name);
    if (details) html(details, "pre", owner.stack.join("\n"));
    html(row, "td", number(owner.live_blocks));
    html(row, "td", size(owner.live_bytes));
    for (const [, key] of places) html(row, "td", size(owner[key]));
    html(row, "td", `${(100 * owner.live_bytes / total).toFixed(1)}%`);
  });
}

function draw(model, main) {
  document.title = `${model.title} - devpool report`;
  html(main, "h1", model.title);
  for (const note of model.notes) html(main, "p", note);
  for (const { title, facts, chart, holders, regions, map, plan, owners = [] } of model.sections) {
    const section = html(main, "section");
    html(section, "h2", title);
    const list = html(section, "dl");
    for (const [label, text] of facts) {
      const fact = html(list, "div");
      html(fact, "dt", label);
      html(fact, "dd", text);
    }
    if (chart) drawChart(section, chart);
    if (holders) drawHolders(section, holders);
    if (regions) drawRegions(section, regions);
    if (map) drawMap(section, map, owners);
    if (plan) drawPlan(section, plan);
    drawOwners(section, owners);
  }
}

draw(JSON.parse(document.getElementById("data").textContent), document.querySelector("main"));
