"""What `"analyse": true` does with a saved trace."""

from pathlib import Path

from stepscope.backends.backend import Backend
from stepscope.config.model import Config
from stepscope.native.child_process import run_python

_DIGEST = """\
from pathlib import Path
from stepscope.analysis.digests import store_digest
store_digest(Path(path))
"""


def run(backend: Backend, trace: Path, config: Config) -> None:
    if backend.postprocess(trace, config):
        run_python(_DIGEST, trace)
