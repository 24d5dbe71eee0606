"""What is redacted, what is not, and who may read what we create."""

from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stepscope.classify import Place
from stepscope.protocol.notes import in_whole_words
from stepscope.report.source_lines import source_of
from stepscope.util.redaction import redacted, redacted_command

SECRET = "Zq7wX2kP9vLm"
WITH_A_SECRET = [
    "could not connect to postgres://me:{}@db:5432/a",
    "redis://:{}@cache",
    "https://{}@github.com/a/b.git",
    "mysql://me:p@ss/{}@db/a",
    "403 for url: https://b.s3.amazonaws.com/a.pt?X-Amz-Expires=9&X-Amz-Signature={}",
    "Max retries exceeded with url: /a.pt?sv=2020&sig={} (Caused by ...)",
    "https://hooks.slack.com/services/T000/B000/{}",
    "Server=db;Uid=me;Pwd={};Database=a",
    "host=db password={} dbname=a",
    "{{'user': 'me', 'password': '{} and more'}}",
    '{{\\"api_key\\": \\"{}\\"}}',
    "Authorization: Bearer {}",
    "Invalid token: {}",
    "Incorrect API key provided: sk-proj-{}abcd",
    "Command '['mysql', '--password', '{}']' returned non-zero exit status 1",
    'run(["tool","--password","{}"])',
    "Command '['curl', '-u', 'me:{}']' failed",
    "mysql -p{} -h db",
    "cannot reach me:{}@db",
    "Cookie: a=1; session={}",
    "AWS_SECRET_ACCESS_KEY={}",
    'wandb.login(key="{}")',
    'login("hf_{}abcdefgh")',
    'os.environ["DB_PASSWORD"] = "{}"',
    'requests.get(url, auth=("me", "{}"))',
    "-----BEGIN RSA PRIVATE KEY-----\n{}\n",
]
WITH_NONE = [
    "KeyError: 'accuracy'",
    'Missing key(s) in state_dict: "layer1.0.conv1.weight", "fc2.bias"',
    "Unexpected key: encoder.layer11.output, pad_token_id=0, max_tokens: 4096, token: '<pad>'",
    "CUDA out of memory. Tried to allocate 2.00 GiB. See https://pytorch.org/docs/stable/a.html#b",
    "Connection closed by peer [10.0.0.1]:29500, tcp://node1:29500",
    "undefined symbol: _ZN3c104cuda9SetDeviceEi2at6Tensor5torch8autograd",
    "No such file: '/hub/snapshots/0e9e39f249a16976918f6564b8830bc894c89659/config.json'",
    "tensors saved in the backward pass: see above; bypass=1",
    'File "/job/train.py", line 3, in forward',
    "sorted(rows, key=lambda row: row.step1234)",
    "g++ -pthread -pedantic -p 8080:80, python -u train.py",
    "Invalid name Qwen2_5_VLForConditionalGeneration",
]


@pytest.mark.parametrize("text", WITH_A_SECRET)
def test_a_secret_is_hidden_once(text):
    hidden = redacted(text.format(SECRET))
    assert SECRET not in hidden and redacted(hidden) == hidden


@pytest.mark.parametrize("text", WITH_NONE)
def test_other_text_stays(text):
    assert redacted(text) == text


@given(st.integers(950, 1010), st.integers(950, 1010))
def test_a_long_message_is_not_cut_within_a_secret(before, after):
    url = f" postgres://me:{SECRET}@db "
    hidden = redacted(in_whole_words("a" * before + url + "b " * 99 + url + "c" * after))
    assert SECRET[:3] not in hidden and SECRET[-3:] not in hidden


def test_the_text_after_a_header_stays():
    assert redacted("Authorization: Basic YTpi; epoch=3") == "Authorization: (hidden); epoch=3"


def test_a_command_keeps_all_but_its_secrets():
    words = ["main.py", "--lr", "3", "--hf-token", "a", "--db_password=b", "--max_tokens", "9"]
    assert " ".join(redacted_command(words)) == (
        "main.py --lr 3 --hf-token (hidden) --db_password=(hidden) --max_tokens 9"
    )


@pytest.mark.parametrize(
    "command",
    [
        "curl -u me:{} x",
        "curl --user me:{} x",
        "curl -H Authorization: Bearer {} x",
        "tool --auth {}abcd x",
        "tool password = {} x",
    ],
)
def test_a_secret_is_hidden_by_the_words_before_it(command):
    words = command.format(SECRET).split()
    hidden = redacted_command(words)
    assert SECRET not in " ".join(hidden) and redacted_command(hidden) == hidden
    assert (len(hidden), hidden[0], hidden[-1]) == (len(words), words[0], "x")


def test_a_page_has_no_secret_of_the_source(tmp_path):
    (script := tmp_path / "train.py").write_text(f"PASSWORD = '{SECRET}'\nconnect()\n")
    place = Place("<module>", "train.py", 2)
    lines = source_of(place, SimpleNamespace(source_files={str(place): str(script)})).lines
    assert lines[:2] == ["PASSWORD = (hidden)", "connect()"]


def test_a_capture_is_as_closed_as_the_control_folder(job, tmp_path):
    trace = job.capture(active=1, prof_dir=str(tmp_path / "new/traces"))
    assert {folder.stat().st_mode & 0o777 for folder in trace.parents[:3]} == {0o700}
