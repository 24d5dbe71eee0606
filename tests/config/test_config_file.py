import json

import jsonschema
import pytest
from harness import ROOT
from hypothesis import given
from hypothesis import strategies as st

from stepscope.config import text
from stepscope.config.loader import from_bytes, from_data, load, schema, template
from stepscope.config.schema import ConfigSchema
from stepscope.errors import ConfigError

CLEAN = """{
  "start_step": 5,
  "with_stack": true,
  "prof_dir": "a//b,}#c",
  "activities": ["CPU"],
  "experimental_config": {"profiler_level": "Level1", "gc_detect_threshold": null}
}"""
AS_SAVED = {
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 with no bom": CLEAN.encode("utf-16-be"),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "comments": ('// a "\n/* b\n } */' + CLEAN.replace("5,", "5, # c")).encode(),
    "trailing commas": CLEAN.replace('"]', '",]').replace("}\n}", ",}, // last\n}").encode(),
    "quoted": CLEAN.replace("5", '" 5"')
    .replace("true", '"TRUE"')
    .replace("null", '"None"')
    .encode(),
    "case": CLEAN.replace("CPU", "cpu").replace("Level1", "LEVEL1").encode(),
    "python words": CLEAN.replace("true", "True").replace("null", "None").encode(),
    "pasted spaces": CLEAN.replace("  ", "\u00a0").encode(),
    "lone value": CLEAN.replace('["CPU"]', '"CPU"').encode(),
}


@pytest.mark.parametrize("form", AS_SAVED)
def test_a_file_as_people_save_it_reads_as_the_clean_one(form):
    assert from_bytes(AS_SAVED[form]) == from_data(json.loads(CLEAN))


@pytest.mark.parametrize(
    ("content", "parts"),
    [
        ('{"with_stacks": true}', ['"with_stacks"', "true", 'Did you mean "with_stack"?']),
        ('{"Active": 2}', ['Did you mean "active"?']),
        ('{"with_stack": "ture"}', ['"with_stack" is "ture"', 'Did you mean "true"?']),
        ('{"activities": ["CUAD"]}', ['"activities" is "CUAD"', 'Did you mean "CUDA"?']),
        ('{"experimental_config": {"l2cache": 1}}', ['Did you mean "l2_cache"?']),
        ('{"experimental_config": {"profiler_level": "Lvl1"}}', ['Did you mean "Level1"?']),
        ('{"l2_cache": true}', ['belongs inside "experimental_config"']),
        ('{"active": 0}', ['"active" is 0: expected at least 1']),
        ('{"active": true}', ['"active" is true: expected a number']),
        ('{"active": 2.5}', ["expected a whole number"]),
        ('{"start_step": "1.000"}', ["no separators"]),
        ('{"start_step": -2}', ["expected at least -1"]),
        ('{"active": 5, "every": 3}', ['"every" is 3']),
        ('{"active": 1, "active": 2}', ["given twice"]),
        ('{"rank_list": "0-99999999"}', ["range of ranks"]),
        ('{"version": 2}', ['"version" is 2']),
        ('{"metadata": {"traceEvents": 1}}', ['"traceEvents"']),
        ('{"metadata": {"a": 1e999}}', ["finite"]),
        ('{"prof_dir": "a\\u0000"}', ["control character"]),
        ("{'active': 1}", ["line 1, column 2", "double quotes"]),
        ('/* a\n b */ {"active" 1}', ["line 2, column 17"]),
        ("[1]", ["expected a JSON object"]),
        ("[" * 100_000, ["nested too deeply"]),
        (" " * text.MAX_BYTES + "{}", ["1 MiB"]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_refusal_names_the_cause(content, parts):
    with pytest.raises(ConfigError) as refusal:
        from_bytes(content.encode())
    assert all(part in str(refusal.value) for part in parts), refusal.value


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_every_half_written_file_is_given_time(encoding):
    whole = CLEAN.encode(encoding)
    for length in range(len(whole)):
        with pytest.raises(ConfigError) as refusal:
            from_bytes(whole[:length])
        assert refusal.value.settle_s > 0


def test_defaults_are_torch_npus():
    config = from_bytes(template())
    assert config.values == from_data({}).values
    assert (config.start_step, config.warmup, config.active, config.prof_dir) == (0, 0, 1, "./")
    assert config.experimental_config["data_simplification"]
    assert from_data({"rank_list": [1]}).selects(0)
    assert not from_data({"rank_list": "1,3-4", "is_rank": True}).selects(2)


def test_only_an_endless_series_has_a_default_disk_cap():
    assert from_data({"every": 5, "repeat": 3}).disk_cap_mb is None
    assert from_data({"every": 5}).disk_cap_mb == 10_240


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3)
    ),
    max_leaves=5,
)


@given(
    st.binary(max_size=60)
    | st.dictionaries(st.sampled_from(list(ConfigSchema.model_fields)), json_values, max_size=3)
)
def test_any_input_is_a_config_that_survives_a_round_trip_or_a_refusal(given_input):
    raw = given_input if isinstance(given_input, bytes) else json.dumps(given_input).encode()
    try:
        config = from_bytes(raw)
    except ConfigError as refusal:
        assert str(refusal).endswith((".", "?"))
    else:
        assert from_data(config.given) == config


@given(st.dictionaries(st.text(), st.text()))
def test_cleaning_never_touches_text_in_quotes(data):
    assert text.parse(json.dumps(data, ensure_ascii=False).encode()) == data


def test_the_shipped_schema_is_current():
    assert json.loads((ROOT / "configs/profiler_config.schema.json").read_text()) == schema()


@pytest.mark.parametrize("example", sorted(ROOT.glob("configs/*.jsonc")), ids=lambda p: p.name)
def test_examples_fit_the_model_and_the_schema(example):
    assert load(example).given
    jsonschema.validate(text.parse(example.read_bytes()), schema())
