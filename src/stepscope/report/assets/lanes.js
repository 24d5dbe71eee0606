// All ranks over the same stretch of time. A lane is a list of [kind, cells], and -1 is nothing.
function stepLanes({ lanes, phases }) {
  const rows = { host: phases, compute: ["compute"], collectives: ["transfer", "waiting"] };
  const [holder, scale] = [el("div"), el("div", { class: "lane" })];
  const isAlone = lanes.ranks.length === 1;
  let [from, to] = [0, 1];

  function lane(runs, kinds) {
    const [whole, colours] = [sum(runs.map(([, cells]) => cells)), coloursOf(kinds)];
    return el("div", { class: "cells" }, runs.map(([kind, cells]) => el("div", kind < 0 ? { style: `flex:${cells}` } : {
      class: kinds[kind], style: `flex:${cells};background:${colours[kind]}`,
      title: `${words(kinds[kind])}: ${duration((lanes.length_us * cells) / whole)}`,
    })));
  }
  const ofRank = (each) => el("div", { class: "lane", "data-rank": each.rank },
    el("div", {}, rankLabel(each.rank), !isAlone && el("div", { class: "faint" }, `waits ${duration(each.waiting_us)}`)),
    el("div", { class: "track" }, Object.entries(rows).map(([name, kinds]) => lane(each[name], kinds))));

  function view(start, length) {
    length = clamp(length, 1 / 32, 1);
    from = clamp(start, 0, 1 - length);
    to = from + length;
    holder.style.setProperty("--width", `${100 / length}%`);
    holder.style.setProperty("--left", `${(-100 * from) / length}%`);
    fill(scale, el("div"), axis((share) => duration(lanes.length_us * (from + share * length))));
  }
  const zoom = (factor, at = 0.5) => view(from + (to - from) * at * (1 - factor), (to - from) * factor);
  const pan = (share) => view(from + share * (to - from), to - from);
  const box = () => holder.querySelector(".track").getBoundingClientRect();
  const keys = { "+": () => zoom(0.5), "=": () => zoom(0.5), "-": () => zoom(2), ArrowLeft: () => pan(-0.2), ArrowRight: () => pan(0.2) };
  const [body, more] = firstFew(lanes.ranks, 8, (some) => some.map(ofRank));
  build(holder, {
    class: "lanes", tabindex: 0, role: "group", "aria-label": "The ranks' lanes. Zoom with plus and minus, and move with the arrow keys.",
    onkeydown: (event) => event.key in keys && !event.ctrlKey && (event.preventDefault(), keys[event.key]()),
    onpointermove: (event) => event.buttons && pan(-event.movementX / box().width),
    onwheel: (event) => event.ctrlKey &&
      (event.preventDefault(), zoom(event.deltaY > 0 ? 1.25 : 0.8, (event.clientX - box().left) / box().width)),
  }, [scale, body]);
  view(0, 1);
  return section("lanes", `${lanes.step === null ? "The trace" : `Step ${lanes.step}`}${isAlone ? "" : " on every rank"}: ${duration(lanes.length_us)}`,
    faint("Each rank has three lanes: what its host does, when it computes, and its collectives. ",
      "A host may run ahead of its device, so its lane is empty once it has left the recorded steps. ",
      isAlone && "With the trace of one rank, waiting cannot be told from transfer."),
    legend(Object.values(rows).flat().map(words)),
    el("div", { class: "controls" }, button("Zoom in", () => zoom(0.5)), button("Zoom out", () => zoom(2)),
      button("Earlier", () => pan(-0.4)), button("Later", () => pan(0.4)), button("Whole step", () => view(0, 1))),
    holder, more, lanes.ranks_left_out > 0 && faint(`The page has no lanes for ${counted(lanes.ranks_left_out, "further rank")}.`));
}

function roleLanes({ role_lanes: lanes, roles }) {
  const cell = (share) => el("div", { style: "flex:1;flex-direction:column;display:flex", title: share === null ? null : `${percent(share)} work` },
    share !== null && [el("div", { style: `flex:${1 - share};background:${COLOURS.waiting};opacity:.25` }), el("div", { style: `flex:${share};background:${COLOURS.working}` })]);
  const lane = ([name, shares]) => el("div", { class: "lane" }, el("div", {}, name),
    el("div", { class: "cells tall", role: "img", "aria-label": `${name} over one iteration` }, shares.map(cell)));
  return section("roles", "The roles", lanes && [
    faint(`One iteration of ${duration(lanes.iteration_us)}, as the mean of ${lanes.iterations}. The height is the share of a role's processes that work.`),
    legend(["working", "waiting"], [COLOURS.working, `${COLOURS.waiting}40`]),
    el("div", { class: "lane" }, el("div"), axis((share) => duration(share * lanes.iteration_us))),
    Object.entries(lanes.working).map(lane),
  ], el("h3", {}, roles.title), tableOf(roles));
}
