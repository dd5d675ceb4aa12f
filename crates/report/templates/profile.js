// The report of one run.

const PARTS = [["data", "pink"], ["forward", "blue"], ["backward", "orange"], ["recompute", "purple"], ["communication", "teal"], ["pipeline", "slate"], ["optimizer", "yellow"], ["other", "grey"]];
/** A module's passes, in the order of its `step_ns`. */
const PASSES = PARTS.filter(([name]) => ["forward", "backward", "recompute"].includes(name));
const HOLDERS = {
  parameters: "slate", "trained weights": "slate", "frozen weights": "grey", gradients: "orange", "optimizer state": "yellow", "lasting state": "green",
  activations: "blue", "logits and loss": "purple", "gathered shards and buffers": "teal", "other tensors": "teal", "working memory": "pink",
};
const colourOf = Object.fromEntries(PARTS);
const hasStages = data.ranks.some((rank) => rank.stage > 0);
/** A rehearsal has no times, so it goes without these columns and choices. */
const timed = (...items) => (data.is_timed ? items : []);
const ranksByNumber = new Map(data.ranks.map((rank) => [rank.rank, rank]));
const rankName = (rank) => `Rank ${rank.rank}${hasStages ? `, stage ${rank.stage}` : ""}`;
const detailedRanks = Object.keys(data.details).map((number) => [number, rankName(ranksByNumber.get(+number))]);

/** Nests modules by their dotted paths. A branch that was not measured adds up what is under it. */
function moduleTree(modules) {
  const root = { children: new Map(), path: "" };
  for (const module of modules) {
    let node = root;
    const names = module.path.split(".");
    names.forEach((name, depth) => {
      if (!node.children.has(name)) node.children.set(name, { name, path: names.slice(0, depth + 1).join("."), children: new Map() });
      node = node.children.get(name);
    });
    node.module = module;
  }
  const settle = (node) => {
    node.children = [...node.children.values()].map(settle);
    const { module, children } = node;
    if (node !== root && !module && children.length === 1) return { ...children[0], name: `${node.name}.${children[0].name}` };
    if (children.every((child) => /^\d+$/.test(child.name))) children.sort((a, b) => a.name - b.name);
    const over = (key, fold = sum) => {
      const known = children.map((child) => child[key]).filter((value) => value != null);
      return known.length ? fold(known) : null;
    };
    return Object.assign(node, {
      passes: module?.step_ns ?? [0, 1, 2].map((pass) => sum(children.map((child) => child.passes[pass]))),
      forward: module ? module.forward_ns?.median : over("forward"),
      backward: module ? module.backward_ns?.median : over("backward"),
      activations: module ? module.activation_bytes : over("activations"),
      peak: module ? module.peak_bytes : over("peak", most),
      parameters: module ? module.parameter_bytes : over("parameters"),
    });
  };
  return settle(root);
}

