"""The file around a stored model: its version, its checksum, and an atomic write."""

import hashlib
import json
import os
import secrets
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ppl_hmm.inference.fit import Fit
from ppl_hmm.model.hmm import HMM
from ppl_hmm.storage.json_models import read_fit, read_model, write_fit, write_model
from ppl_hmm.storage.json_values import known_distributions
from ppl_hmm.version import __version__

FORMAT, VERSION = "ppl_hmm", 2
MOST_BYTES = 2**30

_OTHER_FORMATS = {
    b"\x89HDF": "It is netCDF or HDF5: read a posterior with az.from_netcdf.",
    b"CDF": "It is netCDF: read a posterior with az.from_netcdf.",
    b"\x80": "It looks like a pickle, which is never loaded, as that could run code.",
    b"PK": "It is a zip archive, such as torch.save and np.savez write.",
}


def save(model_or_fit: HMM | Fit, path: str | os.PathLike[str]) -> None:
    """Write an HMM, or the Fit of one, as JSON. The file is replaced whole or not at all."""
    model = model_or_fit.resolved if isinstance(model_or_fit, Fit) else model_or_fit
    if not isinstance(model, HMM):
        raise TypeError(
            f"save: expected an HMM or the Fit of one, got {type(model).__name__}. A program is code, which a file "
            "does not hold: keep np.savez(path, **fit.params). Write a posterior with posterior.to_netcdf(path)."
        )
    content = {"model": write_model(model)} | (
        {"fit": write_fit(model_or_fit)} if isinstance(model_or_fit, Fit) else {}
    )
    stored = {"format": FORMAT, "version": VERSION, "written_by": __version__, "sha256": _checksum(content), **content}
    lines = [f" {json.dumps(key)}: {json.dumps(value, allow_nan=False)}" for key, value in stored.items()]
    if len(text := "{\n" + ",\n".join(lines) + "\n}\n") > MOST_BYTES:
        raise ValueError(f"save: the file would take {len(text):,} bytes, past the limit of {MOST_BYTES:,}.")
    _replace(Path(path).resolve(), text)


def _checksum(content: dict[str, Any]) -> str:
    text = json.dumps(content, sort_keys=True, separators=(",", ":"), allow_nan=False)
    return hashlib.sha256(text.encode()).hexdigest()


def _replace(path: Path, text: str) -> None:
    if not path.parent.is_dir():
        raise FileNotFoundError(f"{path}: its folder does not exist. Make it first.")
    if path.exists() and not path.is_file():
        raise ValueError(f"{path}: expected the name of a file, but this is a folder or a device.")
    draft = path.with_name(f".{path.name[:100]}.{secrets.token_hex(8)}.tmp")
    try:
        with draft.open("x", encoding="ascii") as file:
            if path.exists():
                draft.chmod(path.stat().st_mode)
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


class _Entries(dict[str, Any]):
    """A JSON object that notes which entries have been read, so that a misspelt one is never passed over."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        if len(self) < len(pairs):
            raise ValueError(f"the entry {Counter(key for key, _ in pairs).most_common(1)[0][0]!r:.60} is repeated")
        self.unread = set(self)

    def __getitem__(self, key: str) -> Any:
        self.unread.discard(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self.unread.discard(key)
        return super().get(key, default)

    def items(self) -> Any:
        self.unread.clear()
        return super().items()


def load(path: str | os.PathLike[str], *, distributions: Iterable[type] = ()) -> Any:
    """The HMM or Fit that `save` wrote. Nothing in the file is run as code.

    A file names only the distributions of torch and Pyro. Pass any distributions or families of your own.
    """
    stored, objects = _parsed(path := Path(path))
    if not isinstance(stored, _Entries) or stored.get("format") != FORMAT:
        raise ValueError(f'{path}: not a file of ph.save, as this JSON lacks "format": "{FORMAT}".')
    if type(version := stored.get("version")) is not int or version < 1:
        raise ValueError(f"{path}: damaged, as its format version is {version!r:.40}. Restore it from a copy.")
    if version > VERSION:
        raise ValueError(
            f"{path}: it has format version {version}, newer than version {VERSION}, the latest that this release "
            "reads. Upgrade ppl_hmm."
        )
    classes = known_distributions() | {f"own.{kind.__name__}": kind for kind in distributions}
    try:
        model = read_model(stored["model"], classes)
        found = read_fit(stored["fit"], model) if "fit" in stored else model
        stored.unread -= {"written_by", "sha256"}
        unknown = [(key, list(each)) for each in reversed(objects) for key in sorted(each.unread)]  # outermost first
        checksum = _checksum({key: stored[key] for key in ("model", "fit") if key in stored})
        if unknown:
            raise ValueError("it has the unknown entry {!r:.60} among {!r:.200}".format(*unknown[0]))
    except Exception as error:  # whatever a constructor makes of wrong arguments
        cause = f"it lacks the entry {error}" if isinstance(error, KeyError) else f"{error!s:.400}".rstrip(".")
        raise ValueError(f"{path}: cannot be read, as {cause}.") from None
    if stored.get("sha256", checksum) != checksum:
        raise ValueError(
            f"{path}: damaged, as its contents do not match their checksum. Restore it from a copy; or if it was "
            'edited on purpose, delete its "sha256" line.'
        )
    return found


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON compliant")


def _parsed(path: Path) -> tuple[Any, list[_Entries]]:
    """Its JSON, and every object in that."""
    if path.exists() and (not path.is_file() or path.stat().st_size > MOST_BYTES):
        raise ValueError(f"{path}: not a file of ph.save, which is a plain file of at most {MOST_BYTES:,} bytes.")
    raw = path.read_bytes()
    for start, advice in _OTHER_FORMATS.items():
        if raw.startswith(start):
            raise ValueError(f"{path}: not a file of ph.save. {advice}")
    objects: list[_Entries] = []

    def noted(pairs: list[tuple[str, Any]]) -> _Entries:
        objects.append(_Entries(pairs))
        return objects[-1]

    try:
        return json.loads(raw, object_pairs_hook=noted, parse_constant=_refuse_constant), objects
    except (ValueError, RecursionError) as error:
        cause = "it is empty" if not raw else f"it is not valid JSON ({error})"
        raise ValueError(f"{path}: damaged, cut short or not a file of ph.save, as {cause}.") from None
