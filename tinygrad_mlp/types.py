"""The names of ``torch.types``, for other people's annotations."""

from tinygrad_mlp.functions.devices import Device as _Device

Number = int | float | bool
Device = _Device | str | int | None
_size = tuple[int, ...] | list[int]
