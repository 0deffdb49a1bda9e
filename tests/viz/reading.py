"""Pictures read back from their SVG, as a viewer sees them."""

import base64
import json
import math
import re
import runpy
import zlib
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

import tinygrad_mlp as tg

SVG = "{http://www.w3.org/2000/svg}"
AWKWARD_NAMES = ["<lambda>", "a:b", "{x|y}", '"q"', "&amp;", "</script>", "end\\", "Größe", "\\N"]
AWKWARD_NAMES += ["<img src=x onerror=alert(1)>", "<!--", "$data", "a  b", "]]>"]


def texts(element):
    found = element.iter(f"{SVG}text")
    return [(text.text or "").replace("\xa0", " ") for text in found]


class Seen:
    """The words in each node, frame and edge of a rendered picture."""

    def __init__(self, picture):
        root = ElementTree.fromstring(picture.svg())
        self.size = [float(root.get(side).removesuffix("pt")) for side in ("width", "height")]
        self.scale = float(re.search(r"scale\(([\d.]+)", root[0].get("transform"))[1])
        self.texts = texts(root)
        self.all = " ".join(" ".join(self.texts).split())
        self.nodes, self.frames, self.edges, self.outlines = {}, [], [], {}
        for group in root.iter(f"{SVG}g"):
            key, words = group.findtext(f"{SVG}title"), " ".join(" ".join(texts(group)).split())
            if group.get("class") == "node":
                self.nodes[key] = words
                self.outlines[key] = next((g.attrib for g in group if "stroke" in g.attrib), None)
            elif group.get("class") == "cluster":
                self.frames.append(words)
            elif group.get("class") == "edge":
                self.edges.append((*key.split("->"), words))
        self.titles = Counter(words.split(" ")[0] for words in self.nodes.values())

    def key(self, start):
        (key,) = [key for key, words in self.nodes.items() if f"{words} ".startswith(f"{start} ")]
        return key

    def node(self, start):
        return self.nodes[self.key(start)]

    def look(self, start):
        return self.outlines[self.key(start)]

    def between(self, tail, head):
        """The label of each edge from one node to another."""
        return [words for *ends, words in self.edges if ends == [self.key(tail), self.key(head)]]


def see(subject, **options):
    return Seen(tg.draw(subject, **options))


class Page:
    """The data of a picture's HTML page."""

    def __init__(self, picture):
        packed = re.search(r'octet-stream">(.*?)</script>', picture.html())[1]
        text, _, self.elements = zlib.decompress(base64.b64decode(packed)).partition(b"\n")
        vars(self).update(json.loads(text))

    def find(self, title):
        """The number of the only part with this name or title."""
        (found,) = [
            i
            for i, part in enumerate(self.parts)
            if title in (part.get("title"), part.get("name")) and part["kind"] != "expression"
        ]
        return found

    def array(self, index):
        words = self.arrays[index]
        shape = words.get("held", words["shape"])
        flat = np.frombuffer(self.elements, words["type"], math.prod(shape), words["start"])
        return flat.reshape(shape)

    def rules(self, title):
        """An op's or function's rules in plain text, by the name of the operand."""
        part = self.parts[self.find(title)]
        names = [self.parts[slot[0]].get("name", "?") for slot in part["slots"]] + ["out"]
        rules = self.formulas[part["formulas"]]["rules"]
        return {names[int(slot)]: rule and spelt(rule, names) for slot, rule in rules.items()}


def spelt(element, names):
    """MathML as plain text, with g for the incoming gradient."""
    if isinstance(element, str):
        return element
    if isinstance(element, dict):
        return "g" if element["gradient"] else names[element["slot"]]
    tag, *parts = element[0], *(spelt(child, names) for child in element[1:])
    if tag in ("mfrac", "msup", "msub", "munder"):
        parts = [part.strip() for part in parts]
        parts = [f"({part})" if " " in part and part[0] != "(" else part for part in parts]
        return {"mfrac": "/", "msup": "^"}.get(tag, "_").join(parts) + " " * (tag == "munder")
    forms = {"mrow.parentheses": "({})", "mrow.brackets": "[{}]", "mrow.bars": "|{}|", "mo": " {} "}
    forms |= {"msqrt": "√({})", "mspace": " ", "mtext.aside": " {} "}
    words = forms.get(tag, "{}").format("".join(parts))
    return words if tag in ("mo", "mspace", "mtext.aside", "mtext") else " ".join(words.split())


