"""The models that a node holds, by the SHA-256 of their content."""

import contextlib
import hashlib
import io
import logging
import os
import re
import shutil
import tempfile
import threading
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import IO

import psutil

from placerd.pipeline.model.errors import ModelError
from placerd.pipeline.model.graph import ModelGraph
from placerd.pipeline.model.store_file import StoredFile
from placerd.pipeline.model.store_package import pack, unpack
from placerd.pipeline.protocol.codecs import Buffer
from placerd.support.files import DRAFT_PATTERN, memory_file, replacing

log = logging.getLogger(__name__)


class ModelStore:
    """A cache that drops the least recently used model first. Any thread may use it.

    This node's own models are never dropped, whatever their size. Nor does an open graph mind if
    its file is dropped. When the folder is full or read-only, models are kept outside it for as
    long as the process lives.
    """

    def __init__(self, folder: Path, limit_bytes: int) -> None:
        self._folder = Path(folder)
        self._limit_bytes = limit_bytes
        self._own_names: dict[str, str] = {}
        self._unsaved: dict[str, IO[bytes]] = {}
        self._lock = threading.Lock()
        with contextlib.suppress(OSError):
            for leftover in self._folder.glob(DRAFT_PATTERN):
                leftover.unlink()

    def add(self, path: Path, *, loaded_id: str | None = None) -> str:
        """Take in this node's own ONNX file, with any external weights, and return its id.

        With `loaded_id`, only that model will do, whatever the file has become since.
        """
        path = Path(path)
        if loaded_id and self.has(loaded_id):
            self._own_names[loaded_id] = path.stem
            return loaded_id
        try:
            parts = pack(path)
        except (ModelError, OSError) as error:
            reason = error.strerror if isinstance(error, OSError) else error
            raise ModelError(f"cannot use the model {path}: {reason}") from error
        digest = hashlib.sha256()
        for part in parts:
            digest.update(part)
        model_id = digest.hexdigest()
        if loaded_id and model_id != loaded_id:
            raise ModelError(
                f"the stored copy of the model is lost, and {path} has changed since it was "
                "loaded. Reload placerd to use the new file"
            )
        self._own_names[model_id] = path.stem
        if not self.has(model_id):
            self._save(model_id, sum(map(len, parts)), parts)
        return model_id

    def own_only(self, model_ids: Collection[str]) -> None:
        """Keep these, loaded or not. Others have been swapped out or removed, and may go."""
        with self._lock:
            for model_id in model_ids:
                self._own_names.setdefault(model_id, model_id[:12])
            for model_id in self._own_names.keys() - set(model_ids):
                del self._own_names[model_id]
                if unsaved := self._unsaved.pop(model_id, None):
                    unsaved.close()

    def has(self, model_id: str) -> bool:
        """Whether the model is here and intact. This reads all of it; SD cards do lose bits."""
        try:
            with self._open_file(model_id) as file:
                if hashlib.file_digest(file, "sha256").hexdigest() == model_id:
                    return True
            log.warning("the stored copy of model %s is damaged; replacing it", model_id[:12])
            self._path(model_id).unlink()
        except (ModelError, OSError):
            pass
        return False

    def open(
        self, model_id: str, input_shapes: Mapping[str, Sequence[int]] | None = None
    ) -> ModelGraph:
        name = self._own_names.get(model_id, model_id[:12])
        try:
            with contextlib.suppress(OSError):
                os.utime(self._path(model_id))
            with self._open_file(model_id) as file:
                stored = StoredFile(file, model_id, self._path(model_id).resolve())
            stored.verify()
            package = unpack(stored)
        except (ModelError, OSError, ValueError) as error:
            raise ModelError(f"cannot open the model {name}: {error}") from error
        return ModelGraph(package, model_id=model_id, name=name, input_shapes=input_shapes or {})

    def receive(self, model_id: str, size: int, chunks: Iterable[Buffer]) -> None:
        """Take in another node's model, if it fits the limit and is what its id says."""
        self._path(model_id)
        if not 0 < size <= self._limit_bytes:
            raise ModelError(
                f"the model takes {size >> 20} MB, but pipeline.model_cache_mb on the "
                f"receiving node is {self._limit_bytes >> 20}"
            )
        self._save(model_id, size, chunks)

    def _path(self, model_id: str) -> Path:
        if not re.fullmatch("[0-9a-f]{64}", model_id):
            raise ModelError(f"{model_id[:80]!r} is not a model id")
        return self._folder / f"{model_id}.model"

    def _open_file(self, model_id: str) -> io.BufferedReader:
        with self._lock:
            unsaved = self._unsaved.get(model_id)
            path = Path(f"/proc/self/fd/{unsaved.fileno()}") if unsaved else self._path(model_id)
            try:
                return path.open("rb")
            except OSError as error:
                raise ModelError(f"model {model_id[:12]} is not here: {error.strerror}") from error

    def _save(self, model_id: str, size: int, chunks: Iterable[Buffer]) -> None:
        self._make_room(size)
        path = self._path(model_id)
        with contextlib.ExitStack() as cleanup:
            saved = self._reserve(path, size, cleanup)
            file = saved or cleanup.enter_context(self._reserve_elsewhere(size))
            _write_verified(file, model_id, size, chunks)
            if not saved:
                cleanup.pop_all()
                self._keep_unsaved(model_id, file)

    def _reserve(self, path: Path, size: int, cleanup: contextlib.ExitStack) -> IO[bytes] | None:
        """A draft with room for a model, which becomes `path` when `cleanup` ends well."""
        try:
            with contextlib.ExitStack() as attempt:
                draft = attempt.enter_context(replacing(path))
                draft.touch(0o600, exist_ok=False)
                file = attempt.enter_context(_with_room(draft.open("wb"), size))
                cleanup.push(attempt.pop_all())
                return file
        except OSError as error:
            log.warning("cannot keep models in %s: %s", self._folder, error.strerror)
            return None

    def _reserve_elsewhere(self, size: int) -> IO[bytes]:
        with contextlib.suppress(OSError):
            return _with_room(tempfile.TemporaryFile(), size)
        if size > psutil.virtual_memory().available // 2:
            raise ModelError(f"no room for a model of {size >> 20} MB in {self._folder}")
        return memory_file("placerd-model")

    def _keep_unsaved(self, model_id: str, file: IO[bytes]) -> None:
        """These may be taking up memory, so only the latest of other nodes' models is kept."""
        with self._lock:
            for other in self._unsaved.keys() - self._own_names.keys():
                self._unsaved.pop(other).close()
            self._unsaved[model_id] = file

    def _make_room(self, size: int) -> None:
        with contextlib.suppress(OSError):
            stored = {path: path.stat() for path in self._folder.glob("[0-9a-f]*.model")}
            excess = size + sum(stat.st_size for stat in stored.values()) - self._limit_bytes
            excess = max(excess, size - shutil.disk_usage(self._folder).free)
            for path in sorted(stored, key=lambda path: stored[path].st_mtime_ns):
                if excess > 0 and path.stem not in self._own_names:
                    path.unlink()
                    excess -= stored[path].st_size


def _with_room(file: IO[bytes], size: int) -> IO[bytes]:
    """Claim the space first, because a model that arrives over the link can be read only once."""
    try:
        os.posix_fallocate(file.fileno(), 0, size)
    except OSError:
        file.close()
        raise
    return file


def _write_verified(file: IO[bytes], model_id: str, size: int, chunks: Iterable[Buffer]) -> None:
    digest = hashlib.sha256()
    written = 0
    for chunk in chunks:
        written += len(chunk)
        if written > size:
            break
        digest.update(chunk)
        file.write(chunk)
    if written != size or digest.hexdigest() != model_id:
        raise ModelError(f"the content of model {model_id[:12]} does not match its id and size")
    file.flush()
