// The report of a search or a tune.

const TIME_TERMS = [["forward", "blue"], ["backward", "orange"], ["recompute", "purple"], ["collectives", "teal"], ["transfers", "green"],
  ["bubble", "grey"], ["gradient sync", "pink"], ["optimizer", "yellow"], ["correction", "slate"]];
const MEMORY_TERMS = [["weights", "slate"], ["gradients", "orange"], ["optimizer", "yellow"], ["activations", "blue"], ["recompute", "purple"],
  ["masks", "green"], ["working", "pink"], ["reserve", "teal"], ["correction", "red"], ["outside the allocator", "soft"], ["margin", "grey"]];
const limit = data.limit_mib * MIB;
const layouts = data.layouts.map((layout) => ({ ...layout, ns: layout.time_ms * 1e6, bytes: layout.needed_mib * MIB })).sort((a, b) => a.ns - b.ns);
const best = layouts.find((layout) => layout.is_best);
const detailed = layouts.filter((layout) => layout.detail).sort((a, b) => b.is_best - a.is_best || b.is_current - a.is_current || b.fits - a.fits || a.ns - b.ns);
// A tune prefers what it has measured to what is only predicted to be faster.
const bestName = data.trials.length ? "chosen" : "best";
const listeners = [];
let selected = best ?? [...detailed].sort((a, b) => a.bytes - b.bytes)[0];

function select(layout) {
  selected = layout;
  listeners.forEach((listener) => listener());
}

const times = (ratio) => `${ratio.toFixed(2)}×`;
// From twice as much, a share would pass 100%.
const signed = (share) => (share >= 1 ? times(1 + share) : (share > 0 ? "+" : "") + percent(share));
const tags = (layout) => [layout.is_best && tag(bestName), layout.is_current && tag("the script's"),
  layout.trial != null && tag(`trial ${layout.trial + 1}`), !layout.fits && tag("does not fit", true)];

function scatter() {
  return chart("Step time against memory of each layout", 360, (width, canvas) => {
    const [steps, sizes] = [layouts.map((layout) => layout.ns), [limit, ...layouts.map((layout) => layout.bytes)]];
    const x = scale(0.92 * least(sizes), 1.05 * most(sizes), 62, width - 20, { format: size, isLog: most(sizes) > 12 * least(sizes) });
    const y = scale(0.9 * least(steps), 1.05 * most(steps), 322, 22, { format: time, isLog: most(steps) > 5 * least(steps) });
    const nearest = (event) => {
      // One that can be opened wins over a neighbour that is barely nearer.
      const away = (layout) => Math.hypot(x(layout.bytes) - event.offsetX, y(layout.ns) - event.offsetY) - (layout.detail ? 2 : 0);
      const found = layouts.reduce((a, b) => (away(b) < away(a) ? b : a));
      return away(found) < 16 ? found : null;
    };
    withTip(canvas, (event) => {
      const layout = nearest(event);
      canvas.classList.toggle("pick", Boolean(layout?.detail));
      return layout && [layout.name, `${time(layout.ns)} a step, ${size(layout.bytes)} needed`, !layout.fits && "does not fit", layout.detail && "Click for its stages"];
    });
    canvas.addEventListener("click", (event) => nearest(event)?.detail && select(nearest(event)));
    const dot = (layout, attributes) => svg("circle", { cx: x(layout.bytes), cy: y(layout.ns), ...attributes });
    const plain = (layout) => dot(layout, { r: layout.detail ? 4 : 3, fill: paint(layout.fits ? "blue" : "slate"), opacity: layout.detail ? 0.95 : 0.4 });
    const named = (layout) => {
      const name = layout.is_best ? bestName : layout.is_current ? "the script's" : `trial ${layout.trial + 1}`;
      const colour = layout.is_best ? "orange" : layout.is_current ? "purple" : layout.fits ? "teal" : "red";
      return [dot(layout, { r: 5.5, fill: paint(colour), stroke: paint("card") }),
        label(x(layout.bytes), y(layout.ns) + (layout.is_best || y(layout.ns) < y.to + 24 ? 21 : -12), name, "middle", "strong")];
    };
    return [
      svg("path", { d: box(x(limit), y.to, x.to - x(limit), y.from - y.to), fill: paint("red"), opacity: 0.05 }),
      yAxis(y, x.from, x.to), xAxis(x, y.to, y.from),
      label(0, 10, `step time${y.isLog ? " (log)" : ""}`, "start"),
      label((x.from + x.to) / 2, 356, `memory needed on the fullest device${x.isLog ? " (log)" : ""}`),
      line(x(limit), 16, x(limit), y.from, "limit"), label(x(limit), 10, `limit ${size(limit)}`, "end", "warning"),
      layouts.map(plain),
      layouts.filter((layout) => layout.is_best || layout.is_current || layout.trial != null).reverse().map(named),
      dot(selected, { r: 9, fill: "none", stroke: paint("text"), "stroke-width": 1.5 }),
    ];
  });
}

