"""Pictures read back from their SVG, as a viewer sees them."""

import json
import re
from collections import Counter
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


def page_data(picture):
    found = re.search(r'type="application/json">(.*?)</script>', picture.html(), re.DOTALL)
    return json.loads(found[1])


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
