const clock = (seconds) => new Date(1000 * seconds).toLocaleString("sv");

// Each stretch is [start, end, first step, median step time, seconds by layer, time by stack].
function flameOf(chart, stretches) {
  const root = ["all", 0, new Map()];
  const times = new Map();
  for (const [stack, us] of stretches.flatMap((stretch) => stretch[5])) times.set(stack, us + (times.get(stack) ?? 0));
  for (const [stack, us] of times) {
    let node = root;
    node[1] += us;
    for (const label of chart.stacks[stack]) {
      if (!node[2].has(label)) node[2].set(label, [chart.labels[label], 0, new Map()]);
      node = node[2].get(label);
      node[1] += us;
    }
  }
  const listed = ([name, us, children]) => [name, us, [...children.values()].map(listed).sort((a, b) => b[1] - a[1])];
  return listed(root);
}

// The parts stacked over the clock, the step time below them, and the stacks of the span that is selected.
function overTheClock(run, chart) {
  const [width, left, top, height, paceHeight] = [1100, 70, 6, 150, 80];
  const { stretches } = chart;
  const [start, end] = [stretches[0][0], stretches.at(-1)[1]];
  const x = (time) => left + ((width - left) * (time - start)) / (end - start || 1);
  const bottom = top + height + 14 + paceHeight;
  const slowest = 1.1 * largest(stretches.map((s) => s[3] ?? 0)) || 1;
  const y = (us) => bottom - (paceHeight * us) / slowest;
  const columns = stretches.map(([from, to, step, , seconds]) => {
    let above = top + height;
    return seconds.map((each, i) => {
      const tall = (height * each) / (sum(seconds) || 1);
      above -= tall;
      return each > 0 && svg("rect", { x: x(from), width: x(to) - x(from) + 0.4, y: above, height: tall, fill: colour(i) },
        svg("title", {}, `${clock(from)}, step ${step}: ${chart.layers[i]}, ${duration(1e6 * each)}`));
    });
  });
  const pace = stretches.filter((s) => s[3] !== null).flatMap(([from, to, , us]) => [`${x(from)},${y(us)}`, `${x(to)},${y(us)}`]);
  const label = (text, at, anchor, height) => svg("text", { x: at, y: height, "text-anchor": anchor }, text);
  const selection = svg("rect", { y: top, height: bottom - top, fill: "var(--ink)", opacity: 0.2, "pointer-events": "none" });
  const span = el("div", { id: "span" });

  function select(from, to) {
    const chosen = stretches.filter((s) => s[1] > from && s[0] <= to);
    if (!chosen.length) return;
    const [first, last] = [chosen[0][0], chosen.at(-1)[1]];
    build(selection, { x: x(first), width: chosen.length < stretches.length ? x(last) - x(first) : 0 }, []);
    span.replaceChildren(el("h3", {}, `Stacks from ${clock(first)} to ${clock(last)}`), flameGraph(flameOf(chart, chosen)));
  }

  let anchor = null;
  const timeAt = (event) => {
    const box = picture.getBoundingClientRect();
    return start + ((end - start) * ((width * (event.clientX - box.left)) / box.width - left)) / (width - left);
  };
  const drag = (event) => anchor !== null && select(Math.min(anchor, timeAt(event)), Math.max(anchor, timeAt(event)));
  const picture = svg("svg", {
    viewBox: `0 0 ${width} ${bottom + 20}`, role: "img",
    onpointerdown: (event) => { anchor = timeAt(event); drag(event); },
    onpointermove: drag,
    onpointerup: () => { anchor = null; },
    onpointerleave: () => { anchor = null; },
    ondblclick: () => select(start, end),
  }, columns,
    label("wall time", left - 6, "end", top + height / 2), label(duration(slowest), left - 6, "end", bottom - paceHeight + 8),
    label("step time", left - 6, "end", bottom - paceHeight / 2 + 8), label("0", left - 6, "end", bottom),
    svg("line", { x1: left, x2: width, y1: bottom, y2: bottom, stroke: "var(--line)" }),
    svg("polyline", { points: pace.join(" "), fill: "none", stroke: colour(1), "stroke-width": 1.5 }),
    run.changes.map((c) => svg("line",
      { class: "change", x1: x(c.time), x2: x(c.time), y1: top, y2: bottom, stroke: "var(--ink)", "stroke-width": 2, "stroke-dasharray": "5 3" },
      svg("title", {}, `${clock(c.time)}, step ${c.step}: from ${duration(c.before_us)} to ${duration(c.after_us)}`))),
    [0, 0.25, 0.5, 0.75, 1].map((share) =>
      label(clock(start + share * (end - start)), x(start + share * (end - start)), share ? share < 1 ? "middle" : "end" : "start", bottom + 16)),
    selection);
  select(start, end);
  return [legend(chart.layers), picture,
    el("p", { class: "faint" }, "Drag across the chart to see the stacks of a span. A double click selects the whole run."), span];
}

function wholeRun({ run, run_chart: chart, run_headline: headline, about }) {
  const columns = [["Part"], ["Time", duration], ["Share", percent], ["Times", orDash(String)]];
  return section("run", `The run, on rank ${run.rank}`,
    about !== "run" && el("p", {}, headline),
    chart && overTheClock(run, chart),
    sortableTable(columns, run.parts.map((p) => [p.name, 1e6 * p.seconds, p.seconds / (run.wall_s || 1), p.count])),
    el("p", {}, `All steps: median ${duration(run.median_us)}, 95th percentile ${duration(run.p95_us)}.`),
    run.restarts.map((r) => el("p", {}, `Restart: ${duration(1e6 * r.lost_s)} were lost after the last step of run ${r.run}, at ${clock(r.time)}.`)),
    run.captures.map((path) => el("p", {}, `Capture: ${path}`)));
}