function showLayouts() {
  const drawn = layouts.filter((layout) => layout.fits).length;
  const sample = drawn < data.fitting ? ` ${drawn} of the ${data.fitting} that fit are drawn, the fastest and the leanest among them.` : "";
  const body = section("layouts", "Layouts", `Predicted time against memory. Choose a row or a solid dot to see its stages.${sample}`);
  if (!selected) return replace(body, html("p", {}, "No layout could be priced."));
  const spread = ({ intervals }) => intervals && html("small", {}, intervals.time_interval_ms.map((ms) => time(ms * 1e6)).join(" to "));
  const gain = ({ gain, is_current: isOwn }) => gain && !isOwn && [times(gain.ratio), gain.interval && html("small", {}, gain.interval.map((end) => end.toFixed(2)).join(" to "))];
  const some = (key) => detailed.some((layout) => layout[key] != null);
  const hasRun = (layout) => layout.rests_on.starts !== "formulas";
  const ground = (name) => (name === "solo" ? "solo run" : name);
  const plot = scatter();
  const rows = table([
    { name: "Layout", left: true, cell: (layout) => [html("button", {}, layout.name), layout.split && html("small", {}, `layers ${layout.split}`), tags(layout)] },
    { name: "Step", key: (layout) => layout.ns, cell: (layout) => time(layout.ns) },
    selected.intervals && !some("gain") && { name: "90% interval", cell: spread },
    some("gain") ? { name: "Speed over the script's, 90%", cell: gain }
      : best && { name: `Against the ${bestName}`, cell: (layout) => (layout.is_best ? "" : signed(layout.ns / best.ns - 1)) },
    { name: "Tokens/s a device", key: (layout) => layout.rate, cell: (layout) => layout.rate ?? "–" },
    some("mfu") && { name: "MFU", cell: (layout) => percent(layout.mfu) },
    some("days") && { name: "Days", cell: (layout) => layout.days },
    { name: "Memory needed", key: (layout) => layout.bytes, cell: (layout) => size(layout.bytes) },
    detailed.some(hasRun) && { name: "Memory from", cell: (layout) => ground(layout.rests_on.memory) },
    detailed.some(hasRun) && { name: "Time from", cell: (layout) => ground(layout.rests_on.time) },
    detailed.some((layout) => layout.must_convert) && { name: "Checkpoint", cell: (layout) => (layout.must_convert ? "convert" : "loads") },
    detailed.some((layout) => layout.intervals && layout.intervals.basis !== "extrapolated") && { name: "Basis", cell: (layout) => layout.intervals?.basis },
  ], detailed, { shown: 8, rowAttributes: (layout) => ({ class: layout === selected ? "pick selected" : "pick", onclick: () => select(layout) }) });
  listeners.push(plot.redraw, () => rows.redraw());
  replace(body, plot, legend([["fits", "blue"], ["does not fit", "slate"]]), rows);
}

const heading = () => html("p", { class: "chosen" }, html("b", {}, selected.name), tags(selected));

function showSweep({ header, rows, sentences }) {
  const columns = header.map((name, index) => ({ name, left: name === "layout", cell: (row) => row[index] }));
  replace(section("sweep", "Sweep", sentences.join(" ")), rows.length > 0 && table(columns, rows, { shown: 16 }));
}

function showChange() {
  const body = section("change", "Change", "What it takes to move the script to the chosen layout.");
  listeners.push(() => {
    const { diff, sentences } = selected.detail.change ?? { diff: [], sentences: ["The trainer's rules refuse this layout."] };
    const lines = diff.map(({ kind, text }) => html("div", { class: kind }, `${kind === "added" ? "+" : "-"} ${text}`));
    replace(body, heading(), sentences.map((sentence) => html("p", {}, sentence)),
      lines.length ? html("pre", {}, lines) : html("p", {}, "No flag changes."));
  });
}

