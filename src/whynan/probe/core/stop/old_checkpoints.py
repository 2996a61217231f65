"""While the weights are not finite, keep a copy of each checkpoint that the script overwrites or deletes.

A script opens its file before any saver shows what will go into it, and opening has emptied the file by then.
"""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import sys
import threading
from typing import Any

from ..base import free_space
from ..base.files import private_file

_LOOKS_LIKE_ONE = re.compile(
    r"(\.(pth?|ckpt|safetensors|h5|hdf5|keras|msgpack|mge|eqx)(\.tar)?"
    r"|(ckpt|checkpoint|weights|params|model|state|last|best)[^/\\]*\.(pkl|pickle|npz|npy|bin))$",
    re.IGNORECASE,
)
_MOST_KNOWN, _MOST_KEPT = 1000, 4


class OldCheckpoints:
    def __init__(self, run_folder: str) -> None:
        self._run_folder = run_folder
        self._known: dict[str, None] = {}
        self._corrupted: set[str] = set()
        # The copy of each, by its own path.
        self.kept: dict[str, str] = {}
        self._refused: list[str] = []
        self._is_hooked = self._is_on = False
        self._newest_folder: str | None = None
        self._gets_good_weights: str | None = None
        self._thread = threading.local()

    def note(self, target: Any, is_good: bool) -> None:
        """Weights were saved to this path or file, or loaded from it."""
        path = path_of(target)
        if path is not None and is_good:
            self._corrupted.discard(path)
            self._gets_good_weights = path
            if path in self.kept:  # it must never be put back over these
                with contextlib.suppress(OSError):
                    os.remove(self.kept.pop(path))
            self._known[path] = None
            if len(self._known) > _MOST_KNOWN:
                del self._known[next(iter(self._known))]
        elif path is not None:
            self._corrupted.add(path)
            self._gets_good_weights = None

    def would_replace_one(self, target: Any) -> bool:
        path = path_of(target)
        if path is None or path in self._corrupted:
            return False
        with contextlib.suppress(OSError):
            return path in self.kept or bool(os.listdir(path) if os.path.isdir(path) else os.path.getsize(path))
        return False

    def switch(self, on: bool) -> None:
        """An audit hook slows every call of `id`, and cannot be taken out, so a healthy run never gets one."""
        self._is_on, self._newest_folder = on, self._newest_folder if on else None
        self._gets_good_weights = None
        if on and not self._is_hooked:
            self._is_hooked = True
            sys.addaudithook(self._on_event)

    def put_back(self) -> None:
        """As new files, since the script may still flush into those that it has open."""
        self._put_back(list(self.kept))

    def put_back_the_rest(self) -> None:
        """Windows does not replace a file that is open. Once the script has ended, it no longer is."""
        self._put_back([path for path in self._refused if path in self.kept])

    def _put_back(self, paths: list[str]) -> None:
        self._thread.is_busy, self._refused = True, []
        for path in paths:
            draft = f"{path}.{os.getpid()}.tmp"
            try:
                shutil.copyfile(self.kept[path], draft)
                with contextlib.suppress(OSError):
                    shutil.copymode(path, draft)
                os.replace(draft, path)
                os.remove(self.kept.pop(path))
            except OSError:
                self._refused.append(path)
                with contextlib.suppress(OSError):
                    os.remove(draft)
        self._thread.is_busy = False

    def move_unfinished_folder(self, target: Any) -> str | None:
        """A trainer resumes from its newest folder, and fails if that has only the files written before the weights."""
        path, folder = path_of(target), self._newest_folder
        if path is None or folder not in (path, os.path.dirname(path)) or self._run_folder.startswith(folder):
            return None
        self._newest_folder = None
        try:
            return str(shutil.move(folder, os.path.join(self._run_folder, f"unfinished-{os.path.basename(folder)}")))
        except OSError:
            return None

    def _on_event(self, event: str, details: tuple[Any, ...]) -> None:
        if event == "open":
            target = details[0] if details[2] & os.O_TRUNC else None
        elif event in ("os.rename", "os.remove"):
            target = details[event == "os.rename"]
        else:
            if event == "os.mkdir" and self._is_on and not os.path.exists(details[0]):
                self._newest_folder = path_of(details[0])
            return
        if self._is_on and not getattr(self._thread, "is_busy", False):
            self._thread.is_busy = True
            with contextlib.suppress(Exception):  # it would be raised into the script
                self._keep(path_of(target))
            self._thread.is_busy = False

    def _keep(self, path: str | None) -> None:
        if path is None or path in self.kept or len(self.kept) == _MOST_KEPT or path.startswith(self._run_folder):
            return
        if path == self._gets_good_weights or not (path in self._known or _LOOKS_LIKE_ONE.search(path)):
            return
        if not os.path.isfile(path):
            self._corrupted.add(path)  # it is being made now, of these weights
        elif self.would_replace_one(path) and free_space.disk_has_room(self._run_folder, os.path.getsize(path)):
            copy = os.path.join(self._run_folder, f"kept-{os.getpid()}-{len(self.kept)}-{os.path.basename(path)}")
            with open(path, "rb") as old, private_file(copy) as new:
                shutil.copyfileobj(old, new)
            self.kept[path] = copy


def path_of(target: Any) -> str | None:
    """Of a path, or of an open file."""
    name = target if isinstance(target, (str, bytes, os.PathLike)) else getattr(target, "name", None)
    return os.path.realpath(os.fsdecode(name)) if isinstance(name, (str, bytes, os.PathLike)) else None
