"""A wrong pipeline file ends start-up with its line and its field."""

import pytest

from tailrace_gateway.pipelines.definition.files import load_files
from tailrace_gateway.pipelines.service import Pipelines
from tailrace_gateway.pipelines.transform import Transform
from tailrace_gateway.settings import PipelineSettings
from tailrace_shared.bus.kafka.names import TopicNames
from tailrace_shared.bus.kafka.settings import KafkaSettings
from tailrace_shared.errors import StartupError
from tests.support import pipelines
from tests.support.frontends import make_frontend

GOOD = """\
input:
  topic: tickets
request:
  type: chat
  body:
    messages:
      - role: user
        content: "Résumé: {{ value.text }}"
    max_tokens: 8
output:
  topic: sorted
"""


def load(*paths):
    return load_files(PipelineSettings(pipeline=tuple(map(str, paths))), TopicNames("tailrace"))


def edited(tmp_path, old, new):
    assert old in GOOD
    path = tmp_path / "p.yaml"
    path.write_text(GOOD.replace(old, new, 1))
    return path


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("  topic: tickets", "  topik: tickets", "line 2: input.topik: there is no such field"),
        ("  type: chat\n", "", "line 3: request.type: it is missing"),
        ("type: chat", "type: talk", "line 4: request.type: Input should be 'chat'"),
        ("tickets", "tickets\n  topic: b", "line 3: input.topic: it is given twice"),
        ("tickets", "a b", "line 2: input.topic: a topic's name has"),
        ("tickets", "tickets\n  start: soon", "line 3: input.start: must be earliest, latest or"),
        ("tickets", "tickets\n  format: avro", "line 3: input.format: it needs --schema-registry"),
        ("tickets", "tickets\n  filter: value.a ==", "line 3: input.filter: the template is wrong"),
        ("tickets", "tickets\n  filter: a {{ key }}", "line 3: input.filter: must be one expr"),
        ("tickets", "tickets\n  filter:", "line 3: input.filter: it is empty"),
        ("tickets", "tailrace.dead-letters", "failures.topic: tailrace.dead-letters is the pipe"),
        ("sorted", "tickets", "line 11: output.topic: tickets is the pipeline's own input"),
        ("sorted", "tailrace.control", "line 11: output.topic: Tailrace or Kafka uses"),
        ("sorted", "sorted\n  subject: a", "line 12: output.subject: it does not apply to"),
        ("sorted", "sorted\n  keep: id", "line 12: output.keep: must be all, or a list"),
        ("sorted", "sorted\n  fields: {a: '{{ b }}'}", "line 12: output.fields.a: b is not one of"),
        ("sorted", "sorted\nname: a.b", "line 12: name: 'a.b' is not 1 to 80"),
        ("sorted", "sorted\nversion: 2", "line 12: version: Input should be 1"),
        ("value.text", "valu.text", "line 8: request.body.messages.0.content: valu is not one"),
        ("value.text", "value | nope", "line 8: request.body.messages.0.content: the template is"),
        ('"Résumé: {{ value.text }}"', "{{ value }}", "line 8: this is not valid YAML: a value"),
        ("role: user", "role: '{{ key }}'", "line 7: request.body.messages.0.role: only a message"),
        ("max_tokens: 8", "max_token: 8", "line 9: request.body.max_token: a request of the type"),
        ("max_tokens: 8", "max_tokens: -1", "line 9: request.body.max_tokens: Input should be"),
        ("max_tokens: 8", "stream: true", "line 9: request.body.stream: a record has one answer"),
        ("max_tokens: 8", "seed: 2026-01-01", "line 9: request.body.seed: must be a JSON value"),
        ("  topic: sorted", "\ttopic: sorted", "line 11: this is not valid YAML"),
        (GOOD, "", "line 1: the file: must be a mapping"),
        (GOOD, "a: &a [*a]", "is not valid YAML"),
    ],
    ids=lambda each: each[-25:],
)
def test_a_fault_is_named_with_its_line(tmp_path, old, new, message):
    with pytest.raises(StartupError, match=r"p\.yaml") as raised:
        load(edited(tmp_path, old, new))
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("type: chat", "type: chat\n  model: other", "line 5: request.model: must be one of"),
        ("max_tokens: 8", "top_p: 7", "line 9: request.body.top_p"),
        ("role: user", "role: ghost", "line 6: request.body.messages: .*no ghosts"),
        ("type: chat", "type: chat\n  schema: {type: nope}", "line 5: request.schema"),
    ],
)
async def test_what_the_model_would_refuse_of_every_record_ends_start_up(
    tmp_path, model, old, new, message
):
    [file] = load(edited(tmp_path, old, new))
    with pytest.raises(StartupError, match=message):
        await Transform(file, make_frontend(model), None).prepare()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_windows_saved_means_the_same(tmp_path, encoding):
    [clean] = load(edited(tmp_path, "", ""))
    (tmp_path / "p.yaml").write_text(GOOD, encoding=encoding, newline="\r\n")
    [saved] = load(tmp_path / "p.yaml")
    assert saved.spec == clean.spec


def test_files_may_form_a_chain_but_no_loop_and_share_no_name(tmp_path):
    first = pipelines.save(tmp_path, "a")
    second = pipelines.save(tmp_path, "b", input={"topic": "t-a-out"})
    third = pipelines.save(tmp_path, "c", input={"topic": "t-b-out"}, output={"topic": "t-a-in"})
    assert [each.tenant for each in load(first, second)] == ["pipeline-a", "pipeline-b"]
    with pytest.raises(StartupError, match="t-a-in leads through other pipelines"):
        load(first, second, third)
    with pytest.raises(StartupError, match="another pipeline is named a"):
        load(first, first)


@pytest.mark.parametrize("flags", [{"pipeline": ("a.yaml",)}, {"exactly_once": True}])
def test_the_flags_are_refused_without_kafka(flags):
    with pytest.raises(StartupError, match="need --kafka"):
        Pipelines(PipelineSettings(**flags), KafkaSettings())