function showFlags() {
  const body = section("flags", "Flags", "The best layout as the trainer takes it. Add the data, the tokenizer and the optimizer's settings.");
  replace(body, html("code", { class: "words" }, data.trainer_flags.map((flag) => [html("span", {}, flag), " "])));
}

function showStages() {
  const body = section("stages", "Stages", "What each pipeline stage holds at its peak, and where its step goes.");
  listeners.push(() => {
    const { stages, layers, flags, outside_mib: outside, margin_mib: margin } = selected.detail;
    const rows = (terms, figures, unit) => stages.map((stage, index) => ({
      name: `stage ${index}`, about: `${layers[index]} layers`,
      values: terms.map(([name]) => unit * figures(stage)[name.replaceAll(" ", "_")]),
    }));
    const memory = rows(MEMORY_TERMS, (stage) => ({ ...stage.memory_mib, outside_the_allocator: outside, margin }), MIB);
    const steps = rows(TIME_TERMS, (stage) => stage.time_ms, 1e6);
    const figures = (rows, terms, format) => table([
      { name: "Stage", left: true, cell: (row) => [row.name, html("small", {}, row.about)] },
      ...terms.map(([name], term) => rows.some((row) => row.values[term]) && { name, cell: (row) => format(row.values[term]) }),
      { name: "total", cell: (row) => format(sum(row.values)) },
    ], rows, { shown: 8 });
    replace(body, heading(), html("p", { class: "spaced" }, html("code", {}, flags)),
      html("div", { class: "pair" },
        html("div", {}, html("h3", {}, "Memory"), stackedRows("Memory of each stage", memory, MEMORY_TERMS, size, limit)),
        html("div", {}, html("h3", {}, "Time"), stackedRows("Time of each stage", steps, TIME_TERMS, time))),
      html("h3", {}, "Memory, term by term"), figures(memory, MEMORY_TERMS, size));
  });
}

function scheduleChart({ stages }) {
  const pitch = Math.max(3, Math.min(28, 440 / stages.length));
  const bottom = pitch * stages.length;
  const end = most(stages.map((passes) => passes[passes.length - 1][1]));
  const isInterleaved = stages[0].some((pass) => pass[3] > 0);
  return chart("The pipeline schedule", bottom + 22, (width, canvas) => {
    const x = scale(0, end * 1e3, 62, width - 20, { format: time });
    const at = (us) => x(us * 1e3);
    withTip(canvas, (event) => {
      const stage = Math.floor(event.offsetY / pitch);
      if (!stages[stage] || event.offsetX < x.from || event.offsetX > x.to) return null;
      const pass = stages[stage].find(([start, end]) => at(start) <= event.offsetX && event.offsetX <= at(end));
      if (!pass) return ["Bubble", `stage ${stage} waits for another`];
      return [`${pass[4] ? "Backward" : "Forward"} of micro-batch ${pass[2]}`, `stage ${stage}${isInterleaved ? `, chunk ${pass[3]}` : ""}: ${time((pass[1] - pass[0]) * 1e3)}`];
    });
    // One path for each colour and shade keeps tens of thousands of passes quick.
    const [paths, numbers] = [["", "", "", ""], []];
    stages.forEach((passes, stage) => passes.forEach(([start, end, number, chunk, isBackward]) => {
      const length = at(end) - at(start);
      paths[2 * isBackward + (chunk % 2)] += box(at(start), stage * pitch, length > 3 ? length - 0.7 : length, 0.88 * pitch);
      if (length > 13 && pitch > 12) numbers.push(label(at(start) + length / 2, (stage + 0.44) * pitch + 3.5, number, "middle", "inside"));
    }));
    return [
      xAxis(x, 0, bottom),
      svg("path", { d: stages.map((_, stage) => box(x.from, stage * pitch, x.to - x.from, 0.88 * pitch)).join(""), fill: paint("line") }),
      paths.map((d, kind) => svg("path", { d, fill: paint(kind < 2 ? "blue" : "orange"), opacity: kind % 2 ? 0.65 : 1 })), numbers,
      stages.map((_, stage) => stage % Math.ceil(13 / pitch) === 0 && label(54, (stage + 0.44) * pitch + 4, `stage ${stage}`, "end")),
    ];
  });
}

