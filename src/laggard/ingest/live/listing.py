"""The files under a folder, for a caller that asks again and again."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class _Folder:
    names: list[str] = field(default_factory=list)
    files: dict[str, Path] = field(default_factory=dict)
    subfolders: list[Path] = field(default_factory=list)


class Listing:
    """Every folder is listed each time. A shared file system tells no inotify watch of another host's writes,
    and a folder's time of change may be coarse. Only what follows from the names is kept.
    """

    def __init__(self, folder: Path) -> None:
        self._top = folder.absolute()
        self._folders: dict[Path, _Folder] = {}

    def refresh(self) -> bool:
        """Returns whether any name has come or gone."""
        before, self._folders, waiting, changed = self._folders, {}, [self._top], False
        while waiting:
            path = waiting.pop()
            folder = before.get(path) or _Folder()
            try:
                if os.listdir(path) != folder.names:  # noqa: PTH208
                    folder, changed = _scanned(path, folder), True
            except OSError:
                continue
            self._folders[path] = folder
            waiting += folder.subfolders
        return changed or self._folders.keys() != before.keys()

    def files(self) -> Iterator[Path]:
        """Links to folders are not followed."""
        return (path for folder in self._folders.values() for path in folder.files.values())


def _scanned(path: Path, before: _Folder) -> _Folder:
    folder = _Folder()
    with os.scandir(path) as entries:
        for entry in entries:
            folder.names.append(name := entry.name)
            if not entry.is_dir():
                folder.files[name] = before.files.get(name) or path / name
            elif not entry.is_symlink():
                folder.subfolders.append(path / name)
    return folder


def files_under(folders: Iterable[Path]) -> Iterator[Path]:
    for listing in map(Listing, folders):
        listing.refresh()
        yield from listing.files()
