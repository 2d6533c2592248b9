"""What the trackers write is read by Python's JSON parser and by TensorBoard."""

import html
import json

import pytest
from jobs import BIN, launch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html
from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data
from tensorboard.util.tensor_util import make_ndarray

TEXT = '<b>*a*</b> "q" \\\n```\n# \u2028 \ufffd'
CONFIG = {"lr": 0.001, "layers": 12, "tied": True, "name": TEXT, "seed": str(2**64 - 1)}
STEPS = [step << 33 for step in range(4)]
LOSSES = [0.25, "NaN", "Infinity", "-Infinity"]
CUT_OFF = '{"time": 1'


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs") / "run"
    folder.mkdir()
    (folder / "metrics.jsonl").write_text(CUT_OFF)
    launch(2, BIN.parent / "tests/bin/probe", "track", folder.parent)
    return folder


def test_json_lines(run):
    earlier, *lines = (run / "metrics.jsonl").read_text().splitlines()
    assert earlier == CUT_OFF
    records = [json.loads(line, parse_constant=pytest.fail) for line in lines]
    times = [record.pop("time") for record in records]
    assert times == pytest.approx([run.stat().st_mtime] * 6, abs=60)
    assert records == [
        {"project": "run", "config": CONFIG},
        *(
            {"step": step, "values": {"loss": loss, "step": step}}
            for step, loss in zip(STEPS, LOSSES, strict=True)
        ),
        {"step": 7, "values": {"sample": TEXT, TEXT: False}},
    ]


def test_tensorboard(run):
    assert len(list(run.glob("events.out.tfevents.*"))) == 1
    events = EventAccumulator(str(run)).Reload()
    assert events.file_version == 2
    assert set(events.Tags()["scalars"]) == {"loss", "step", TEXT}
    losses = events.Scalars("loss")
    assert [event.step for event in losses] == STEPS
    assert [event.value for event in losses] == pytest.approx(list(map(float, LOSSES)), nan_ok=True)
    assert losses[0].wall_time == pytest.approx(run.stat().st_mtime, abs=60)

    (tag,) = events.PluginTagToContent("text")
    (sample,) = events.Tensors(tag)
    shown = markdown_to_safe_html(make_ndarray(sample.tensor_proto).item())
    assert shown == f"<pre><code>{html.escape(TEXT, quote=False)}\n</code></pre>"

    (content,) = events.PluginTagToContent("hparams").values()
    values = parse_session_start_info_plugin_data(content).hparams
    assert {
        key: getattr(value, value.WhichOneof("kind")) for key, value in values.items()
    } == CONFIG