function showSchedule() {
  const body = section("schedule", "Schedule", "The passes of one step, with each stage's mean times. Gradient reduction and the optimizer follow them.");
  listeners.push(() => {
    const { schedule, stages, micro_batches: all } = selected.detail;
    // The terms leave out what measured runs add, so they are set against the step without it too.
    const step = most(stages.map(({ time_ms: terms }) => sum(Object.values(terms)) - terms.correction));
    const bubble = sum(stages.map((stage) => stage.time_ms.bubble)) / stages.length / step;
    const waits = stages.length > 1 ? `A stage waits for ${percent(bubble)} of the step on average.` : "With one stage there are no bubbles.";
    const drawn = !schedule ? " The schedule is too long to draw."
      : schedule.micro_batches < all ? ` ${schedule.micro_batches} of the ${all} micro-batches are drawn; the rest lengthen the middle.` : "";
    replace(body, heading(), html("p", { class: "spaced" }, waits + drawn),
      schedule && [scheduleChart(schedule), legend([["forward", "blue"], ["backward", "orange"], ["bubble", "line"]])]);
  });
}

/** A dot on the diagonal was predicted exactly. */
function parity(title, points, format) {
  if (!points.length) return null;
  return html("div", {}, html("h3", {}, title), chart(`${title}, predicted against measured`, 260, (width) => {
    const values = points.flatMap((point) => [point.predicted, point.measured]);
    const [low, high] = [0.85 * least(values), 1.1 * most(values)];
    const options = { format, isLog: high > 12 * low };
    const [x, y] = [scale(low, high, 62, width - 20, options), scale(low, high, 222, 20, options)];
    return [
      yAxis(y, x.from, x.to), xAxis(x, y.to, y.from), line(x.from, y.from, x.to, y.to, "cursor"),
      label(0, 10, "predicted", "start"), label((x.from + x.to) / 2, 256, "measured"),
      points.map(({ number, name, predicted, measured }) => [
        svg("circle", { cx: x(measured), cy: y(predicted), r: 9, fill: paint("blue"), stroke: paint("card"),
          tip: () => [name, `predicted ${format(predicted)}, measured ${format(measured)}`] }),
        label(x(measured), y(predicted) + 3.5, number, "middle", "inside"),
      ]),
    ];
  }));
}

function showTrials() {
  const scaled = (value, unit) => (value == null ? null : value * unit);
  const trials = data.trials.map(({ name, trial }, index) => ({
    ...trial, name, number: index + 1,
    time: { predicted: scaled(trial.predicted_time_ms, 1e6), measured: scaled(trial.result.time_ms, 1e6) },
    memory: { predicted: scaled(trial.predicted_memory_mib, MIB), measured: scaled(trial.result.memory_mib, MIB) },
  }));
  const points = (what) => trials.map((trial) => ({ ...trial, ...trial[what] })).filter((point) => point.predicted > 0 && point.measured > 0);
  const columns = (what, format) => [
    { name: `Predicted ${what}`, cell: (trial) => format(trial[what].predicted) },
    { name: "Measured", cell: (trial) => format(trial[what].measured) },
    { name: "Error", cell: ({ [what]: { predicted, measured } }) => (predicted && measured ? signed(predicted / measured - 1) : "–") },
  ];
  const failures = { out_of_memory: "out of memory", failed: "failed" };
  const rows = table([
    { name: "Trial", left: true, cell: (trial) => trial.number },
    { name: "Layout", left: true, cell: (t) => [t.name, t.cut_down && tag("cut down"), failures[t.result.kind] && tag(failures[t.result.kind], true)] },
    ...columns("time", time), ...columns("memory", size),
  ], trials, { rowAttributes: (trial) => ({ tip: () => [trial.name, trial.reason, trial.result.cause] }) });
  replace(section("trials", "Predicted against measured", "Each prediction was made before its trial ran. On the diagonal it was exact."),
    html("div", { class: "pair" }, parity("Step time", points("time"), time), parity("Peak memory", points("memory"), size)), rows);
}

if (data.sweep) showSweep(data.sweep);
showLayouts();
if (selected) {
  if (detailed.some((layout) => layout.detail.change)) showChange();
  if (data.trainer_flags.length) showFlags();
  showStages();
  showSchedule();
  select(selected);
}
if (data.trials.length) showTrials();
