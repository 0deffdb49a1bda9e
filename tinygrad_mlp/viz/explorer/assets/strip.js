// The strip beside the graph: the size of values and gradients by depth, on a log scale.

const strip = byId("strip");
const STRIP = { top: 58, bottom: 12, side: 10 };

const stageY = (i) => STRIP.top + ((strip.getBoundingClientRect().height - STRIP.top - STRIP.bottom) * i) / Math.max(data.stages.length - 1, 1);

/** The stage that holds the part with this id, or the nearest before it. */
const stageOf = (id) => data.stages.findLastIndex(([stage]) => stage <= id);

function paintStrip() {
  const { width, height } = strip.getBoundingClientRect(), stages = data.stages;
  const logs = stages.flatMap((stage) => stage.slice(1)).filter((size) => size > 0).map(Math.log10);
  const low = Math.floor(Math.min(...logs, 0)), high = Math.max(Math.ceil(Math.max(...logs, 0)), low + 1);
  const across = (log) => STRIP.side + ((width - 2 * STRIP.side) * (log - low)) / (high - low);
  const ys = stages.map((_, i) => stageY(i));
  strip.replaceChildren();
  draw("text", { x: 5, y: 15, class: "value" }, strip, "● value");
  draw("text", { x: 5, y: 29, class: "grad" }, strip, "● gradient");
  const stride = Math.ceil((high - low) / 8);
  for (let log = high; log >= low; log -= stride) draw("path", { class: "grid", d: `M${across(log)} ${STRIP.top - 8}V${height}` }, strip);
  draw("text", { x: 3, y: 45, class: "end" }, strip, low ? `1e${low}` : "1");
  draw("text", { x: width - 3, y: 45, class: "end", "text-anchor": "end" }, strip, high ? `1e${high}` : "1");
  ["value", "grad"].forEach((role, k) => {
    let path = "", isJoined = false;
    stages.forEach((stage, i) => {
      const size = stage[k + 1], x = size > 0 ? across(Math.log10(size)) : size === 0 ? 3 : width - 4 - 7 * k;
      if (size > 0) path += `${isJoined ? "L" : "M"}${x} ${ys[i]}`;
      isJoined = size > 0;
      // A log scale has no place for zero or NaN, so they go on its edges.
      const kind = size > 0 ? role : size === 0 ? `${role} zero` : "spoilt";
      if (size !== null && (!isJoined || stages.length <= 80)) draw("circle", { class: kind, cx: x, cy: ys[i], r: 2.5 }, strip);
    });
    draw("path", { class: role, d: path }, strip);
  });
  draw("path", { id: "cursor" }, strip);
  draw("title", { id: "reading" }, strip);
  Object.assign(strip, { ariaValueMin: 1, ariaValueMax: stages.length });
}

function stageWords(i) {
  const [id, value, gradient] = data.stages[i], words = (size) => (typeof size === "number" ? numeral(size) : (size ?? "none"));
  return `${titleOf(parts[id])}: rms ${words(value)}, gradient ${words(gradient)}`;
}

function markStage(part) {
  const i = part ? stageOf(resultOf(part).id) : -1;
  byId("cursor").setAttribute("d", i < 0 ? "" : `M0 ${stageY(i)}H${strip.getBoundingClientRect().width}`);
  Object.assign(strip, { ariaValueNow: Math.max(i, 0) + 1, ariaValueText: i < 0 ? "" : stageWords(i) });
}

function listenToStrip(go) {
  const clamped = (i) => Math.min(Math.max(i, 0), data.stages.length - 1);
  const under = (event) => clamped(Math.round((event.clientY - strip.getBoundingClientRect().top - STRIP.top) / (stageY(1) - STRIP.top)));
  const visit = (i) => go(parts[data.stages[i][0]]);
  strip.addEventListener("pointerdown", (event) => visit(under(event)));
  strip.addEventListener("pointermove", (event) => {
    byId("reading").textContent = stageWords(under(event));
    if (event.buttons) visit(under(event));
  });
  strip.addEventListener("keydown", (event) => {
    const by = { ArrowDown: 1, ArrowUp: -1, PageDown: 10, PageUp: -10 }[event.key];
    if (!by || event.shiftKey) return;
    event.preventDefault();
    event.stopPropagation();
    visit(strip.ariaValueText ? clamped(strip.ariaValueNow - 1 + by) : 0);
  });
}
