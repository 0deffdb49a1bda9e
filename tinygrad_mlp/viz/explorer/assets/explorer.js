// What the reader does: stepping, selecting, searching, opening and closing.
//
// Time runs over both passes. It is negative in the forward pass, 0 in the overview, where that
// pass is complete, and from 1 up in the backward pass.

const state = { time: 0, selected: null, matches: [], match: -1, remark: -1, borrowed: [], overview: [] };
const MOST_BOXES = 600;
let ops, stepOf, totals, outline;

function index() {
  ops = parts.filter((part) => part.kind === "op");
  ops.forEach((op, i) => (op.time = i - ops.length));
  stepOf = new Map([...data.steps, ...data.calls].map((step) => [step[0], step]));
  totals = new Map(); // for each part, its gradient from each time on
  data.steps.forEach(([id, incoming, shares], i) => {
    for (const [source, total] of [...shares.map(([source, , total]) => [source, total]), [id, incoming]]) {
      if (!totals.has(source)) totals.set(source, []);
      totals.get(source).push([i + 1, total]);
    }
  });
  data.readers = new Uint32Array(parts.length);
  for (const [, , shares] of data.steps) for (const [source] of shares) data.readers[source]++;
  data.loss = lossOf();
  data.marked = parts.filter((part) => part.spoilt || part.output || part.flag);
}

const stepsOf = (call) => (stepOf.has(call.id) ? [stepOf.get(call.id)] : []);
const vertexAt = (time) => (time < 0 ? ops[ops.length + time] : parts[data.steps[time - 1]?.[0]]);

/** The op or leaf of a time, or the closed function that it is part of. */
function callAt(time) {
  const vertex = vertexAt(time), outermost = vertex?.kind === "op" && holders(vertex).find((group) => group.kind === "function");
  return outermost && !outermost.open ? outermost : vertex;
}

/** What is known at this time. */
function momentNow() {
  const { time } = state, call = callAt(time), isForward = time < 0;
  const totalOf = (part) => totals.get(part.id)?.findLast(([from]) => from <= time);
  const sources = !call ? [] : isForward ? (call.slots?.map(([id]) => id) ?? call.inputs ?? []) : stepsOf(call).flatMap((step) => step[2].map(([id]) => id));
  return {
    call, isForward,
    sources: new Set(sources.map((id) => view.boxOf[id])),
    gradientOf: (part) => (time ? totalOf(part)?.[1] : part.grad),
    isWaiting: (box) => (isForward ? resultOf(box).time > time : time > 0 && !totalOf(resultOf(box))),
  };
}

function paint() {
  const { time, selected } = state, moment = momentNow(), boxes = (list) => new Set(list.filter(Boolean).map(boxOf));
  paintGraph(moment, { match: boxes(state.matches), selected: boxes([selected]), current: boxes([moment.call]) });
  markStage(selected ?? moment.call);
  const panel = byId("panel"), hadFocus = panel.contains(document.activeElement);
  const content = selected ? nodeView(selected) : !time ? welcomeView() : time < 0 ? forwardView(moment.call) : backwardView(moment.call, stepsOf(moment.call)[0]);
  panel.replaceChildren(...content.filter(Boolean));
  panel.scrollTop = 0;
  if (hadFocus) panel.focus();
  const [pass, done, all] = time < 0 ? ["forward", ops.length + time + 1, ops.length] : ["backward", time, data.steps.length];
  byId("counter").textContent = time ? `${pass} ${counted(done)} of ${counted(all)}` : "";
  byId("slider").value = time;
  // A disabled button would lose the keyboard's focus.
  byId("previous").ariaDisabled = time === -ops.length;
  byId("next").ariaDisabled = time === data.steps.length;
}

/** Lay the graph out again if other groups are open now, and draw it. */
function refresh() {
  let now = "";
  const note = (group) => {
    if (!group.open && group !== root) return;
    now += ` ${group.id}:${group.turn ?? ""}`;
    for (const child of group.kind === "repeat" ? [group.children[group.turn]] : group.children) if (child.children) note(child);
  };
  note(root);
  if (now !== outline) arrange();
  outline = now;
  paint();
}

/** Open the groups round `part`, and bring it into sight. They close again when we move on. */
function reveal(part) {
  for (const group of state.borrowed) group.open = false;
  state.borrowed = part ? openRound(part) : [];
  refresh();
  if (part) lookAt(boxOf(part));
}

