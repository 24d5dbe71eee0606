import pytest
from harness import names, python, steps_in, write_config

ENGINE = """
import torch

class Engine:
    def decode(self, depth=1):
        "Its own words."
        return self.decode(depth - 1) if depth else torch.ones(2).sum()

    @staticmethod
    async def serve():
        return torch.ones(2).sum()
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "shop").mkdir()
    (tmp_path / "shop/__init__.py").touch()
    (tmp_path / "shop/engine.py").write_text(ENGINE)
    write_config(tmp_path / "control", {"start_step": 3, "active": 2})
    return lambda name, call: python(
        f"import asyncio\nfrom shop.engine import Engine\nfor _ in range(9): assert {call} == 2\n"
        "assert Engine.decode.__doc__ == 'Its own words.'",
        cwd=tmp_path,
        PROF_CONFIG_PATH="control",
        STEPSCOPE_STEP=name,
    )


@pytest.mark.parametrize(
    ("method", "call"),
    [
        ("decode", "Engine().decode()"),
        ("serve", "asyncio.run(Engine.serve())"),
        ("decode", "__import__('torch').compile(lambda: Engine().decode(), backend='eager')()"),
    ],
)
def test_any_callable_is_the_step(run, tmp_path, method, call):
    run(f"shop.engine:Engine.{method}", call)
    (trace,) = tmp_path.glob("*/rank0.pt.trace.json")
    assert steps_in(trace) == [3, 4] and names(trace, "cpu_op").count("aten::ones") == 2


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("shop.engine:Engine.decod", 'Did you mean "decode"?'),
        ("shop.engine:engine.decode", 'Did you mean "Engine"?'),
        ("shop.engines:Engine.decode", 'Did you mean "shop.engine"?'),
        ("shopp.engine:Engine.decode", 'Did you mean "shop"?'),
        ("shop.engine:Engine", "not a function or a method"),
        ("shop.engine.Engine.decode", "expected package.module:Class.method"),
    ],
)
def test_a_wrong_name_is_reported_with_the_nearest(run, name, message):
    said = run(name, "Engine().decode()").stderr
    assert message in said and said.count("stepscope:") == 1
