"use strict";
// What both reports draw with. Strings only ever become text nodes, never markup.

const data = JSON.parse(document.getElementById("data").textContent);
const MIB = 2 ** 20;
const sum = (values) => values.reduce((total, value) => total + value, 0);
const most = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
const least = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
const paint = (colour) => `var(--${colour})`;

function inUnits(value, units) {
  if (value == null) return "–";
  if (value === 0) return "0";
  const [size, name] = units.find(([size]) => Math.abs(value) >= size) ?? units[units.length - 1];
  const scaled = value / size;
  return `${Math.abs(scaled) >= 100 ? Math.round(scaled) : +scaled.toPrecision(3)} ${name}`;
}
const time = (ns) => inUnits(ns, [[1e9, "s"], [1e6, "ms"], [1e3, "µs"]]);
const size = (bytes) => inUnits(bytes, [[2 ** 30, "GiB"], [MIB, "MiB"], [1024, "KiB"], [1, "B"]]);
const percent = (share) => (Number.isFinite(share) ? `${(100 * share).toFixed(Math.abs(share) < 0.095 ? 1 : 0)}%` : "–");

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value == null || value === false) continue;
    if (name === "tip") withTip(node, value);
    else if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else node.setAttribute(name, value);
  }
  for (const child of children.flat(3)) if (child != null && child !== false) node.append(child);
  return node;
}
const html = (name, attributes = {}, ...children) => fill(document.createElement(name), attributes, children);
const svg = (name, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", name), attributes, children);
const replace = (node, ...children) => {
  node.replaceChildren();
  return fill(node, {}, children);
};

/** `lines` takes the pointer's event, and gives the tooltip's lines or nothing. */
function withTip(node, lines) {
  const tip = document.getElementById("tip");
  node.addEventListener("pointermove", (event) => {
    const text = (lines(event) ?? []).filter(Boolean).join("\n");
    tip.hidden = !text;
    tip.textContent = text;
    const beside = (at, length, room) => Math.max(0, at + 14 + length > room ? at - 14 - length : at + 14);
    tip.style.left = `${beside(event.clientX, tip.offsetWidth, innerWidth)}px`;
    tip.style.top = `${beside(event.clientY, tip.offsetHeight, innerHeight)}px`;
  });
  for (const name of ["pointerleave", "click"]) node.addEventListener(name, () => (tip.hidden = true));
}

/** Adds a card to the page and to its menu, and returns the card's body. */
function section(id, title, about, ...controls) {
  const body = html("div");
  const head = html("div", { class: "head" }, html("div", {}, html("h2", {}, title), html("p", {}, about)), controls);
  document.querySelector("main").append(html("section", { id }, head, body));
  document.querySelector("nav").append(html("a", { href: `#${id}` }, title));
  return body;
}

function menu(label, options, choose) {
  const onchange = (event) => choose(event.target.value);
  return html("select", { "aria-label": label, onchange }, options.map(([value, name]) => html("option", { value }, name)));
}

const filter = (label, change) =>
  html("input", { type: "search", placeholder: label, "aria-label": label, oninput: (event) => change(event.target.value.trim().toLowerCase()) });
const swatch = (colour) => html("i", { class: "swatch", style: `background:${paint(colour)}` });
const legend = (entries) => html("div", { class: "legend" }, entries.map(([name, colour]) => html("span", {}, swatch(colour), name)));
const tag = (text, isBad) => html("span", { class: isBad ? "tag bad" : "tag" }, text);

/** `parts` are pairs of a value and a colour. */
function bar(parts, whole, kind = "") {
  const piece = ([value, colour]) => html("i", { style: `width:${(100 * value) / whole}%;background:${paint(colour)}` });
  return html("div", { class: `bar ${kind}` }, parts.filter(([value]) => value > 0).map(piece));
}

/** A column has a `name`, a `cell` and maybe a `key` to sort by. Long tables grow on request. */
function table(columns, rows, { shown = 12, rowAttributes = () => ({}) } = {}) {
  const root = html("div");
  columns = columns.filter(Boolean);
  let order = null;
  const sortBy = (column) => {
    order = { column, sign: order?.column === column ? -order.sign : -1 };
    const compare = (a, b) => (a > b) - (a < b);
    rows = [...rows].sort((a, b) => order.sign * compare(column.key(a) ?? -Infinity, column.key(b) ?? -Infinity));
    root.redraw();
  };
  root.redraw = (others = rows) => {
    rows = others;
    const heading = (column) =>
      html("th", {
        class: column.left && "left",
        style: column.width && `width:${column.width}`,
        "aria-sort": order?.column === column && (order.sign < 0 ? "descending" : "ascending"),
      }, column.key ? html("button", { onclick: () => sortBy(column) }, column.name) : column.name);
    const line = (row) => html("tr", rowAttributes(row), columns.map((c) => html("td", { class: c.left && "left" }, c.cell(row))));
    const more = () => {
      shown *= 4;
      root.redraw();
    };
    const whole = html("table", {}, html("thead", {}, html("tr", {}, columns.map(heading))), html("tbody", {}, rows.slice(0, shown).map(line)));
    return replace(root, html("div", { class: "scroll" }, whole),
      rows.length > shown && html("button", { class: "more", onclick: more }, `Show more (${rows.length - shown} left)`));
  };
  return root.redraw();
}

/** A chart that is drawn again whenever its width changes. */
function chart(label, height, draw) {
  const root = html("div", { style: `height:${height}px` });
  let drawnAt = 0;
  root.redraw = () => {
    drawnAt = root.clientWidth;
    const canvas = svg("svg", { width: drawnAt, height, role: "img", "aria-label": label });
    if (drawnAt > 0) replace(root, fill(canvas, {}, [draw(drawnAt, canvas)]));
  };
  new ResizeObserver(() => root.clientWidth !== drawnAt && root.redraw()).observe(root);
  return root;
}

/** Maps values to pixels. Ticks are round in the unit that `format` prints. */
function scale(low, high, from, to, { format, isLog = false }) {
  if (!(high > low)) high = low + 1;
  const bend = isLog ? Math.log : (value) => value;
  const place = (value) => from + ((to - from) * (bend(value) - bend(low))) / (bend(high) - bend(low));
  const wanted = Math.max(2, Math.abs(to - from) / (to > from ? 100 : 50));
  const unit = format === size ? 1024 ** Math.min(3, Math.floor(Math.log(high) / Math.log(1024))) : 1;
  const steps = (around) => [1, 2, 5, 10].map((digit) => digit * unit * 10 ** Math.floor(Math.log10(around / unit)));
  let ticks = [];
  if (isLog) {
    const round = format === size ? (value) => [2 ** Math.floor(Math.log2(value))] : (value) => steps(value);
    for (let value = low; value < 2 * high; value *= 2) ticks.push(...round(value));
    ticks = [...new Set(ticks)].filter((tick) => tick >= low && tick <= high).sort((a, b) => a - b);
    ticks = ticks.filter((_, index) => index % Math.ceil(ticks.length / wanted / 1.5) === 0);
  } else {
    const step = steps((high - low) / wanted).find((step) => step >= (high - low) / wanted / 1.3);
    for (let index = Math.ceil(low / step); index * step <= high; index++) ticks.push(index * step);
  }
  return Object.assign(place, { from, to, ticks, format, isLog });
}

const label = (x, y, text, anchor = "middle", kind = null) => svg("text", { x, y, "text-anchor": anchor, class: kind }, text);
const line = (x1, y1, x2, y2, kind) => svg("line", { x1, y1, x2, y2, class: kind });
const box = (x, y, width, height) => `M${x.toFixed(2)} ${y.toFixed(2)}h${width.toFixed(2)}v${height.toFixed(2)}h${-width.toFixed(2)}z`;
const xAxis = (x, top, bottom) => x.ticks.map((t) => [line(x(t), top, x(t), bottom, "grid"), label(x(t), bottom + 15, x.format(t))]);
const yAxis = (y, left, right) => y.ticks.map((t) => [line(left, y(t), right, y(t), "grid"), label(left - 8, y(t) + 4, y.format(t), "end")]);

/** Stacked bars, one a row. `rows` have a `name` and a value for each of `terms`, pairs of name and colour. */
function stackedRows(title, rows, terms, format, limit) {
  const pitch = Math.max(3, Math.min(30, 420 / rows.length));
  const [top, bottom] = [18, 18 + pitch * rows.length];
  const total = (row) => sum(row.values);
  // A negative term shrinks the others alike, so that a bar ends at its total.
  const drawn = rows.map((row) => {
    const positive = row.values.map((value) => Math.max(0, value));
    return positive.map((value) => value && (value * total(row)) / sum(positive));
  });
  const widest = most(rows.map(total));
  const hasLimit = limit < 3 * widest;
  const used = terms.filter((_, index) => rows.some((row) => row.values[index] > 0.002 * widest));
  return [chart(title, bottom + 22, (width, canvas) => {
    const x = scale(0, 1.02 * Math.max(widest, hasLimit ? limit : 0), 64, width - 60, { format });
    withTip(canvas, (event) => {
      const row = rows[Math.floor((event.offsetY - top) / pitch)];
      return row && [`${row.name}: ${format(total(row))}`, row.about, ...terms.map(([name], i) => row.values[i] && `${name}: ${format(row.values[i])}`)];
    });
    const reached = rows.map(() => 0);
    const layers = terms.map(([, colour], term) => {
      const boxes = rows.map((_, index) => {
        const start = reached[index];
        reached[index] += drawn[index][term];
        return box(x(start), top + (index + 0.15) * pitch, x(reached[index]) - x(start), 0.7 * pitch);
      });
      return svg("path", { d: boxes.join(""), fill: paint(colour) });
    });
    const names = rows.map((row, index) => index % Math.ceil(13 / pitch) === 0 && [
      label(56, top + (index + 0.5) * pitch + 4, row.name, "end"),
      label(width, top + (index + 0.5) * pitch + 4, format(total(row)), "end"),
    ]);
    return [xAxis(x, top, bottom), layers, names,
      hasLimit && [line(x(limit), top - 4, x(limit), bottom, "limit"), label(x(limit), 10, `limit ${format(limit)}`, "middle", "warning")]];
  }), legend(used)];
}
