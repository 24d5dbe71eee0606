"""Writes dump files, with Google's protobuf for the header."""

import runpy
import sys
from functools import cache
from unittest.mock import patch

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from harness import vendor_wheel

FORMATS = {
    "NCHW": 0,
    "NHWC": 1,
    "ND": 2,
    "NC1HWC0": 3,
    "FRACTAL_Z": 4,
    "HWCN": 16,
    "C1HWNCoC0": 25,
    "NDHWC": 27,
    "FRACTAL_NZ": 29,
    "NCDHW": 30,
    "NDC1HWC0": 32,
    "FRACTAL_Z_3D": 33,
}
_TYPE_NAMES = "float32 float16 int8 uint8 int16 uint16 int32 int64 uint32 uint64 bool float64"
TYPES = {name: n for n, name in enumerate(_TYPE_NAMES.split(), 1)}
TYPES |= {"complex64": 16, "complex128": 17}
_TENSOR = "data_type format shape:Shape {}data:bytes size original_shape:Shape sub_format address"
_SCHEMA = {
    "Shape": "dim*",
    "Origin": "name:string output_index data_type format",
    "Input": _TENSOR.format(""),
    "Output": _TENSOR.format("original_op:Origin "),
    "Buffer": "kind data:bytes size",
    "Header": "version:string dump_time output*:Output input*:Input buffer*:Buffer op_name:string "
    "attr:bytes space*:Buffer",
}


@cache
def header_class():
    file = descriptor_pb2.FileDescriptorProto(name="dump.proto", syntax="proto3")
    for message_name, fields in _SCHEMA.items():
        message = file.message_type.add(name=message_name)
        for number, text in enumerate(fields.split(), 1):
            name, _, kind = text.partition(":")
            field = message.field.add(name=name.rstrip("*"), number=number)
            field.label = field.LABEL_REPEATED if "*" in name else field.LABEL_OPTIONAL
            field.type = getattr(field, f"TYPE_{kind.upper() or 'UINT64'}", field.TYPE_MESSAGE)
            if kind in _SCHEMA:
                field.type_name = kind
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Header"))


def tensor(array, layout="ND", original=(), **changes):
    fields = {
        "data_type": TYPES[array.dtype.name],
        "format": FORMATS.get(layout, layout),
        "shape": {"dim": changes.pop("shape", array.shape)},
        "original_shape": {"dim": original},
        "size": array.nbytes,
    }
    return fields | changes, b"" if "data" in changes else array.tobytes()


def write(path, inputs=(), outputs=(), tail=b"", **fields):
    described = {"input": [t[0] for t in inputs], "output": [t[0] for t in outputs]}
    header = header_class()(**{"version": "2.0"} | described | fields).SerializeToString()
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "wb") as file:
        file.writelines([len(header).to_bytes(8, "little"), header])
        file.writelines([*(t[1] for t in (*inputs, *outputs)), tail])
    return path


def toolkit():
    return vendor_wheel("mindstudio_probe-26.2.0") / "msprobe/msaccucmp"


def vendor_converter(source, target):
    script = toolkit() / f"format_manager/builtin_format_convert/convert_{source}_to_{target}.py"
    with patch.object(sys, "path", [*sys.path, str(toolkit())]):
        return runpy.run_path(str(script))["convert"]


def numbered(*shape, dtype=np.int32):
    """No two values are the same, so any that is misplaced shows."""
    return np.arange(1, np.prod(shape) + 1).astype(dtype).reshape(shape)
