"""The files of a Hugging Face folder: its settings, and its tensors, which are read one by one."""

import json
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_cutlass._base.dtypes import DType

# On a CPU, JAX uses an array that is aligned to this where it lies, and copies any other.
_ALIGNMENT = 64
_WHOLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_DTYPES: dict[str, DType] = {
    "BOOL": np.dtype(np.bool_),
    "BF16": np.dtype(jnp.bfloat16),
    "F8_E4M3": np.dtype(jnp.float8_e4m3fn),
    "F8_E5M2": np.dtype(jnp.float8_e5m2),
    "F8_E8M0": np.dtype(jnp.float8_e8m0fnu),
    "C64": np.dtype(np.complex64),
    **{f"F{width}": np.dtype(f"float{width}") for width in (16, 32, 64)},
    **{f"I{width}": np.dtype(f"int{width}") for width in (8, 16, 32, 64)},
    **{f"U{width}": np.dtype(f"uint{width}") for width in (8, 16, 32, 64)},
}
FLOATS = ("float32", "bfloat16", "float16")


def parse_object(text: bytes, source: object) -> dict[str, Any]:
    """Parses a JSON object. `source` names it in an error."""
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{source} is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise ValueError(f"{source} holds a {type(parsed).__name__}, but must hold an object.")
    return parsed


@dataclass(frozen=True)
class Settings:
    """A JSON object, whose errors say where it came from."""

    fields: dict[str, Any]
    source: str

    @classmethod
    def of_file(cls, path: Path) -> "Settings":
        return cls(parse_object(path.read_bytes(), path), str(path))

    def get(self, name: str, kind: type, default: Any = ...) -> Any:
        """Returns a field of this type. Without a default, it must be there and not be null."""
        if (value := self.fields.get(name)) is None:
            if default is ...:
                raise ValueError(f"{self.source} has no {name}.")
            return default
        if type(value) is not kind and not (kind is float and type(value) is int):
            raise ValueError(f"{name} is {value!r} in {self.source}, but must be {kind.__name__}.")
        return value

    def choice(self, name: str, known: Sequence[Any], default: Any = ...) -> Any:
        """Returns a field that is one of `known`. A text's case does not matter."""
        value = self.get(name, type(known[0]), default)
        for own in known:
            if str(own).lower() == str(value).lower():
                return own
        raise ValueError(
            f"{name} is {value!r} in {self.source}, but load_checkpoint reads only "
            f"{', '.join(map(repr, known))}."
        )

    def sizes(self, name: str, count: int) -> tuple[int, ...] | None:
        """Returns any list of so many positive integers."""
        if (sizes := self.get(name, list, None)) is None:
            return None
        if len(sizes) != count or not all(type(size) is int and size > 0 for size in sizes):
            raise ValueError(f"{name} is {sizes} in {self.source}, but must be {count} sizes.")
        return tuple(sizes)

    def part(self, name: str) -> "Settings":
        """Returns an object inside it, which is empty if there is none."""
        return Settings(self.get(name, dict, {}), f"{self.source}[{name!r}]")


@dataclass(frozen=True)
class _Entry:
    path: Path
    offset: int
    dtype: DType
    shape: tuple[int, ...]


