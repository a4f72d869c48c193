"""What TensorBoard's stock tabs show of a record."""

import re
import struct
from collections.abc import Iterator

import numpy as np
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary, SummaryMetadata
from tensorboard.compat.proto.tensor_pb2 import TensorProto
from tensorboard.compat.proto.types_pb2 import DT_STRING
from tensorboard.plugins.custom_scalar import metadata as custom_scalars

from lightning_hstats.outputs.layout import layout
from lightning_hstats.outputs.text import alert_markdown, checks_markdown, finding_markdown, rewind_markdown
from lightning_hstats.records.alerts import Alert, Incident
from lightning_hstats.records.base import Record, Start
from lightning_hstats.records.findings import Checked, Found
from lightning_hstats.records.jumps import Distribution, Jumps
from lightning_hstats.records.layers import shown_layers
from lightning_hstats.records.rewinds import Rewound

_BLOCKS = 4  # that get a stock histogram; the record holds all
_BUCKETS = 64  # TensorBoard draws 30


def stock_summary(record: Record, prefix: str, with_scalars: bool = True) -> Summary:
    """A record's scalars, and its histograms, text or layout."""
    scalars = record.scalars() if with_scalars else {}
    values = [Summary.Value(tag=prefix + tag, simple_value=value) for tag, value in scalars.items()]
    values += [Summary.Value(tag=prefix + tag, histo=histogram) for tag, histogram in histograms(record)]
    if isinstance(record, Incident):
        values.append(_string(prefix + text_tag(record), "text", alert_markdown(record.alert).encode()))
    elif isinstance(record, Rewound):
        values.append(_string(prefix + text_tag(record), "text", rewind_markdown(record.event).encode()))
    elif isinstance(record, Found):
        values.append(_string(prefix + text_tag(record), "text", finding_markdown(record.finding).encode()))
    elif isinstance(record, Checked):
        values.append(_string(f"{prefix}hstats_checks", "text", checks_markdown(record).encode()))
    elif isinstance(record, Start):
        values.append(_string(custom_scalars.CONFIG_SUMMARY_TAG, custom_scalars.PLUGIN_NAME, layout()))
    return Summary(value=values)


def image_summary(tag: str, png: bytes) -> Summary:
    """A picture for the Images tab."""
    width, height = struct.unpack(">II", png[16:24])
    image = Summary.Image(height=height, width=width, colorspace=3, encoded_image_string=png)
    return Summary(value=[Summary.Value(tag=tag, image=image)])


def alert_tag(alert: Alert) -> str:
    """Each alert has its own tag, because TensorBoard keeps only ten texts or images of one."""
    return f"hstats_alerts/step_{alert.step:07d}_" + re.sub(r"\W", "_", f"{alert.kind}_{alert.signal}")


def text_tag(record: Incident | Rewound | Found) -> str:
    if isinstance(record, Incident):
        return alert_tag(record.alert)
    if isinstance(record, Rewound):
        return f"hstats_alerts/step_{record.event.step:07d}_rewind"
    return f"hstats_findings/{record.finding.check}"


def _string(tag: str, plugin: str, content: bytes) -> Summary.Value:
    return Summary.Value(
        tag=tag,
        metadata=SummaryMetadata(plugin_data=SummaryMetadata.PluginData(plugin_name=plugin)),
        tensor=TensorProto(dtype=DT_STRING, string_val=[content]),
    )


def histograms(record: Record) -> Iterator[tuple[str, HistogramProto]]:
    """A record's histograms, each with its tag."""
    if not isinstance(record, Jumps):
        return
    kinds = [("norm", record.norm, _BLOCKS)]
    kinds += [(f"jump/{level}", values, _BLOCKS) for level, values in record.distance.items()]
    kinds += [(f"norm_change/{level}", values, 1) for level, values in record.norm_change.items()]
    for kind, values, most in kinds:
        if values.last_layer is not None:
            for layer in shown_layers(values.last_layer + 1, _BLOCKS)[-most:]:
                if values.counts[layer].any():
                    yield f"hstats_log10_{kind}/layer_{layer:02d}", _histogram(values, layer)


def _histogram(values: Distribution, layer: int) -> HistogramProto:
    """Of log10 values, since the stock view has linear bins and one outlier would squeeze the rest into one."""
    used = np.flatnonzero(values.counts[layer])
    counts = values.counts[layer, used[0] : used[-1] + 1].astype(float)
    edges = values.log10_edges[used[0] : used[-1] + 2]
    middles = (edges[1:] + edges[:-1]) / 2
    starts = np.arange(0, len(counts), -(-len(counts) // _BUCKETS))
    return HistogramProto(
        min=edges[0],
        max=edges[-1],
        num=counts.sum(),
        sum=(counts * middles).sum(),
        sum_squares=(counts * middles**2).sum(),
        bucket_limit=[*edges[starts[1:]].tolist(), edges[-1]],
        bucket=np.add.reduceat(counts, starts).tolist(),
    )
