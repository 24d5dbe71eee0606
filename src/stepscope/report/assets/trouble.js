function whoWaits(groups) {
  const box = (group) => el("div", { class: `group ${group.is_at_fault ? "at-fault" : ""}` },
    el("strong", {}, capital(group.who)), el("div", {}, group.doing), group.place && el("code", {}, group.place));
  const [culprits, others] = [true, false].map((wanted) => groups.filter((group) => group.is_at_fault === wanted));
  const stack = (group) => el("details", { open: (group.is_at_fault || groups.length <= 4) && "" },
    el("summary", {}, `${capital(group.who)}: ${group.doing}`), el("pre", {}, group.stack.join("\n") || "No stack is on record."));
  return section("waits", "Who waits for whom",
    el("div", { class: "waits" }, others.length > 0 && el("div", {}, others.map(box)),
      others.length > 0 && culprits.length > 0 && el("div", { class: "arrow" }, "wait for"), el("div", {}, culprits.map(box))),
    !culprits.length && faint("No rank stands out as the one that the others wait for."),
    el("h3", {}, "Their stacks, with the innermost call last"), groups.map(stack));
}

function memory({ history, memory_tables: tables }) {
  const used = (rank, i) => rank.memory.filter((m) => m[i] !== null).map((m) => [m[0], m[i]]);
  const ranks = (history?.ranks ?? []).filter((rank) => used(rank, 1).length > 1);
  const draw = (i) => lineChart("Memory in use over the run", [
    { label: "Host", points: used(ranks[i], 1) }, { label: "Device (dashed)", points: used(ranks[i], 2), dash: [6, 4] },
  ].filter((line) => line.points.length), size);
  return (ranks.length > 0 || tables.length > 0) && section("memory", "Memory",
    tables.map((table) => el("div", { id: table.id }, el("h3", {}, table.title), table.lead && el("p", {}, table.lead), tableOf(table))),
    ranks.length > 0 && chooser("Rank", ranks.map((r) => `Rank ${r.rank}`), draw));
}