def gallery_models():
    return runpy.run_path(str(Path(__file__).parents[2] / "docs" / "gallery_models.py"))


def leaf(data, name):
    return tg.tensor(data, requires_grad=True, name=name)


def neuron():
    x, w, b = tg.tensor([2.0, -1.0], name="x"), leaf([0.5, 0.3], "w"), leaf(0.1, "b")
    return ((w * x).sum() + b).tanh().named("y"), w, b


def classifier(sizes, **options):
    model = tg.nn.MLP(sizes, **options)
    labels = tg.tensor(np.arange(32) % sizes[-1], name="labels")
    return model, tg.nn.functional.cross_entropy(model(tg.randn(32, sizes[0]).named("x")), labels)


def unrolled(steps):
    W, h = leaf(tg.randn(6, 6) / 3, "W"), tg.zeros(4, 6).named("start")
    for _ in range(steps):
        h = (h @ W + tg.randn(4, 6)).tanh()
    return h.sum()


def irregular(count):
    """A chain of ops with no long repeats."""
    y = x = leaf(0.5, "x")
    for choice in np.random.default_rng(0).integers(3, size=count):
        y = y.sin() if choice == 0 else y * 1.01 if choice == 1 else y + x
    return y, x


def failed_check():
    @tg.primitive
    def cube(x):
        return x**3

    cube.defvjp(lambda g, out, x: g * 2 * x**2)
    w = leaf([0.5, -0.2], "w")
    return tg.gradcheck(lambda w: cube(w * 2).tanh().sum(), (w,), raise_exception=False)


class Residual(tg.nn.Module):
    def __init__(self, is_faulty):
        self.linear, self.is_faulty = tg.nn.Linear(4, 4), is_faulty

    def forward(self, x):
        h = self.linear(x)
        h = h.log() if self.is_faulty else h.tanh()
        return x + h


def twelve_blocks():
    """The fourth takes the logarithm of negative numbers."""
    loss = tg.nn.Sequential(*(Residual(i == 3) for i in range(12)))(tg.randn(8, 4)).mean()
    loss.backward()
    return loss


def named_states(steps):
    W, U = leaf(tg.randn(6, 6) / 4, "W"), leaf(tg.randn(3, 6), "U")
    h, b = tg.zeros(4, 6), leaf(tg.zeros(6), "b")
    for t in range(1, steps + 1):
        h = (h @ W + tg.randn(4, 3) @ U + b).tanh().named(f"h{t}")
    loss = h.mean()
    loss.backward()
    return loss


def early_culprit(cut=False):
    """A report on ten layers, of which the second has a wrong rule or a detach."""

    @tg.primitive
    def cube(x):
        return x**3

    cube.defvjp(lambda g, out, x: g * 2 * x**2)

    class Faulty(tg.nn.Module):
        def forward(self, x):
            if cut:
                scale = x.detach()
                return x * scale
            return cube(x)

    layers = [x for _ in range(9) for x in (tg.nn.Linear(3, 3), tg.nn.Tanh())]
    model = tg.nn.Sequential(layers[0], Faulty(), *layers[2:])
    return tg.gradcheck(model, (tg.randn(2, 3),), raise_exception=False)


def hand_written():
    """A report on backpropagation in plain NumPy, in which one line lacks a square."""
    X = np.random.default_rng(0).normal(size=(5, 3))

    def loss_and_gradient(W):
        z = X.dot(W)
        a = np.tanh(z)
        loss = np.sum(a * a)
        da = 2 * a
        dz = da * (1 - a)
        dW = X.T @ dz
        return loss, dW

    return tg.gradcheck(loss_and_gradient, (X[:3, :2] / 2,), grad=True, raise_exception=False)
