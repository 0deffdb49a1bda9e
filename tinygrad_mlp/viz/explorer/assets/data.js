// The page's data, and small tools. A user's text only ever becomes a text node, never markup.

const byId = (id) => document.getElementById(id);
let data, parts, arrays, elements, root;

/** Unpack what page.py wrote, and link the parts to each other. */
async function load() {
  const text = atob(byId("data").textContent), packed = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) packed[i] = text.charCodeAt(i);
  const stream = new Blob([packed]).stream().pipeThrough(new DecompressionStream("deflate"));
  const bytes = new Uint8Array(await new Response(stream).arrayBuffer()), end = bytes.indexOf(10);
  data = JSON.parse(new TextDecoder().decode(bytes.subarray(0, end)));
  elements = bytes.subarray(end + 1);
  ({ parts, arrays } = data);
  root = parts[0];
  parts.forEach((part, id) => {
    part.id = id;
    part.parent = parts[part.parent];
    if (!id || part.result !== undefined) part.children = [];
    part.parent?.children?.push(part);
    if (part.kind === "repeat") part.turn = 0;
    if (part.kind === "turn") part.number = part.parent.children.length - 1;
  });
}

const resultOf = (part) => parts[part.result] ?? part;

/** The groups that hold `part`, outermost first. A module's parameter lies in its first reader. */
function holders(part) {
  const found = [];
  while ((part = part.parent) && part !== root) found.unshift(part);
  return found;
}

function titleOf(part) {
  if (part.kind === "turn") return `turn ${counted(part.number + 1)} of ${counted(part.parent.children.length)}`;
  if (part.kind !== "constant") return part.title;
  return [part.name, arrays[part.value]?.brief].filter(Boolean).join(" = ") || part.title;
}

const counted = (n) => n.toLocaleString("en");

/** Four significant digits, as the engine's summaries have. */
function numeral(x, type = "float64") {
  if (type === "bool") return x ? "True" : "False";
  if (!type.startsWith("float")) return String(x);
  if (!Number.isFinite(x)) return Number.isNaN(x) ? "NaN" : x > 0 ? "inf" : "-inf";
  const [digits, exponent] = x.toExponential(3).split("e").map(Number);
  if (exponent >= -4 && exponent < 4) return String(Number(x.toPrecision(4)));
  return `${digits}e${exponent < 0 ? "-" : "+"}${String(Math.abs(exponent)).padStart(2, "0")}`;
}

const TYPED_ARRAYS = {
  float32: Float32Array, float64: Float64Array, bool: Uint8Array,
  int8: Int8Array, int16: Int16Array, int32: Int32Array, int64: BigInt64Array,
  uint8: Uint8Array, uint16: Uint16Array, uint32: Uint32Array, uint64: BigUint64Array,
};
const sizeOf = (shape) => shape.reduce((a, b) => a * b, 1);

/** The elements that the page holds of an array, flat, or undefined. */
function valuesOf(array) {
  if (array?.start === undefined) return undefined;
  const Typed = TYPED_ARRAYS[array.type], length = sizeOf(array.held ?? array.shape) * Typed.BYTES_PER_ELEMENT;
  return new Typed(elements.slice(array.start, array.start + length).buffer);
}

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children.filter((child) => child || child === 0));
  return made;
}

function button(className, action, ...children) {
  const made = element("button", className, ...children);
  made.addEventListener("click", action);
  return made;
}

function draw(tag, attributes, parent, text = "") {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const name in attributes) made.setAttribute(name, attributes[name]);
  made.textContent = text;
  return parent.appendChild(made);
}
