// The side panel: the findings, one node's values, or one step of either pass.

const link = (part, words = titleOf(asWritten(part))) => button("link", () => select(part), words);
const MOST_LISTED = 12;

function sourceLine(site) {
  const [where, line] = data.sites[site] ?? [];
  return [where && element("h3", "where", where), line && element("pre", "line", line)];
}

function remarkView(remark, inFull = true) {
  const part = parts[remark.part], [head, ...rows] = inFull ? remark.table : [];
  const row = ([cells, id], tag) => element("tr", cells.includes("wrong") ? "alarm" : "", ...cells.map((words, i) =>
    element(tag, "", !i && parts[id] ? link(parts[id], words) : words)));
  return element(
    "section", remark.isFault ? "remark fault" : "remark",
    element("h2", "", remark.title),
    ...remark.details.map((detail) => element("p", "", detail)),
    ...sourceLine(remark.site),
    head && element("div", "table variables", element("table", "", row(head, "th"), ...rows.map((cells) => row(cells, "td")))),
    part && inFull && button("go", () => select(part), `Go to ${titleOf(asWritten(part))}`),
  );
}

function welcomeView() {
  const keys = [
    ["→ ←", "next and previous step"], ["↓ ↑", "next and previous box"], ["Enter", "open the box"],
    ["Backspace", "close what it is in"], ["Shift + arrows", "pan"], ["+ − F", "zoom, and fit"],
    ["/", "search"], ["N", "next finding"], ["Home", "overview"],
  ];
  return [
    ...data.remarks.map((remark) => remarkView(remark)),
    !data.remarks.length && element("h2", "", "Compute graph"),
    ...data.notes.map((note) => element("p", "note", element("b", "", note))),
    data.shades && element("p", "note", `Boxes darken with the size of their gradient, from 1e${data.shades[0]} to 1e${data.shades[1]}.`),
    element("p", "", "Forward and Backward step through the two passes. Click a box for its values, gradient and source line, and its ⊞ title to open it."),
    element("dl", "keys muted", ...keys.flatMap(([key, effect]) => [element("dt", "", key), element("dd", "", effect)])),
  ];
}

function heading(part) {
  const result = resultOf(part), call = standIn(part), groups = holders(part).filter((group) => group.kind !== "stretch" && group.kind !== "turn");
  const named = holders(part).find((group) => group.layer && standIn(group) === part) ?? part;
  const loop = part.kind === "turns" ? part.parent : [...holders(part), part].findLast((group) => group.kind === "repeat" && group.open);
  const opener = part.children && part.kind !== "turn" && button("toggle", () => toggle(part), part.open ? "Close" : "Open");
  return [
    element("nav", "muted", ...groups.filter((group) => group !== named).flatMap((group) => [link(group, group.name ?? group.label), " › "])),
    element("h2", "", titleOf(named)),
    element("p", "muted", [result.shape, call.settings].filter(Boolean).join(" · "), " ", opener),
    loop && turnPicker(loop),
    result.flag && element("p", "alarm", result.flag),
    ...sourceLine(call.site ?? result.site),
  ];
}

function turnPicker(loop) {
  const picker = Object.assign(element("input", ""), { id: "turn", type: "number", min: 1, max: loop.children.length, value: loop.turn + 1 });
  picker.addEventListener("change", () => {
    select(loop.children[Math.min(Math.max(Math.floor(picker.value) || 1, 1), loop.children.length) - 1]);
    byId("turn").focus();
  });
  return element("p", "pickers", element("label", "", "Turn ", picker, ` of ${counted(loop.children.length)}`));
}

const absence = (part, otherwise) => (part.omitted ? "Not in this page. Name the tensor with .named() to have it." : otherwise);
const valueView = (part, inFull) => arrayView(part.value, "value", { absent: absence(part, "not kept"), inFull, isSpoilt: part.spoilt });

function forwardEquation(call) {
  const formula = data.formulas[call.formulas]?.forward, slots = formula && slotsOf(call);
  return formula && equation(symbol(slots[-1].symbol), "=", formula, slots, undefined, resultOf(call).value);
}

function listing(title, ids) {
  const items = ids.slice(0, MOST_LISTED).map((id) => element("li", "", link(parts[id]), " ", element("span", "muted", arrays[parts[id].value]?.brief)));
  if (ids.length > MOST_LISTED) items.push(element("li", "muted", `and ${counted(ids.length - MOST_LISTED)} more`));
  return ids.length ? [element("h3", "", title), element("ul", "", ...items)] : [];
}

