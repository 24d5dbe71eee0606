const colour = (index) => `var(--series-${index < 6 ? index : 6 + (index % 6)})`;

const legend = (names, colours = names.map((_, i) => i)) =>
  el("div", { class: "legend" }, names.map((name, i) =>
    el("span", {}, el("i", { style: `background:${colour(colours[i])}` }), words(name))));

// Each row is [label, values], with a value for each name.
function stackedBars(names, rows, colours = names.map((_, i) => i)) {
  const longest = largest(rows.map(([, values]) => sum(values))) || 1;
  const bar = (values) => el("div", { class: "bar" }, values.map((value, i) =>
    el("div", {
      style: `width:${(100 * value) / longest}%;background:${colour(colours[i])}`,
      title: `${words(names[i])}: ${duration(value)} (${percent(value / (sum(values) || 1))})`,
    })));
  const lines = rows.map(([label, values]) =>
    [el("span", {}, label), bar(values), el("span", { class: "faint" }, duration(sum(values)))]);
  return [legend(names, colours), el("div", { class: "scroll" }, el("div", { class: "bars" }, lines))];
}

// Each row is [label, Map from column to value].
function heatMap(columns, rows) {
  const values = rows.flatMap(([, cells]) => [...cells.values()]);
  const [low, high] = [smallest(values), largest(values)];
  // A spread of a few percent is noise, and should not look dramatic.
  const range = Math.max(high - low, 0.2 * high, 1);
  const every = Math.ceil(columns.length / 8);
  const cell = (label, column, value) => value === undefined ? el("div") : el("div", {
    class: "cell",
    style: `background:hsl(${42 - (30 * (value - low)) / range} 95% ${94 - (36 * (value - low)) / range}%)`,
    title: `${label}, step ${column ?? "(whole trace)"}: ${duration(value)}`,
  }, columns.length <= 8 && duration(value));
  const heading = (column, i) => i % every === 0 &&
    el("div", { class: "faint", style: `grid-column:span ${Math.min(every, columns.length - i)}` }, `${column ?? "all"}`);
  const grid = el("div",
    { class: "heat", style: `grid-template-columns:max-content repeat(${columns.length},minmax(2px,1fr))` },
    el("div", { class: "faint" }, "step"), columns.map(heading),
    rows.map(([label, cells]) =>
      [el("div", { style: "padding-right:8px" }, label), columns.map((c) => cell(label, c, cells.get(c)))]));
  return [el("div", { class: "scroll" }, grid), el("p", { class: "faint" }, `From ${duration(low)} (pale) to ${duration(high)}.`)];
}

// Each node is [name, time, children]. A click zooms in, and a click on an ancestor out again.
function flameGraph(root) {
  const graph = el("div", { class: "flame" });
  const hue = (name) => (/\.py[()]/.test(name) || name.startsWith("nn.") ? 190 : name.includes("::") ? 20 : 110) +
    ([...name].reduce((hash, c) => (hash * 31 + c.codePointAt(0)) % 997, 0) % 30);

  function zoom(focus) {
    const frames = [];
    let deepest = 0;
    function place(path, left, width) {
      const [name, time] = path.at(-1);
      deepest = Math.max(deepest, path.length);
      frames.push(el("button", {
        class: "frame",
        style: `left:${left}%;width:${width}%;top:${20 * (path.length - 1)}px;background:hsl(${hue(name)} 70% 76%)`,
        title: `${name}\n${duration(time)} (${percent(time / (root[1] || 1))})`,
        onclick: () => zoom(path),
      }, name));
    }
    function descend(path, left, width) {
      place(path, left, width);
      const [, time, children] = path.at(-1);
      const whole = Math.max(time, sum(children.map((child) => child[1]))) || 1;
      for (const child of children) {
        const part = (width * child[1]) / whole;
        if (part > 0.1) descend([...path, child], left, part);
        left += part;
      }
    }
    for (let depth = 1; depth < focus.length; depth++) place(focus.slice(0, depth), 0, 100);
    descend(focus, 0, 100);
    graph.style.height = `${20 * deepest}px`;
    graph.replaceChildren(...frames);
  }

  const paths = (path) => [path, ...path.at(-1)[2].flatMap((child) => paths([...path, child]))];
  graph.zoomTo = (name) => {
    const found = paths([root]).filter((path) => path.at(-1)[0] === name);
    const largest = found.sort((a, b) => b.at(-1)[1] - a.at(-1)[1])[0];
    zoom(largest ?? [root]);
    if (largest) graph.children[largest.length - 1].classList.add("chosen");
  };

  zoom([root]);
  return graph;
}

// Each line is a list of [step, value]; each mark is [step, label]; each band is [from, to].
function lineChart(lines, format, { marks = [], bands = [], dots = [] } = {}) {
  const [width, height, left, bottom] = [1100, 190, 70, 20];
  const points = lines.flat();
  const steps = [...points, ...marks].map(([step]) => step);
  const [first, last] = [smallest(steps), largest(steps)];
  const top = 1.15 * largest(points.map(([, value]) => value)) || 1;
  const x = (step) => left + ((width - left - 10) * (step - first)) / (last - first || 1);
  const y = (value) => 8 + (height - bottom - 8) * (1 - Math.min(value / top, 1));
  const axis = [0, 0.5, 1].map((share) => [
    svg("line", { x1: left, x2: width, y1: y(share * top), y2: y(share * top), stroke: "var(--line)" }),
    svg("text", { x: left - 6, y: y(share * top) + 4, "text-anchor": "end" }, format(share * top)),
    svg("text", { x: x(first + share * (last - first)), y: height - 4, "text-anchor": ["start", "middle", "end"][2 * share] },
      `step ${Math.round(first + share * (last - first))}`),
  ]);
  return svg("svg", { viewBox: `0 0 ${width} ${height}`, role: "img" }, axis,
    bands.map(([from, to]) =>
      svg("rect", { x: x(from), width: Math.max(x(to) - x(from), 1), y: 8, height: y(0) - 8, fill: colour(5), opacity: 0.35 })),
    lines.map((line, i) => svg("polyline",
      { points: line.map(([s, v]) => `${x(s)},${y(v)}`).join(" "), fill: "none", stroke: colour(i + 1), "stroke-width": 1.5 })),
    dots.map(([step, value]) =>
      svg("circle", { cx: x(step), cy: y(value), r: 3, fill: colour(0) }, svg("title", {}, `near step ${step}: ${format(value)}`))),
    marks.map(([step, label]) => svg("line",
      { class: "mark", x1: x(step), x2: x(step), y1: 0, y2: y(0), stroke: "var(--accent)", "stroke-width": 3, "stroke-dasharray": "5 3" },
      svg("title", {}, label))));
}
