"""Packs a bundle."""

import time
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from stepscope.analysis import acceptance
from stepscope.analysis.read import cann_logs, run_record, sources, torch_dumps
from stepscope.analysis.read.run_record import RunRecord
from stepscope.analysis.report import Report, analyse
from stepscope.errors import StepscopeError
from stepscope.report.page import page
from stepscope.store import bundle, capture, numerics, status
from stepscope.store.control import CONFIG_NAME, files_of_job
from stepscope.store.files import atomic_file, encode_as_unicode, encode_document
from stepscope.util.stderr import printable

Content = Path | bytes


def pack(path: Path, target: Path, read: Callable[[Path], Report], *, traces: bool) -> int:
    """Returns the number of files. An existing file is never replaced."""
    if target.exists():
        raise StepscopeError(f"{target} exists. Name another file with -o.")
    report, files = read(path), dict[str, Content]()
    if (record := run_record.in_control_folder(path)) is not None:
        subject = bundle.CONTROL
        saved = [Path(each) for each in (report.run.captures if report.run else [])]
        for folder in [each for each in saved if each.is_dir()][-1:]:
            files |= _of_traces(folder, analyse(folder), traces=traces)[1]
    else:
        record = run_record.of_a_capture(sources.find(path).folder)
        subject, files = _of_traces(path, report, traces=traces)
    if record is not None:
        files |= {f"{bundle.CONTROL}/{name}": content for name, content in files_of_a_run(record)}
    files[bundle.PAGE] = page(report)
    files[bundle.MANIFEST] = encode_document(
        bundle.BundleManifest(bundle.VERSION, time.time(), subject)
    )
    sizes = (
        len(each) if isinstance(each, bytes) else each.stat().st_size for each in files.values()
    )
    if len(files) > bundle.MOST_FILES or sum(sizes) > bundle.MOST_BYTES:
        raise StepscopeError("that is more than a bundle may hold. Leave the traces out.")
    target.parent.mkdir(parents=True, exist_ok=True)
    with (
        atomic_file(target, replace=False) as file,
        zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive,
    ):
        for name, content in files.items():
            if isinstance(content, bytes):
                archive.writestr(name, content)
            else:
                archive.write(content, name)
    return len(files)


def files_of_a_run(record: RunRecord) -> Iterator[tuple[str, Content]]:
    """Lists what a bundle needs of a run.

    The statuses are fixed as they are now. Later, a job that trains would look silent.
    """
    job = [member.status for member in record.roles.members] if record.roles else record.statuses
    yield from files_of_job(record.control, {record.run}, job).items()
    fixed = [msgspec.structs.replace(each, as_of=each.as_of or time.time()) for each in job]
    if accepted := acceptance.entries_in(record.control, []):
        yield CONFIG_NAME, encode_document({"accept": accepted})
    yield "status/bundled.json", encode_document(status.NodeFile(status.VERSION, fixed))


def _of_traces(path: Path, report: Report, *, traces: bool) -> tuple[str, dict[str, Content]]:
    # A digest holds all that a report needs of a trace.
    found = sources.find(path)
    top = found.folder if found.folder.is_dir() else found.folder.parent
    subject = f"{bundle.CAPTURES}/{printable(top.absolute().name)}"
    dumps = torch_dumps.read(found.folder).paths
    paths = [*dumps, *found.samples, *([] if report.ranks else cann_logs.files(path))]
    for each in top.iterdir() if found.folder.is_dir() else ():
        is_a_trace = each in found.sources or each.suffix == ".digest" or each.is_dir()
        if capture.OUR_FILE.fullmatch(each.name) and not is_a_trace:
            paths.append(each)
    paths += [each / numerics.FILE_NAME for each in found.inspections]
    named = {digest.source for digest in report.ranks}
    whole = [each for each in found.sources if traces and each.name in named]
    paths += [file for each in whole for file in (each, *each.rglob("*")) if file.is_file()]
    files: dict[str, Content] = {f"{subject}/{each.relative_to(top)}": each for each in paths}
    for number, digest in enumerate(() if whole else report.ranks):
        name = f"{subject}/rank{digest.rank}.digest"
        name = name if name not in files else f"{subject}/{number}/rank{digest.rank}.digest"
        files[name] = encode_as_unicode(digest)
    return subject, files
