// The graph on the screen: drawing it, and moving the camera over it.

const canvas = byId("canvas"), scene = byId("scene");
const camera = { x: 0, y: 0, zoom: 1 };
const READABLE = 0.7, LINE = 15;
const FONTS = { title: "bold 14px", flag: "bold 12px" };

const rulers = {}; // one for each font, as changing a ruler's font is slow
function measure(text, role) {
  const font = `${FONTS[role] ?? "12px"} Helvetica, Arial, sans-serif`;
  rulers[font] ??= Object.assign(document.createElement("canvas").getContext("2d"), { font });
  return rulers[font].measureText(text).width;
}

/** The brief of an array, or for many turns how it goes from the first to the last. */
function briefOf(box, arrayOf) {
  const briefs = [parts[box.firstResult], resultOf(box)].filter(Boolean).map((part) => arrays[arrayOf(part)]?.brief);
  return briefs.every(Boolean) ? briefs.join(" … ") : briefs.at(-1);
}

const parametersOf = (box) => box.parameters ?? [...new Set(box.inputs)].filter((id) => parts[id].parent.kind === "op");
const opensOnClick = (box) => box.kind === "turns" || (box.children && !(isWhole(box) && stopOf(box) - box.id < 40));
const frameTitle = (frame) => `⊟ ${frame.kind === "repeat" ? `×${counted(frame.children.length)} · ${titleOf(frame.children[frame.turn])}` : frame.title}`;

/** The lines of a box, each a list of [role, text]. */
function linesOf(box, gradientOf, hasValue = true) {
  const result = resultOf(box), title = ["title", (opensOnClick(box) ? "⊞ " : "") + titleOf(box)];
  const flags = (view.flags.get(box) ?? []).map((flag) => [["flag", flag]]);
  if (!result.shape || box.kind === "constant") return [[title], ...flags];
  const value = box.firstResult === undefined && (briefOf(box, (part) => part.value) ?? (result.omitted ? "" : "not kept"));
  const gradient = briefOf(box, gradientOf);
  const numbers = [
    hasValue && value && [result.spoilt ? "value spoilt" : "value", value],
    gradient && [result.spoiltGrad ? "grad spoilt" : "grad", `${value ? "  " : ""}grad ${gradient}`],
  ];
  const held = parametersOf(box).map((id) => `${parts[id].name.split(".").at(-1)} ${parts[id].shape.split(" ")[0]}`);
  const holds = held.length > 2 || box.kind === "pass" || box.kind === "repeat" ? (box.holds ?? held.join(", ")) : held.join(", ");
  return [[title, ["shape", `  ${result.shape.replace(" float32", "")}`]], numbers.filter(Boolean), ...(holds ? [[["holds", holds]]] : []), ...flags];
}

/** Work out the view and its layout, after groups have been opened or closed. */
function arrange() {
  findBoxes();
  findEdges();
  Object.assign(view, { flags: new Map(), spoilt: new Set(), outputs: new Set() });
  for (const part of data.marked) {
    const box = view.boxOf[part.id];
    if (part.spoilt) view.spoilt.add(box);
    if (part.output) view.outputs.add(box);
    if (part.flag && !view.flags.has(box)) view.flags.set(box, [box === part ? part.flag : `${part.flag}: ${(part.label === part.kind && part.name) || part.label}`]);
  }
  for (const frame of view.frames) frame.titleWidth = measure(frameTitle(frame), "flag") + 14;
  for (const box of view.boxes) {
    const lines = linesOf(box, (part) => part.grad);
    box.width = 20 + Math.max(...lines.map((line) => line.reduce((sum, [role, text]) => sum + measure(text, role), 0)));
    box.height = 7 + LINE * lines.length;
  }
  layOutView();
}

/** The colours of a box for the size of its gradient, at both ends if it has two. */
function shadeOf(box, defs) {
  const [low, high] = data.shades, last = data.ramp.length - 1;
  const colors = [parts[box.firstResult], resultOf(box)].filter((part) => part?.size !== undefined).map((part) => {
    const at = last * Math.min(Math.max((Math.log10(part.size) - low) / (high - low), 0), 1), i = Math.min(Math.floor(at), last - 1);
    return `rgb(${data.ramp[i].map((c, k) => Math.round(c + (data.ramp[i + 1][k] - c) * (at - i)))})`;
  });
  if (colors.length < 2) return colors[0];
  const ramp = draw("linearGradient", { id: `shade${box.id}` }, defs);
  colors.forEach((color, i) => draw("stop", { offset: i, "stop-color": color }, ramp));
  return `url(#shade${box.id})`;
}