function showModules() {
  let [tree, wanted, order] = [moduleTree(data.modules), "", "model"];
  const toggled = new Map();
  const isOpen = (node) => toggled.get(node.path) ?? (Boolean(wanted) || (!node.module && node.children.length <= 8));
  const matches = (node) => `${node.path} ${node.module?.class ?? ""}`.toLowerCase().includes(wanted) || node.children.some(matches);
  const orders = { model: () => 0, time: (node) => sum(node.passes), memory: (node) => node.activations ?? 0 };
  const visible = (parent, depth) =>
    parent.children.filter(matches).sort((a, b) => orders[order](b) - orders[order](a))
      .flatMap((node) => [Object.assign(node, { depth }), ...(isOpen(node) ? visible(node, depth + 1) : [])]);
  const redraw = () => rows.redraw(visible(tree, 0));
  const toggle = (node) => {
    toggled.set(node.path, !isOpen(node));
    redraw();
    [...rows.querySelectorAll("td button")].find((button) => button.dataset.path === node.path)?.focus({ preventScroll: true });
  };
  const name = (node) => html("span", { style: `margin-left:${16 * node.depth}px` },
    node.children.length
      ? html("button", { "aria-expanded": String(isOpen(node)), "data-path": node.path, onclick: () => toggle(node) }, node.name)
      : html("span", { class: "leaf" }, node.name),
    html("small", {}, node.module ? node.module.class : `${node.children.length} modules`));
  const range = (pass, ns) => ns && `${pass}: ${time(ns.min)} to ${time(ns.max)} over ${ns.n} calls`;
  const about = ({ path, module }) => module && [
    path, `${+module.calls.toFixed(1)} calls a step${hasStages ? `, on stage ${module.stage}` : ""}`,
    range("forward", module.forward_ns), range("backward", module.backward_ns),
    module.step_ns[2] && `recompute: ${time(module.step_ns[2])} a step`,
    module.inputs && `in: ${module.inputs}`, module.outputs && `out: ${module.outputs}`,
  ];
  const largest = (figure) => most(tree.children.map(figure));
  const rows = table([
    { name: "Module", left: true, cell: name },
    ...timed(
      { name: "Time a step", cell: (node) => time(sum(node.passes)) },
      { name: "Share", cell: (node) => percent(sum(node.passes) / sum(tree.passes)) },
      { name: "", width: "18%", cell: (node) => bar(node.passes.map((ns, pass) => [ns, PASSES[pass][1]]), largest(orders.time)) },
      { name: "Forward", cell: (node) => time(node.forward) },
      { name: "Backward", cell: (node) => time(node.backward) },
    ),
    { name: "Activations", cell: (node) => size(node.activations) },
    { name: "", width: "10%", cell: (node) => bar([[Math.min(node.activations, largest(orders.memory)), "slate"]], largest(orders.memory)) },
    { name: "Peak", cell: (node) => size(node.peak) },
    { name: "Parameters", cell: (node) => size(node.parameters) },
  ], visible(tree, 0), { shown: 200, rowAttributes: (node) => ({ tip: () => about(node) }) });
  const choose = (number) => {
    tree = moduleTree(data.details[number]?.modules ?? data.modules);
    redraw();
  };
  const body = section("modules", "Modules", "The figures are those of the median call.",
    filter("Find a module", (text) => { wanted = text; toggled.clear(); redraw(); }),
    menu("Order", [["model", "In model order"], ...timed(["time", "Slowest first"]), ["memory", "Largest first"]], (key) => { order = key; redraw(); }),
    data.ranks.length > 1 && menu("Ranks", [["all", "All ranks"], ...detailedRanks], choose));
  replace(body, data.modules.length ? [rows, timed(legend(PASSES.slice(0, tree.passes[2] ? 3 : 2)))] : html("p", {}, "No module was measured."));
}

function memoryChart({ points, peak, passes, length_ns: length }, moment) {
  // A failure need not come at the step's highest point.
  const highest = Math.max(peak[1], most(points.map(([, bytes]) => bytes)));
  const hasLimit = data.limit_bytes && data.limit_bytes < 2 * highest;
  return chart("Allocated memory over one step", 290, (width, canvas) => {
    const x = scale(0, Math.max(length, points[points.length - 1][0]), 62, width - 20, { format: time });
    const y = scale(0, 1.12 * Math.max(highest, hasLimit ? data.limit_bytes : 0), 250, 6, { format: size });
    const corners = points.map(([ns, bytes]) => `${x(ns).toFixed(1)} ${y(bytes).toFixed(1)}`).join("L");
    const dot = svg("circle", { r: 0, fill: paint("text") });
    withTip(canvas, (event) => {
      const away = ([ns]) => Math.abs(x(ns) - event.offsetX);
      const [ns, bytes, place] = points.reduce((a, b) => (away(b) < away(a) ? b : a));
      fill(dot, { r: 3, cx: x(ns), cy: y(bytes) }, []);
      return [size(bytes), data.is_timed ? `${place}, at ${time(ns)}` : place];
    });
    const isLate = x(peak[0]) > (x.from + x.to) / 2;
    return [
      yAxis(y, x.from, x.to), data.is_timed ? xAxis(x, 264, 266) : label((x.from + x.to) / 2, 281, "calls, in their order"),
      svg("path", { d: `M${x(points[0][0])} 250L${corners}V250z`, fill: paint("blue"), opacity: 0.14 }),
      svg("path", { d: `M${corners}`, fill: "none", stroke: paint("blue"), "stroke-width": 1.5, "stroke-linejoin": "round" }),
      passes.map(([start, end, pass]) => svg("path", { d: box(x(start), 254, Math.max(0.5, x(end) - x(start)), 9), fill: paint(colourOf[pass]) })),
      hasLimit && [line(x.from, y(data.limit_bytes), x.to, y(data.limit_bytes), "limit"),
        label(isLate ? x.from + 4 : x.to, y(data.limit_bytes) - 5, `limit ${size(data.limit_bytes)}`, isLate ? "start" : "end", "warning")],
      svg("circle", { cx: x(peak[0]), cy: y(peak[1]), r: 4, fill: paint("red") }),
      label(x(peak[0]), y(peak[1]) - 9, `${moment} ${size(peak[1])}`, isLate ? "end" : "start", "strong"), dot,
    ];
  });
}

