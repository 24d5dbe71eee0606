"""What `"analyse": true` does with a saved trace."""

from pathlib import Path

from stepscope.backends.backend import Backend, PartlyParsed
from stepscope.config.model import Config
from stepscope.native.child_process import run_python

_DIGEST = """\
from pathlib import Path
from stepscope.analysis.digests import store_digest
store_digest(Path(path))
"""


def run(backend: Backend, trace: Path, config: Config) -> str | None:
    """Returns what the result lacks, if it could be parsed only in part."""
    try:
        is_readable, lacks = backend.postprocess(trace, config), None
    except PartlyParsed as error:
        is_readable, lacks = True, str(error)
    if is_readable:
        run_python(_DIGEST, trace)
    return lacks
