"""A MkDocs hook that fills the reference pages from the package itself.

``{{ names of tinygrad_mlp.nn }}`` becomes the documentation of each public name there, and
``{{ ops }}`` the table of ops.
"""

import html
import importlib
import inspect
import re

from tinygrad_mlp.core.functions.surface import FUNCTIONS
from tinygrad_mlp.ops import TABLE
from tinygrad_mlp.viz.syntax import formula


def entry(name, thing):
    module = importlib.import_module(thing.__module__)
    written_out = re.search(rf"^(def|class) {thing.__name__}\b", inspect.getsource(module), re.M)
    if written_out and name == thing.__name__:
        return f"::: {thing.__module__}.{name}\n"
    parameters = inspect.signature(thing).parameters.values()
    shown = ", ".join(str(p.replace(annotation=p.empty)) for p in parameters)
    return f"## `{name}`\n\n```py\n{name}({shown})\n```\n\n{inspect.getdoc(thing)}\n"


def names_of(path):
    module = importlib.import_module(path)
    things = {name: getattr(module, name) for name in dir(module) if not name.startswith("_")}
    ours = {
        name: thing
        for name, thing in things.items()
        if (inspect.isclass(thing) or inspect.isfunction(thing))
        and thing.__module__.startswith("tinygrad_mlp")
        and name in getattr(module, "__all__", things)
        and (path != "tinygrad_mlp" or name not in FUNCTIONS)
    }
    return "\n".join(entry(*item) for item in ours.items())


def ops():
    rows = ["| Op | Family | Gradient of each operand | Kinks |", "|---|---|---|---|"]
    for name, op in sorted(TABLE.items()):
        texts = [
            formula(rule)[0] if rule else "none" for rule in (op.joint and [op.joint]) or op.rules
        ]
        cells = [html.escape(text).replace("|", "&#124;").replace("*", "&#42;") for text in texts]
        rules = "<hr>".join(f"<code>{cell}</code>".replace("\n", "<br>") for cell in cells)
        rows.append(f"| `{name}` | {op.family} | {rules or 'none'} | {'yes' if op.kinks else ''} |")
    return "\n".join(rows)


def on_page_markdown(markdown, **_):
    functions = "\n".join(entry(*item) for item in sorted(FUNCTIONS.items()))
    markdown = markdown.replace("{{ functions }}", functions).replace("{{ ops }}", ops())
    return re.sub(r"\{\{ names of ([\w.]+) \}\}", lambda match: names_of(match[1]), markdown)
