"""The data of ``fit``: its batches, and the checks on columns, labels and weights."""
