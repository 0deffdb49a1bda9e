"""The op stream: one tracer, one undo journal and one way to run steps again.

``vmap``, ``checkpoint``, the checker, the source export and the compiler are built on these.
"""