function select(part) {
  state.selected = part;
  reveal(part);
}

/** Select what is on show already, and leave it open. */
function choose(box) {
  Object.assign(state, { selected: box ?? null, borrowed: [] });
  paint();
}

function toggle(group) {
  if (group.kind === "turns") return select(group.nearest);
  openRound(group);
  group.open = !group.open;
  if (group.layer && standIn(group).children) standIn(group).open = group.open;
  Object.assign(state, { borrowed: [], selected: state.time && group.open ? null : group });
  if (group.open && state.time && holders(vertexAt(state.time)).includes(group)) state.time = firstTimeOf(group);
  refresh();
  lookAt(boxOf(group));
}

function firstTimeOf(group) {
  let time = state.time;
  while (time - 1 && vertexAt(time - 1) && holders(vertexAt(time - 1)).includes(group)) time--;
  return group.kind === "function" ? time : state.time;
}

function goTo(time) {
  time = Math.min(Math.max(time, -ops.length), data.steps.length);
  while (time && callAt(time + 1) === callAt(time)) time++; // a closed function is one step
  Object.assign(state, { time, selected: null });
  reveal(callAt(time));
  if (!time) fit(0.4);
}

function stepBack() {
  let time = state.time - 1;
  while (time && state.time && callAt(time) === callAt(state.time)) time--;
  if (time >= -ops.length) goTo(time);
}

/** Go back to the overview. On a small screen, close the boxes that it can best spare. */
function showOverview() {
  for (const [group, open] of state.overview) Object.assign(group, { open }, group.kind === "repeat" && { turn: 0 });
  Object.assign(state, { time: 0, selected: null, borrowed: [], remark: -1 });
  const openings = data.openings.map((ids) => ids.map((id) => parts[id])), close = (groups) => groups.forEach((group) => (group.open = false));
  for (findBoxes(); view.boxes.length > MOST_BOXES && openings.length; findBoxes()) openings.splice(-Math.ceil(openings.length / 8)).forEach(close);
  for (arrange(); data.fitsScreen && zoomToFit() < READABLE && view.boxes.length > 8 && openings.length > 1; arrange()) close(openings.pop());
  outline = undefined;
  const first = parts[data.remarks.find((remark) => remark.isFault)?.part];
  if (first?.flag) state.borrowed = openRound(first);
  refresh();
  fit(0.4);
  if (first?.flag) lookAt(boxOf(first));
}

function openOneLevel() {
  const closed = view.boxes.filter((box) => box.children), wrapped = closed.filter((box) => !isWhole(box));
  if (view.boxes.length < MOST_BOXES) for (const group of wrapped.length ? wrapped : closed) group.open = true;
  afterOpeningAll();
}

function closeAll() {
  for (const part of parts) if (FRAMED.has(part.kind)) part.open = false;
  afterOpeningAll();
}

function afterOpeningAll() {
  Object.assign(state, { borrowed: [], selected: null });
  refresh();
  fit(0.4);
}

function search(advance) {
  const query = byId("search").value.trim().toLowerCase(), isWanted = (part) => part !== root && part.kind !== "stretch" && part.kind !== "turn";
  if (!advance) {
    const texts = (part) => [part.name, part.children && part.kind !== "module" && part.kind !== "pass" && part.kind !== "function" ? "" : titleOf(part)];
    const found = query ? parts.filter((part) => isWanted(part) && texts(part).some((text) => text?.toLowerCase().includes(query))) : [];
    const isExact = (part) => part.name?.toLowerCase() === query;
    state.matches = [...found.filter(isExact), ...found.filter((part) => !isExact(part))];
  }
  const count = state.matches.length;
  state.match = advance && count ? (state.match + advance + count) % count : 0;
  byId("matches").textContent = !query ? "" : count ? `${counted(state.match + 1)} of ${counted(count)}` : "no match";
  count ? select(state.matches[state.match]) : paint();
}

function moveSelection(by) {
  const boxes = view.boxes.toSorted((a, b) => a.top - b.top || a.left - b.left);
  const now = state.selected && boxOf(state.selected), at = now?.shown ? boxes.findIndex((box) => box.top > now.top) - (by > 0) : boxes.indexOf(now);
  const box = boxes[at < 0 && !now ? (by > 0 ? 0 : boxes.length - 1) : Math.min(Math.max(at + by, 0), boxes.length - 1)];
  choose(box);
  lookAt(box);
}