class Tensors:
    """The tensors of a folder that have not been taken yet."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._entries = folder, dict[str, _Entry]()
        is_sharded = (folder / _INDEX).exists() and not (folder / _WHOLE).exists()
        listed = Settings.of_file(folder / _INDEX).part("weight_map") if is_sharded else None
        for path in _files(folder, listed):
            for name, entry in _entries(path).items():
                if name in self._entries:
                    first = self._entries[name].path
                    raise ValueError(f"The tensor {name} is in both {first} and {path}.")
                self._entries[name] = entry
        self.require(listed.fields if listed else ())

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    @property
    def names(self) -> list[str]:
        return list(self._entries)

    def dtype(self, name: str) -> DType:
        self.require([name])
        return self._entries[name].dtype

    def require(self, names: Iterable[str]) -> None:
        if missing := [name for name in names if name not in self]:
            others = f", and {len(missing) - 1} more" * (len(missing) > 1)
            raise ValueError(f"{self._folder} lacks the tensor {missing[0]}{others}.")

    def layers(self, marks: Sequence[str], required: Sequence[str] = ()) -> list[str]:
        """Returns what comes before any of these endings, which must have all the required ones."""
        found = (
            name.removesuffix(end) for name in self.names for end in marks if name.endswith(end)
        )
        layers = list(dict.fromkeys(found))
        self.require(layer + end for layer in layers for end in required)
        return layers

    def take(
        self, name: str, dtypes: Sequence[str] = (), shape: Sequence[int | None] | None = None
    ) -> np.ndarray:
        """Reads a tensor that has one of `dtypes` and this shape, in which None is any size."""
        self.require([name])
        entry = self._entries.pop(name)
        if dtypes and entry.dtype.name not in dtypes:
            raise ValueError(f"{name} is {entry.dtype}, but must be {' or '.join(dtypes)}.")
        if shape is not None and (
            len(shape) != len(entry.shape)
            or any(x != y if x else not y for x, y in zip(shape, entry.shape, strict=True))
        ):
            wanted = ", ".join("any" if size is None else str(size) for size in shape)
            raise ValueError(f"{name} has shape {list(entry.shape)}, but must have [{wanted}].")
        size = math.prod(entry.shape) * entry.dtype.itemsize
        room = np.empty(size + _ALIGNMENT, np.uint8)
        data = room[-room.ctypes.data % _ALIGNMENT :][:size]
        with entry.path.open("rb") as file:
            file.seek(entry.offset)
            if file.readinto(data.data) != size:
                raise ValueError(f"{entry.path} was cut short while {name} was being read.")
        return data.view(entry.dtype).reshape(entry.shape)


def _files(folder: Path, listed: Settings | None) -> list[Path]:
    if listed is not None:
        names = sorted({listed.get(tensor, str) for tensor in listed.fields})
        if outside := [name for name in names if Path(name).name != name]:
            raise ValueError(f"{listed.source} names {outside[0]}, which is not in its folder.")
    elif (folder / _WHOLE).exists():
        names = [_WHOLE]
    else:
        names = sorted(path.name for path in folder.glob("[!.]*.safetensors"))
        # Without an index, only the names of the shards say that one is missing.
        for name in list(names):
            if shard := re.fullmatch(r"(.*-)(\d{5})(-of-(\d{5})\.safetensors)", name):
                numbers = range(1, int(shard[4]) + 1)
                names = sorted({*names, *(f"{shard[1]}{i:05}{shard[3]}" for i in numbers)})
    if not names:
        raise FileNotFoundError(f"{folder} has no safetensors file.")
    if missing := [name for name in names if not (folder / name).is_file()]:
        raise FileNotFoundError(f"{folder} lacks the file {missing[0]}.")
    return [folder / name for name in names]


def _entries(path: Path) -> dict[str, _Entry]:
    """Has safetensors parse and check a file, and returns where each tensor lies.

    Its own loaders for NumPy and JAX have no float8. The format leaves no gaps between tensors, and
    nothing after the last.
    """
    try:
        import safetensors
    except ImportError:
        raise ImportError(
            "load_checkpoint needs the safetensors package. Install jax_cutlass with its "
            "checkpoints extra, or run: pip install safetensors"
        ) from None
    try:
        with safetensors.safe_open(path, "numpy") as file:
            parts = {name: file.get_slice(name) for name in file.offset_keys()}
            types = {name: (part.get_dtype(), part.get_shape()) for name, part in parts.items()}
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path} is cut short or is not a safetensors file, so download it again. It has "
            f"{path.stat().st_size} bytes. {error}"
        ) from None
    entries, offset = {}, path.stat().st_size
    for name, (dtype, shape) in reversed(types.items()):
        if dtype not in _DTYPES:
            raise ValueError(f"{name} in {path} is {dtype}, which load_checkpoint does not read.")
        offset -= math.prod(shape) * _DTYPES[dtype].itemsize
        entries[name] = _Entry(path, offset, _DTYPES[dtype], tuple(shape))
    return dict(reversed(entries.items()))