/** Draw the view. `moment` tells what is known at this step, and `marks` has sets of boxes by class. */
function paintGraph(moment, marks) {
  marks = { ...marks, origin: view.flags, spread: view.spoilt, output: view.outputs };
  scene.replaceChildren();
  const [frames, lines, nodes] = [0, 1, 2].map(() => draw("g", {}, scene));
  const place = (box, classes, parent) => {
    classes.push(box.kind, ...Object.keys(marks).filter((mark) => marks[mark].has(box)));
    const group = draw("g", { class: classes.join(" "), "data-id": box.id, transform: `translate(${box.left} ${box.top})` }, parent);
    group.box = box;
    return [group, draw("rect", { width: box.width, height: box.height, rx: box.kind === "parameter" ? 0 : 8 }, group)];
  };
  for (const frame of view.frames) draw("text", { class: "title", x: 8, y: 16 }, place(frame, ["frame"], frames)[0], frameTitle(frame));
  for (const box of view.boxes) {
    const shade = data.shades && !view.flags.has(box) && shadeOf(box, frames);
    const isWaiting = moment.isWaiting(box), classes = ["node", isWaiting && "waiting", shade && "shaded", isWhole(box) && "whole"];
    const [group, rectangle] = place(box, classes.filter(Boolean), nodes);
    if (shade) rectangle.style.fill = shade;
    linesOf(box, moment.gradientOf, !(isWaiting && moment.isForward)).forEach((line, i) => {
      const role = line[0]?.[0];
      if (role === "flag" || role === "holds") draw("rect", { class: `${role}-band`, x: 5, y: 4 + LINE * i, width: box.width - 10, height: LINE - 1, rx: 3 }, group);
      const text = draw("text", { x: box.width / 2, y: LINE * (i + 1) }, group);
      for (const [role, words] of line) draw("tspan", { class: role }, text, words);
    });
  }
  const start = (edge) => edge.via.at(-1)?.left ?? edge.from.left + edge.from.width / 2;
  for (const arriving of Map.groupBy(view.edges, (edge) => edge.to).values()) {
    arriving.sort((a, b) => start(a) - start(b)).forEach((edge, i) => {
      const flow = marks.current.has(edge.to) && moment.sources.has(edge.from) ? (moment.isForward ? " feeding" : " flowing") : "";
      const ends = { "data-from": edge.from.id, "data-to": edge.to.id };
      draw("path", { class: `edge${flow}`, d: route(edge, (i + 1) / (arriving.length + 1)), ...ends }, lines);
    });
  }
}

// The camera

const canvasSize = () => canvas.getBoundingClientRect();
const zoomToFit = () => Math.min(canvasSize().width / root.width, canvasSize().height / root.height, 1.2);

/** Move the camera, but never so far that the graph is out of sight. */
function look(x, y, zoom = camera.zoom) {
  const { width, height } = canvasSize(), within = (place, extent, room) => Math.min(Math.max(place, 60 - extent * zoom), room - 60);
  Object.assign(camera, { x: within(x, root.width, width), y: within(y, root.height, height), zoom });
  scene.setAttribute("transform", `translate(${camera.x} ${camera.y}) scale(${zoom})`);
}

function zoomBy(factor, x = canvasSize().width / 2, y = canvasSize().height / 2) {
  const zoom = Math.min(Math.max(camera.zoom * factor, Math.min(zoomToFit(), 0.2)), 4), ratio = zoom / camera.zoom;
  look(x - (x - camera.x) * ratio, y - (y - camera.y) * ratio, zoom);
}

/** Show the whole graph, or its top if the whole would be smaller than `least`. */
function fit(least = 0) {
  const { width, height } = canvasSize(), zoom = Math.max(zoomToFit(), least);
  look((width - root.width * zoom) / 2, Math.max((height - root.height * zoom) / 2, 0), zoom);
}

/** Bring a box into sight, and as much of the graph with it as is readable. */
function lookAt(box) {
  if (zoomToFit() >= READABLE && camera.zoom <= 1.2) return fit();
  const { width, height } = canvasSize(), zoom = Math.min(Math.max(camera.zoom, READABLE + 0.1), Math.max(width / (box.width + 20), 0.5));
  const shift = (now, start, extent, whole, room) => {
    [start, extent, whole] = [start, Math.min(extent, room / zoom / 2), whole].map((length) => length * zoom);
    if (whole <= room) return (room - whole) / 2;
    const margin = Math.min(70, room / 5), isInSight = zoom === camera.zoom && now + start >= margin && now + start + extent <= room - margin;
    return Math.min(Math.max(isInSight ? now : (room - extent) / 2 - start, room - whole), 0);
  };
  const across = shift(camera.x, box.left + Math.max(0, box.width - width / zoom / 2) / 2, box.width, root.width, width);
  look(across, shift(camera.y, box.top, box.height, root.height, height), zoom);
}

/** One finger or the mouse drags, two fingers pinch, and the wheel zooms. */
function listenToPointers(onClick) {
  const pointers = new Map();
  let press = null;
  const middle = () => {
    const [a, b = a] = pointers.values(), { left, top } = canvasSize();
    return { x: (a.x + b.x) / 2 - left, y: (a.y + b.y) / 2 - top, apart: Math.hypot(a.x - b.x, a.y - b.y) };
  };
  canvas.addEventListener("pointerdown", (event) => {
    pointers.set(event.pointerId, { x: event.clientX, y: event.clientY });
    press = pointers.size === 1 ? { target: event.target, x: event.clientX, y: event.clientY } : null;
    canvas.setPointerCapture(event.pointerId);
  });
  canvas.addEventListener("pointermove", (event) => {
    if (!pointers.has(event.pointerId)) return;
    if (press && Math.hypot(event.clientX - press.x, event.clientY - press.y) < 6) return;
    const before = middle();
    pointers.set(event.pointerId, { x: event.clientX, y: event.clientY });
    const after = middle();
    press = null;
    look(camera.x + after.x - before.x, camera.y + after.y - before.y);
    if (before.apart && after.apart) zoomBy(after.apart / before.apart, after.x, after.y);
  });
  canvas.addEventListener("pointercancel", (event) => pointers.delete(event.pointerId));
  canvas.addEventListener("pointerup", (event) => {
    pointers.delete(event.pointerId);
    if (press) onClick(press.target.closest("[data-id]")?.box, press.target.classList.contains("title"));
    press = null;
  });
  canvas.addEventListener("wheel", (event) => {
    event.preventDefault();
    const { left, top } = canvasSize();
    zoomBy(Math.exp(-event.deltaY / (event.deltaMode ? 15 : 500)), event.clientX - left, event.clientY - top);
  }, { passive: false });
}