function liveList({ live, peak }, moment) {
  const holder = ({ name, bytes, remark, modules }) =>
    html("div", { class: "holder" }, html("b", {}, size(bytes)), swatch(HOLDERS[name]), name, html("small", {}, remark),
      modules.length > 0 && html("details", {}, html("summary", {}, "by module"),
        html("ul", {}, modules.map(([path, bytes]) => html("li", {}, html("span", {}, size(bytes)), path)))));
  return html("div", {}, html("h3", {}, `Live at the ${moment}`),
    bar(live.map(({ name, bytes }) => [bytes, HOLDERS[name]]), peak[1], "thick"), live.map(holder));
}

/** Returns a function that shows a rank. */
function showMemory() {
  const show = (number) => {
    const { memory } = data.details[number];
    ranks.value = number;
    if (!memory) return replace(body, html("p", {}, "Memory was not measured within a step."));
    const title = memory.step == null ? "The step in which the job ended" : `Step ${memory.step}`;
    const moment = memory.is_failure ? "failure" : "peak";
    const passes = PARTS.filter(([name]) => memory.passes.some((band) => band[2] === name));
    replace(body, html("div", { class: "pair wide" }, html("div", {}, html("h3", {}, title), memoryChart(memory, moment), legend(passes)), liveList(memory, moment)));
  };
  const ranks = menu("Rank", detailedRanks.map(([number, name]) => [number, +number === data.fullest ? `${name} (fullest)` : name]), show);
  const body = section("memory", "Memory", "Allocated memory over the fullest module step. A call's peak is drawn halfway through the call.",
    data.ranks.length > 1 && ranks);
  show(data.fullest);
  return show;
}

const partsOf = (rank) => PARTS.map(([name]) => rank.parts?.[name] ?? 0);
const computing = (rank) => rank.parts && sum(PASSES.map(([name]) => rank.parts[name]));

/** One column a rank, so that a thousand fit side by side. */
function rankColumns(title, height, valuesOf, colours, format, limit) {
  const { ranks } = data;
  return chart(title, height, (width, canvas) => {
    const highest = most(ranks.map((rank) => sum(valuesOf(rank))));
    const hasLimit = limit && limit < 2 * highest;
    const y = scale(0, 1.08 * Math.max(highest, hasLimit ? limit : 0), height - 20, 12, { format });
    const pitch = (width - 72) / ranks.length;
    const [left, thickness] = [(index) => 62 + index * pitch, pitch > 6 ? 0.8 * pitch : pitch];
    withTip(canvas, (event) => {
      const rank = ranks[Math.floor((event.offsetX - 62) / pitch)];
      return rank && [rankName(rank), rank.host, ...PARTS.map(([name]) => rank.parts?.[name] && `${name}: ${time(rank.parts[name])}`), `peak memory: ${size(rank.peak_bytes)}`];
    });
    const layers = colours.map((colour, part) => {
      const boxes = ranks.map((rank, index) => {
        const [below, above] = [part, part + 1].map((count) => y(sum(valuesOf(rank).slice(0, count))));
        return box(left(index), above, thickness, below - above);
      });
      return svg("path", { d: boxes.join(""), fill: paint(colour), "shape-rendering": "crispEdges" });
    });
    const every = 2 ** Math.max(0, Math.ceil(Math.log2(50 / pitch)));
    const marks = ranks.map((rank, index) => [
      index % every === 0 && label(left(index) + thickness / 2, height - 5, rank.rank),
      rank.is_slow && format === time && label(left(index) + thickness / 2, 10, "▼", "middle", "warning"),
    ]);
    return [yAxis(y, 62, width - 10), layers, marks, hasLimit && line(62, y(limit), width - 10, y(limit), "limit")];
  });
}

