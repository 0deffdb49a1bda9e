"""A Griffe extension: the ``#:`` comments above a field are its documentation."""

import itertools

import griffe


class FieldComments(griffe.Extension):
    def on_attribute_instance(self, *, attr, agent, **_):
        above = (line.strip() for line in reversed(agent.code.splitlines()[: attr.lineno - 1]))
        comments = list(itertools.takewhile(lambda line: line.startswith("#: "), above))
        if comments:
            text = " ".join(line.removeprefix("#: ") for line in reversed(comments))
            attr.docstring = griffe.Docstring(text, parent=attr)
