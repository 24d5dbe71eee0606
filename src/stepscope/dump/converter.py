"""Many dump files to a folder of .npy files."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from stepscope.base.stderr import printable, say
from stepscope.dump import cann, saving, sources, workers
from stepscope.dump.formats import parse_target
from stepscope.store.files import write_atomically

FAILED_LIST = "convert_failed_file_list.txt"
ENGINES = ("native", "cann")
_MOST_SAID = 20
_KILLED = saving.Outcome([], {"": "its process was killed, perhaps for memory"}, [])
PathName = str | os.PathLike[str]


@dataclass
class Conversion:
    files: int = 0
    written: list[str] = field(default_factory=list)
    # By dump file and then by tensor, as in "input:0", or "" for the whole file: the reason.
    failed: dict[str, dict[str, str]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


class AsyncDumpConverter:
    """Converts the dumps of Ascend's asynchronous dump mode. `file_list` may name folders too."""

    def __init__(
        self,
        file_list: PathName | Iterable[PathName],
        output_path: PathName,
        *,
        format: str = "auto",
        engine: str = "native",
        jobs: int | None = None,
    ) -> None:
        if engine not in ENGINES:
            raise ValueError(f"engine is {engine!r}, expected one of {', '.join(ENGINES)}")
        if jobs is not None and jobs < 1:
            raise ValueError(f"jobs is {jobs!r}, expected at least 1")
        given = [file_list] if isinstance(file_list, str | os.PathLike) else file_list
        self._paths = [Path(path).expanduser().absolute() for path in given]
        self._folder = Path(output_path).expanduser().absolute()
        self._target, self._engine, self._jobs = parse_target(format), engine, jobs

    def convert_files(
        self, on_progress: Callable[[float, str], None] = lambda share, name: None
    ) -> Conversion:
        """A bad file raises nothing: it is in the result, in the list, and on stderr."""
        work, jobs = partial(saving.convert_file, self._folder, self._target), self._jobs
        if self._engine == "cann":
            work = partial(cann.convert_file, cann.find_converter(), self._folder, self._target)
            jobs = jobs or workers.default_jobs()
        result = Conversion()
        found = sources.find(self._paths, result.notes)
        self._folder.mkdir(parents=True, exist_ok=True)
        (self._folder / FAILED_LIST).unlink(missing_ok=True)
        try:
            for source, outcome in workers.each(work, found, jobs):
                written, failures, notes = outcome or _KILLED
                result.files += 1
                result.written += [os.path.join(self._folder, name) for name in written]
                result.notes += [f"{source.path}: {note}" for note in notes]
                if failures:
                    result.failed[str(source.path)] = dict(failures)
                on_progress(result.files / len(found), source.path.name)
        finally:
            self._tell(result)
        return result

    def _tell(self, result: Conversion) -> None:
        reasons = [
            ": ".join(filter(None, (path, tensor, why)))
            for path, failures in result.failed.items()
            for tensor, why in failures.items()
        ] + result.notes
        for reason in reasons[:_MOST_SAID]:
            say(reason)
        if len(reasons) > _MOST_SAID:
            say(f"... and {len(reasons) - _MOST_SAID} more")
        if result.failed:
            lines = (",".join([printable(p), *filter(None, f)]) for p, f in result.failed.items())
            write_atomically(self._folder / FAILED_LIST, "".join(f"{x}\n" for x in lines).encode())
