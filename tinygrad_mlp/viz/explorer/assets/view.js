// What is on show: the boxes, the frames round them and the edges, given which groups are open.
// An open loop shows one turn, between a box for the turns before it and a box for those after.

const FRAMED = new Set(["module", "function", "pass", "rule", "repeat"]);
const view = { boxes: [], frames: [], edges: [], boxOf: [] };

/** The part, or the box that stands for it. For an open group without a frame, that of its result. */
const boxOf = (part) => view.boxOf[part.id] ?? view.boxOf[resultOf(part).id];

function turnsBox(loop, from, to) {
  const turns = loop.children, title = from === to ? `turn ${counted(to + 1)}` : `turns ${counted(from + 1)}–${counted(to + 1)}`;
  const names = [...new Set([from, to].map((i) => resultOf(turns[i]).name))].filter(Boolean).join(" … ");
  return {
    kind: "turns", id: turns[from].id, parent: loop, title: names ? `${names} = ${title}` : title,
    result: turns[to].result, firstResult: from === to ? undefined : turns[from].result,
    nearest: turns[from > loop.turn ? from : to],
  };
}

/** The id after the last part within `part`. Parts are numbered from the outside in. */
function stopOf(part) {
  while (part.children?.length) part = part.children.at(-1);
  let stop = part.id + 1;
  while (parts[stop]?.parent === part) stop++;
  return stop;
}

function findBoxes() {
  Object.assign(view, { boxes: [], frames: [], boxOf: new Array(parts.length) });
  const addBox = (box, frame, stop) => {
    frame.shown.push(Object.assign(box, { frame, shown: undefined }));
    view.boxes.push(box);
    view.boxOf.fill(box, box.id, stop);
  };
  const add = (part, frame) => {
    if (!part.children || !(part.open || part.kind === "turn")) return addBox(part, frame, stopOf(part));
    if (FRAMED.has(part.kind)) {
      frame.shown.push(Object.assign(part, { frame, shown: [] }));
      view.frames.push((frame = view.boxOf[part.id] = part));
    }
    if (part.kind !== "repeat") return part.children.forEach((child) => add(child, frame));
    const { turn, children: turns } = part;
    if (turn > 0) addBox(turnsBox(part, 0, turn - 1), frame, turns[turn].id);
    add(turns[turn], frame);
    if (turn < turns.length - 1) addBox(turnsBox(part, turn + 1, turns.length - 1), frame, stopOf(part));
  };
  root.shown = [];
  root.children.forEach((child) => add(child, root));
}

function findEdges() {
  const edges = new Map();
  for (const part of parts) {
    const to = view.boxOf[part.id];
    for (let position = 0; position < part.inputs?.length; position++) {
      const input = part.inputs[position], from = view.boxOf[input];
      if (from === to || parts[input].parent.kind === "op") continue; // a parameter is inside its readers
      const again = to === part && part.inputs.indexOf(input) < position; // x * x has two edges
      const key = (from.id * parts.length + to.id) * 2 + again;
      if (!edges.has(key)) edges.set(key, { from, to });
    }
  }
  view.edges = [...edges.values()];
}

/** Open what it takes to see `part`, and return the groups that were closed. */
function openRound(part) {
  const opened = [], groups = holders(part).filter((group) => group.children);
  for (const group of [...groups, part]) if (group.kind === "turn") showTurn(group);
  for (const group of groups) {
    if (isWhole(group) && (part.kind === "parameter" || part.id === standIn(group).id || part.id === group.result)) break;
    if (!group.open) opened.push(Object.assign(group, { open: true }));
  }
  return opened;
}

/** Whether a closed group is one op to its user: a function, or a layer that is one call. */
const isWhole = (group) => !group.open && (group.kind === "function" || (group.layer && group.children.length === 1));

/** The layer or function that an op gives the result of, or else the op. */
const asWritten = (part) => holders(part).find((group) => group.result === resultOf(part).id && (group.kind === "function" || group.layer)) ?? part;

/** The op or function that a layer consists of, or else the part itself. */
function standIn(part) {
  while (part.kind === "module" && part.children.length === 1) part = part.children[0];
  return part;
}

/** Show another turn of a loop, opened as far as the present one is. */
function showTurn(turn) {
  const copy = (from, to) => {
    const ops = (group) => group.children.filter((child) => child.children && child.kind !== "leaves");
    const twins = ops(to);
    ops(from).forEach((group, i) => {
      if (twins[i]?.kind !== group.kind) return;
      twins[i].open = group.open;
      if (group.kind === "repeat") copy(group.children[group.turn], twins[i].children[twins[i].turn]);
      else copy(group, twins[i]);
    });
  };
  copy(turn.parent.children[turn.parent.turn], turn);
  turn.parent.turn = turn.number;
}
