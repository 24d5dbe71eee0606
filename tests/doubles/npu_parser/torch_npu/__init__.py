"""What the child that parses a result imports: the wheel in $NPU_WHEEL, over the double.

With no CANN toolkit the wheel's own parser runs, and fails. $NPU_PARSED names a real parsed result
that stands in for the toolkit's work, after the wheel's own checks of the folder.
"""

import os
import shutil

import npu_native

npu_native.import_torch_npu(os.environ["NPU_WHEEL"])


def run_parser(self):
    from torch_npu.profiler.analysis.prof_view.cann_parse._cann_export import CANNExportParser

    paths = {"profiler_path": self._profiler_path, "output_path": self._output_path}
    CANNExportParser("export", paths)._check_msprof_profile_path_is_valid()
    shutil.copytree(os.environ["NPU_PARSED"], self._output_path, dirs_exist_ok=True)


if "NPU_PARSED" in os.environ:
    from torch_npu.profiler.analysis._profiling_parser import ProfilingParser

    ProfilingParser.run_parser = run_parser