function showRanks(showMemoryOf) {
  const isMany = data.ranks.length > 16;
  const longest = most(data.ranks.map((rank) => sum(partsOf(rank))));
  const fullest = most(data.ranks.map((rank) => rank.peak_bytes ?? 0));
  const ordered = isMany ? [...data.ranks].sort((a, b) => b.is_slow - a.is_slow || computing(b) - computing(a)) : data.ranks;
  const figure = (name, key, format) => ({ name, key, cell: (rank) => format(key(rank)) });
  const openMemory = (rank) => {
    showMemoryOf(rank.rank);
    document.getElementById("memory").scrollIntoView();
  };
  const rows = table([
    { name: "Rank", left: true, key: (rank) => rank.rank, cell: (rank) => [rank.rank, html("small", {}, rank.host), rank.is_slow && tag("slow", true)] },
    hasStages && figure("Stage", (rank) => rank.stage, String),
    ...timed(
      figure("Step", (rank) => rank.step_ns, time),
      { name: "A module step", left: true, width: "32%", cell: (rank) => bar(partsOf(rank).map((ns, part) => [ns, PARTS[part][1]]), longest) },
      figure("Data", (rank) => rank.parts?.data, time),
      figure("Computing", computing, time),
      figure("Communication", (rank) => rank.parts?.communication, time),
      figure("Optimizer", (rank) => rank.parts?.optimizer, time),
    ),
    figure("Peak memory", (rank) => rank.peak_bytes, size),
    { name: "", width: "10%", cell: (rank) => bar([[rank.peak_bytes, "slate"]], fullest) },
  ], ordered, {
    shown: isMany ? 8 : 16,
    rowAttributes: (rank) => ({
      tip: () => [rankName(rank), ...PARTS.map(([name]) => rank.parts?.[name] && `${name}: ${time(rank.parts[name])}`)],
      ...(rank.rank in data.details && { class: "pick", onclick: () => openMemory(rank) }),
    }),
  });
  const find = (text) => rows.redraw(ordered.filter((rank) => (/^\d+$/.test(text) ? rank.rank === +text : rank.host.toLowerCase().includes(text))));
  const key = legend(PARTS.filter(([name]) => data.ranks.some((rank) => rank.parts?.[name] > 0)));
  const about = "Where each rank's median module step goes. Communication is what no computing hides, waiting included.";
  const body = section("ranks", "Ranks", data.is_timed ? about : "The ranks that were rehearsed.",
    isMany && filter("Find a rank or host", find));
  replace(body, !isMany || !data.is_timed ? [rows, key] : [
    rankColumns("Time of each rank", 190, partsOf, PARTS.map(([, colour]) => colour), time), key,
    html("h3", {}, "Peak memory"),
    rankColumns("Peak memory of each rank", 130, (rank) => [rank.peak_bytes ?? 0], ["slate"], size, data.limit_bytes),
    html("h3", {}, "Slowest first"), rows,
  ]);
}

function showCollectives() {
  const longest = most(data.collectives.map((row) => row.ns ?? 0));
  const waiting = (row) => (row.transfer_ns == null ? null : Math.max(0, 1 - row.transfer_ns / row.ns));
  const rate = (row) => (row.transfer_ns ? (1e9 * row.bytes * row.calls) / row.transfer_ns : null);
  const column = (name, key, format = String) => ({ name, key, cell: (row) => format(key(row)) });
  const rows = table([
    { name: "Collective", left: true, key: (row) => row.kind, cell: (row) => [row.kind, row.asynchronous && html("small", {}, "async")] },
    { ...column("In", (row) => row.place), left: true },
    hasStages && column("Stage", (row) => row.stage),
    column("Ranks", (row) => row.group_size),
    column("Size", (row) => row.bytes, size),
    column("Calls a step", (row) => +row.calls.toFixed(1)),
    ...timed(
      column("Time a step", (row) => row.ns, time),
      { name: "", width: "16%", cell: (row) => bar([[row.ns * (1 - waiting(row)), waiting(row) == null ? "slate" : "teal"], [row.ns * waiting(row), "grey"]], longest) },
      column("Waiting", waiting, percent),
      column("Rate", rate, (bytes) => (bytes == null ? "–" : `${size(bytes)}/s`)),
    ),
  ], data.collectives);
  const about = ["On the median rank of each stage.", ...timed("Waiting is the time beyond that of the last rank to arrive.")];
  const body = section("collectives", "Collectives", about.join(" "));
  const key = timed(legend([["moving data", "teal"], ["waiting for peers", "grey"], ["not told apart", "slate"]]));
  replace(body, data.collectives.length ? [rows, key] : html("p", {}, "None was recorded."));
}

showModules();
showRanks(showMemory());
if (data.collectives.length || data.ranks.length > 1) showCollectives();
