// Formulas: the MathML of mathml.py, with its slots filled by the user's names or by numbers.

function mathml(tag, ...children) {
  const [name, className] = tag.split("."), made = document.createElementNS("http://www.w3.org/1998/Math/MathML", name);
  if (className) made.setAttribute("class", className);
  made.append(...children);
  return made;
}

const inParentheses = (inner, needed) => (needed ? mathml("mrow.parentheses", inner) : inner);
const isCompound = (words) => /[ ]|^-/.test(words.replace(/\[.*?\]|\(.*?\)/g, ""));
const lossOf = () => {
  const outputs = parts.filter((part) => part.output && part.grad !== undefined);
  return outputs.length === 1 && outputs[0].shape.startsWith("scalar") ? outputs[0] : undefined;
};

/** What a formula calls a value: its name, or else its expression if that is short, or else its op. */
function symbolOf(part, isResult) {
  if (part.name) return part.parent.kind === "op" ? part.name.split(".").at(-1) : part.name;
  if (part === data.loss) return "L";
  if (part.kind === "constant") return arrays[part.value]?.brief ?? "c";
  const call = asWritten(part);
  if (call.kind === "module") return call.name ? `out[${call.name}]` : "out";
  if (call.code?.length <= 16 && !/\w\(/.test(call.code) && !isResult) return call.code;
  return isResult ? "out" : call.label;
}

/** The symbol, value and gradient in each slot of an op or function. The result is in slot -1. */
function slotsOf(call) {
  const taken = new Map(), result = resultOf(call);
  const filled = [...call.slots, [result.id]].map(([id, portion, seen]) => {
    const part = parts[id], words = portion ?? symbolOf(part, part === result);
    const primes = part.kind === "constant" ? 0 : (taken.get(words) ?? 0);
    taken.set(words, primes + 1);
    return { part, isPortion: Boolean(portion), symbol: words + "′".repeat(primes), value: portion ? seen : part.value };
  });
  return Object.assign(filled, { [-1]: filled.at(-1) });
}

function symbol(words, needsParentheses) {
  const [, stem, below] = words.match(/^(\p{L}+)_?(\d+)$/u) ?? words.match(/^(\p{L})_(\p{L}{1,3})$/u) ?? words.match(/^(out)\[(.*)\]$/) ?? [];
  if (stem) return mathml("msub", mathml("mi", stem), mathml("mi", below));
  return inParentheses(mathml(/^-?[\d.]+(e.*)?$/.test(words) ? "mn" : "mi", words), needsParentheses && isCompound(words));
}

function partial(words) {
  const of = (name) => mathml("mrow", mathml("mi", "∂"), symbol(name, true));
  return mathml("mfrac", of(data.loss ? symbolOf(data.loss) : "L"), of(words));
}

/** A small array as a number or a matrix, in the shape in which the formula uses it. */
function numbers(index, shape, isFactor) {
  const array = arrays[index], values = valuesOf(array);
  shape ??= array?.shape;
  if (!values?.length || array.held || values.length !== sizeOf(shape)) return undefined;
  const cell = (x) => mathml("mn", numeral(x, array.type === "bool" ? "int8" : array.type).replace(/^-/, "−"));
  if (values.length === 1) return inParentheses(cell(values[0]), isFactor && values[0] < 0);
  const columns = shape.at(-1), count = values.length / columns;
  if (count > 4 || columns > 4 || count !== (shape.at(-2) ?? 1)) return undefined;
  const row = (i) => mathml("mtr", ...Array.from(values.slice(i * columns, (i + 1) * columns), (x) => mathml("mtd", cell(x))));
  return mathml("mrow.brackets", mathml("mtable", ...Array.from({ length: count }, (_, i) => row(i))));
}

/** The element for a formula, or undefined if `fill` has nothing for one of its slots. */
function filledIn(formula, fill) {
  if (typeof formula === "string") return formula;
  if (!Array.isArray(formula)) return fill(formula);
  const children = formula.slice(1).map((child) => filledIn(child, fill));
  return children.includes(undefined) ? undefined : mathml(formula[0], ...children);
}

/** `left sign formula`, and below it the same in numbers if they are few. */
function equation(left, sign, formula, slots, incoming, outcome) {
  const named = filledIn(formula, ({ slot, gradient, factor, base }) =>
    gradient ? inParentheses(partial(slots[slot].symbol), base) : symbol(slots[slot].symbol, factor));
  const worked = filledIn(formula, ({ slot, gradient, shape, factor }) => numbers(gradient ? incoming : slots[slot].value, shape, factor));
  const line = (className, ...children) => {
    const math = mathml("math", ...children);
    math.setAttribute("displaystyle", "true");
    return element("div", className, math);
  };
  const answer = worked && numbers(outcome), isBare = !Array.isArray(formula);
  return element(
    "div", "equation",
    line("formula", left, mathml("mo", sign), named),
    answer && !isBare && line("worked", mathml("mo", "="), worked),
    answer && line("worked answer", mathml("mo", "="), answer),
  );
}