function nodeView(part) {
  const result = resultOf(part), call = standIn(part), first = parts[part.firstResult];
  const remarks = data.remarks.filter((remark) => remark.part === part.id || remark.part === result.id);
  const operands = call.slots?.map(([id]) => id) ?? call.inputs ?? [], held = parametersOf(part);
  const needsGradient = result.kind === "op" || result.kind === "parameter";
  const gradientView = (of) => arrayView(of.grad, "grad", { absent: absence(of, needsGradient ? "not computed" : "not needed"), inFull: true, isSpoilt: of.spoiltGrad });
  const top = [...remarks.map((remark) => remarkView(remark, false)), ...heading(part)];
  if (!result.shape) return top;
  const [step] = result.flag ? stepsOf(call) : [];
  return [
    ...top,
    forwardEquation(call),
    ...listing("Reads", [...new Set(operands)].filter((id) => !held.includes(id) && parts[id].kind !== "constant")),
    ...listing(held.length > 3 ? `${part.holds ?? "Parameters"}, among them` : "Parameters", held),
    element("h3", "", first ? "Last value" : "Value"), valueView(result, true),
    element("h3", "", first ? "Its gradient" : "Gradient"), gradientView(result),
    ...(first ? [element("h3", "", "Gradient of the first"), gradientView(first)] : []),
    ...(step ? sharesView(call, step) : []),
  ];
}

function sharesView(call, [, incoming, shares]) {
  const formulas = data.formulas[call.formulas], slots = call.slots && slotsOf(call);
  const sections = shares.slice(0, MOST_LISTED).map(([id, part, total]) => {
    const source = parts[id], slot = slots.findIndex((filled) => filled.part === source), rule = formulas?.rules[slot];
    const isShared = data.readers[id] > 1;
    return element(
      "section", "share",
      element("p", "", "To ", Object.assign(link(source), { className: "link target" })),
      rule && equation(partial(slots[slot].symbol), isShared ? "+=" : "=", rule, slots, incoming, part),
      element("h3", "", "It receives"), arrayView(part, "part", { isSpoilt: source.spoiltGrad }),
      isShared && element("h3", "", "Its total so far"), isShared && arrayView(total, "total", { isSpoilt: source.spoiltGrad }),
    );
  });
  const lacksRules = call.children && !shares.some(([id]) => formulas?.rules[slots.findIndex((filled) => filled.part.id === id)]);
  return [
    formulas?.source && element("h3", "", "Its rule, as written"), formulas?.source && element("pre", "source", formulas.source),
    lacksRules && element("p", "muted", "This function has several ops. Open it to step through their rules."),
    ...sections,
    shares.length > MOST_LISTED && element("p", "muted", `And ${counted(shares.length - MOST_LISTED)} more operands.`),
  ];
}

/** What the symbols stand for that are not the user's own names. */
function legend(call) {
  const made = call.slots && data.formulas[call.formulas] ? slotsOf(call) : [];
  const unnamed = made.filter(({ part, symbol }) => symbol !== part.name && part.kind !== "constant");
  return element("p", "legend muted", ...unnamed.flatMap(({ part, symbol, isPortion }) =>
    [element("span", "", element("i", "", symbol), part === resultOf(call) ? ": this result" : isPortion ? ": made from " : ": ", part !== resultOf(call) && link(part)), " "]));
}

function forwardView(call) {
  return [...heading(call), forwardEquation(call), legend(call), element("h3", "", "Value"), valueView(resultOf(call), false)];
}

function backwardView(call, step) {
  const [, incoming, , problem] = step, result = resultOf(call), isLeaf = result.kind !== "op";
  const isSeeded = result.output && !result.shape.startsWith("scalar") && step === data.steps[0];
  const formula = forwardEquation(call)?.firstChild;
  return [
    ...heading(call),
    formula && element("div", "reminder", formula), legend(call),
    element("h3", "", isLeaf ? "A leaf. This total is what the pass adds to .grad" : "Incoming gradient"),
    arrayView(incoming, "incoming", { absent: absence(result, ""), isSpoilt: result.spoiltGrad }),
    isSeeded && element("p", "muted", "The output is not a scalar. L is its sum, weighted by this gradient."),
    problem && element("p", "alarm", `The pass stops here. ${problem}`),
    ...sharesView(call, step),
  ];
}
