"""Libraries that only one kind of output needs."""

from importlib import import_module
from types import ModuleType

from stepscope.errors import StepscopeError


def require(module: str, package: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError:
        raise StepscopeError(f"this output needs {package}: pip install {package}") from None
