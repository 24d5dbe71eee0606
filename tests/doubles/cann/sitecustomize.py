"""Stands in for libascend_dump_parser.so, which gives msaccucmp a dump's header as JSON."""

import ctypes
import json
import sys
from types import SimpleNamespace


def parse(data, size, path):
    from dumps import header_class
    from google.protobuf.json_format import MessageToDict

    content = ctypes.string_at(data, size.value)
    header = header_class().FromString(content[8 : 8 + int.from_bytes(content[:8], "little")])
    fields = MessageToDict(header, preserving_proto_field_name=True)
    for tensor in (*fields.get("input", ()), *fields.get("output", ())):
        tensor |= {name: int(value) for name, value in tensor.items() if isinstance(value, str)}
    with open(path, "w") as file:
        json.dump(fields, file)
    return 0


def load(name, *args, real=ctypes.CDLL, **kwargs):
    if str(name).endswith("libascend_dump_parser.so"):
        return SimpleNamespace(ParseDumpProtoToJson=parse)
    return real(name, *args, **kwargs)


if any(argument.endswith("msaccucmp.py") for argument in sys.orig_argv):
    ctypes.CDLL = load
