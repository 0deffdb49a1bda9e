"""A MkDocs hook that fills the reference pages from the package itself.

``{{ names of tinygrad_mlp.nn }}`` becomes the documentation of each public name there.
``{{ functions }}``, ``{{ methods }}`` and ``{{ ops }}`` are the functions on tensors, the other
methods of Tensor, and the table of ops.
"""

import html
import importlib
import inspect
import re

import tinygrad_mlp as tg
from tinygrad_mlp.core import tensor
from tinygrad_mlp.export.syntax import formula
from tinygrad_mlp.functions.registry import FUNCTIONS
from tinygrad_mlp.nn.modules.configured import Configured
from tinygrad_mlp.ops import TABLE
from tinygrad_mlp.support.publishing import defining_module


def entry(name, thing):
    """mkdocstrings reads the source, so what is made at run time is described from the object."""
    path = defining_module(thing, thing.__module__)
    source = inspect.getsource(importlib.import_module(path))
    is_written = re.search(rf"^(def|class) {name}\b", source, re.MULTILINE)
    if name == thing.__name__ and is_written and not is_configured(thing):
        options = f"options: {{inherited_members: {inherited(thing)}}}"
        return f"::: {path}.{name}\n    {options}\n"
    return described(name, thing)


def is_configured(thing):
    """Such a layer has its ``__init__`` made at run time."""
    return inspect.isclass(thing) and issubclass(thing, Configured)


def inherited(thing):
    """The methods that a class has from a base with no entry of its own."""
    return [
        name
        for base in getattr(thing, "__mro__", ())[1 : 3 if thing.__name__ == "Module" else 2]
        if base.__name__ in ("_List", "Stateful", "Hookable", "MLPEstimator")
        for name, member in vars(base).items()
        if name[0] != "_" and (callable(member) or isinstance(member, property))
    ]


def described(name, thing):
    shown = name
    if callable(thing):
        signature = inspect.signature(thing.__init__ if is_configured(thing) else thing)
        bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
        shown += str(inspect.Signature([p for p in bare if p.name != "self"]))
    return f"## `{name}`\n\n```py\n{shown}\n```\n\n{inspect.getdoc(thing)}\n"


def is_ours(thing):
    is_code = inspect.isclass(thing) or inspect.isfunction(thing)
    return is_code and thing.__module__.startswith("tinygrad_mlp")


def public_names(module):
    """Those in ``__all__``, or failing that, those that the module itself defines."""
    own = (n for n, x in vars(module).items() if is_ours(x) and x.__module__ == module.__name__)
    return getattr(module, "__all__", None) or [name for name in own if name[0] != "_"]


def names_of(path):
    """An entry for each name. One that ``tg`` also has is on the page of ``tg`` alone."""
    module = importlib.import_module(path)
    entries = []
    for name in sorted(public_names(module), key=str.lower):
        thing = getattr(module, name)
        if not is_ours(thing) or (module is tg and name in FUNCTIONS):
            continue
        if module is not tg and name in tg.__all__ and getattr(tg, name) is thing:
            page = "functions.md" if name in FUNCTIONS else "top.md"
            entries.append(f"## `{name}`\n\nThe same as [`tg.{name}`]({page}).\n")
        else:
            entries.append(entry(name, thing))
    return "\n".join(entries)


def functions():
    return "\n".join(described(*item) for item in sorted(FUNCTIONS.items()))


def methods():
    """Those that are neither in the class's own source nor functions of ``tg``."""
    written_out = re.findall(r"    def (\w+)", inspect.getsource(tensor))
    added = vars(tg.Tensor).keys() - {*FUNCTIONS, *written_out}
    return "\n".join(described(n, getattr(tg.Tensor, n)) for n in sorted(added) if n[0] != "_")


def ops():
    rows = ["| Op | Family | Gradient of each operand | Kinks |", "|---|---|---|---|"]
    for name, op in sorted(TABLE.items()):
        texts = [
            formula(rule)[0] if rule else "none" for rule in (op.joint and [op.joint]) or op.rules
        ]
        cells = [re.sub(r"[|*_\[]", lambda m: f"&#{ord(m[0])};", html.escape(t)) for t in texts]
        rules = "<hr>".join(f"<code>{cell}</code>".replace("\n", "<br>") for cell in cells)
        rows.append(f"| `{name}` | {op.family} | {rules or 'none'} | {'yes' if op.kinks else ''} |")
    return "\n".join(rows)


def on_page_markdown(markdown, **_):
    parts = {"functions": functions, "methods": methods, "ops": ops}
    markdown = re.sub(r"\{\{ (functions|methods|ops) \}\}", lambda m: parts[m[1]](), markdown)
    return re.sub(r"\{\{ names of ([\w.]+) \}\}", lambda m: names_of(m[1]), markdown)