function closeRoundSelection() {
  const part = state.selected ?? callAt(state.time);
  const group = part && (part.shown && part.open ? part : holders(part).findLast((outer) => outer.open && outer.kind !== "turn" && outer.kind !== "stretch"));
  if (group) toggle(group);
}

function nextRemark() {
  const placed = data.remarks.filter((remark) => parts[remark.part]);
  if (placed.length) select(parts[placed[(state.remark = (state.remark + 1) % placed.length)].part]);
}

function listen() {
  const actions = {
    next: () => goTo(state.time + 1),
    previous: stepBack,
    reset: showOverview,
    forward: () => goTo(-ops.length),
    backward: () => goTo(1),
    "open-all": openOneLevel,
    "close-all": closeAll,
    "zoom-in": () => zoomBy(1.25),
    "zoom-out": () => zoomBy(0.8),
    fit: () => fit(),
  };
  for (const id in actions) byId(id).addEventListener("click", actions[id]);
  const open = () => (state.selected?.children || state.selected?.kind === "turns") && state.selected.kind !== "turn" && toggle(state.selected);
  const keys = {
    ArrowRight: actions.next, ArrowLeft: actions.previous, Home: actions.reset, End: () => goTo(data.steps.length),
    ArrowDown: () => moveSelection(1), ArrowUp: () => moveSelection(-1), Enter: open, Backspace: closeRoundSelection,
    Escape: () => choose(null), "+": actions["zoom-in"], "=": actions["zoom-in"], "-": actions["zoom-out"],
    f: actions.fit, o: openOneLevel, c: closeAll, n: nextRemark, "/": () => byId("search").select(),
  };
  const pans = { ArrowLeft: [1, 0], ArrowRight: [-1, 0], ArrowUp: [0, 1], ArrowDown: [0, -1] };

  function actionFor({ key, target, shiftKey }) {
    if (target === byId("search")) return { Enter: () => search(shiftKey ? -1 : 1), Escape: () => canvas.focus() }[key];
    if (target === byId("slider")) return { ArrowRight: actions.next, ArrowLeft: actions.previous }[key];
    // Fields, buttons and what scrolls keep the keys that they have a use for.
    if (target.matches("input") || (key === "Enter" && target.matches("button, summary"))) return undefined;
    if (target.matches(".table") && key in pans) return undefined;
    if (byId("panel").contains(target) && (key === "ArrowUp" || key === "ArrowDown")) return undefined;
    if (shiftKey && key in pans) return () => look(camera.x + 80 * pans[key][0], camera.y + 80 * pans[key][1]);
    if (key === "ArrowUp" || key === "ArrowDown") canvas.focus();
    return keys[key.length === 1 ? key.toLowerCase() : key];
  }
  document.addEventListener("keydown", (event) => {
    const action = !(event.ctrlKey || event.metaKey || event.altKey) && actionFor(event);
    if (!action) return;
    event.preventDefault();
    if (event.key === "/") byId("search").focus();
    action();
  });
  byId("search").addEventListener("input", () => search(0));
  Object.assign(byId("slider"), { min: -ops.length, max: data.steps.length });
  byId("slider").addEventListener("input", (event) => goTo(Number(event.target.value)));
  listenToPointers((box, onTitle) => (onTitle && (box.shown || opensOnClick(box)) ? toggle(box) : choose(box)));
  if (data.stages.length) listenToStrip(select);

  // A notebook may give the page its size only later.
  let size = canvasSize();
  new ResizeObserver(() => {
    const before = size, focus = state.selected ?? callAt(state.time);
    size = canvasSize();
    if (size.width === before.width && size.height === before.height) return;
    paintStrip();
    if (!before.width || !before.height) return showOverview();
    markStage(focus);
    focus ? lookAt(boxOf(focus)) : fit(0.4);
  }).observe(canvas);
}

async function start() {
  byId("fallback").hidden = true;
  await load();
  index();
  state.overview = parts.filter((part) => part.children).map((group) => [group, Boolean(group.open)]);
  byId("explorer").hidden = false;
  paintStrip();
  showOverview();
  listen();
  document.body.dataset.ready = true;
}

start().catch((error) => {
  byId("excuse").textContent = `This browser could not start the explorer (${error}). Here is the graph as text.`;
  [byId("explorer").hidden, byId("fallback").hidden] = [true, false];
  throw error;
});
