"""The files that hold a run's best weights."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ignite_es.errors import UsageError
from ignite_es.utils import atomic_io
from ignite_es.utils.async_writer import Job, SyncWriter, is_path_in_use
from ignite_es.utils.atomic_io import OwnedFiles, displace_file, find_free_path
from ignite_es.utils.distributed import DistributedContext

BEST_FILENAME = "best.pt"


class BestWeightsFiles:
    """The stopper's `path`, and a file in the checkpoint directory. Every rank calls it; rank 0 writes."""

    def __init__(self, path: Path | None, overwrite: bool, process_group: DistributedContext) -> None:
        self.path, self.overwrite, self._process_group = path, overwrite, process_group
        self.writer = SyncWriter()
        self._filename = BEST_FILENAME
        #: The paths that this stopper may write to. `_contents` verifies that nobody else has since.
        self._claimed_paths: set[Path] = set()
        self._contents = OwnedFiles()
        self._written_paths: set[Path] = set()
        self.set_directory(None)

    def set_directory(self, directory: Path | None, require_lock: Callable[[], None] | None = None) -> None:
        """Set the checkpoint directory.

        Args:
            require_lock: Passed by a caller that has locked the directory for this run, and resumes exactly.
                It raises if the lock is lost.
        """
        self.directory, self.is_locked = directory, require_lock is not None
        self._contents.require_directory = require_lock
        self._claimed_paths.update([directory / BEST_FILENAME] if directory and self.is_locked else ())
        self.set_filename(self._filename)

    @property
    def filename(self) -> str:
        return self._filename

    def set_filename(self, filename: str) -> None:
        self._filename = Path(filename).name
        paths = (self.directory and self.directory / self._filename, self.path)
        self.paths = list(dict.fromkeys(path for path in paths if path))

    def select_filename(self) -> None:
        """Give a new run a numbered file if this stopper's earlier run has one in the directory."""
        if self.directory:
            path = self.directory / BEST_FILENAME
            if path in self._claimed_paths and not (self.overwrite or self.is_locked):
                path = self._process_group.run_on_rank_zero(partial(find_free_path, path))
            self.set_filename(path.name)

    def require_available(self) -> None:
        """Raise `UsageError` if a file cannot be written, or belongs to another run."""
        for path in self.paths:
            self._process_group.run_on_rank_zero(partial(atomic_io.require_writable, path.parent))
            self._process_group.run_on_rank_zero(partial(self._require_unused, path))

    def adopt(self, path: Path) -> None:
        """Allow this run to replace the current contents of `path`."""
        self._claimed_paths.add(path)
        if self._process_group.is_rank_zero:
            self._contents.adopt(path)

    def release_path(self) -> None:
        """Treat the file at `path` as another run's from now on."""
        self._claimed_paths -= {self.path}

    def reset(self) -> None:
        self._written_paths.clear()

    def write(self, weights: Mapping[str, Any], path: Path, wrap_job: Callable[[Job], Job]) -> None:
        def submit() -> None:
            self._require_unused(path)  # Another run may have started since `require_available`.
            if self.overwrite and path not in self._written_paths:  # Never replace a run that starts later.
                self.adopt(path)
            self._claimed_paths.add(path)
            self._written_paths.add(path)
            job = partial(self._contents.write, path, partial(torch.save, weights))
            self.writer.submit(path, wrap_job(job))

        self._process_group.run_on_rank_zero(submit)
        self._claimed_paths.add(path)

    def is_intact(self) -> bool:
        """Return whether the first file still has the contents that this run wrote. Only rank 0 can tell."""
        self.writer.flush()
        return not self._process_group.is_rank_zero or self._contents.is_owned(self.paths[0])

    def can_load(self) -> bool:
        if not self._process_group.is_rank_zero:
            return False
        self.writer.flush()
        return not torch.serialization.get_unsafe_globals_in_checkpoint(self.paths[0])

    def load(self, mmap: bool = False) -> Any:
        """Load the first file. Windows cannot replace it for as long as a result with `mmap` is alive."""
        if not self._contents.is_owned(self.paths[0]):
            raise FileNotFoundError(
                f"{self.paths[0]} was deleted, moved or replaced. With in_memory=False it was the only "
                "copy of this run's best weights."
            )
        return atomic_io.load_checkpoint(self.paths[0], mmap)

    def displace_foreign_file(self, path: Path, has_best: bool) -> None:
        """Rename a file that a resumed run does not recognize. In a locked directory, raise instead."""
        if not (self.overwrite or self._contents.is_owned(path)):
            if self.is_locked and has_best:
                self._require_unused(path)
            displace_file(path)

    def __getstate__(self) -> dict[str, Any]:
        self.writer.flush()
        return vars(self) | {"writer": SyncWriter()}

    def _require_unused(self, path: Path) -> None:
        if path.is_dir():
            raise UsageError(f"{path} is a directory. Pass a file path, such as {path / BEST_FILENAME}.")
        if is_path_in_use(path) and path not in self._claimed_paths and not self.overwrite:
            raise UsageError(
                f"{path} already holds another run's weights. Choose another path, load that run's "
                "state to resume it, or pass overwrite=True."
            )
