"""The ready-made charts of TensorBoard's Custom Scalars tab."""

from tensorboard.plugins.custom_scalar import layout_pb2

_CHARTS = {
    "Jumps": {
        "Token distance": "hstats_jump/token/(p50|p99|max)",
        "Token distance without the first token": "hstats_jump/later_pairs/(p50|p99|max)",
        "Step distance": "hstats_jump/step/(p50|p99|max|rounding_floor)",
        "Segment distance": "hstats_jump/segment/(p50|p99|max)",
        "Median norm change by level": r"hstats_norm_change/\w+/p50",
        "Median norm by block": r"hstats_norm/layer_\d+",
    },
    "Loss by position": {
        "Mean loss and fitted floor (nats)": r"hstats_loss/\w+/(mean|floor)",
        "Power-law exponent": r"hstats_loss/\w+/alpha",
        "In-context score (nats)": r"hstats_loss/\w+/in_context",
        "Mean log Z": r"hstats_loss/\w+/log_z",
    },
    "Layer JSD": {
        "JSD to the last block (bits)": r"hstats_jsd/layer_\d+",
        "Deep-thinking ratio and settling depth": r"hstats_jsd/\w*(deep_thinking_ratio|settling_depth)",
    },
    "Stability": {
        "Largest attention logit": "hstats_attention/max_logit",
        "Lowest attention entropy": "hstats_attention/min_entropy",
        "Largest update, as a share of the weights": "hstats_update/max_ratio",
        "Gradient norm": "hstats_gradient/norm",
    },
    "Alerts and cost": {"Alerts so far": "hstats_alerts/count", "Share of wall time": "hstats_cost/share"},
}
_OPT_IN_CHARTS = {
    "Rewinds": {"Steps undone": "hstats_rewind/steps_undone", "Factor on the rate": "hstats_rewind/lr_factor"},
    "Data": {"Loss by source (nats)": "hstats_source/.+/loss", "What is trained": r"hstats_data/\w+"},
    "Experts": {"Largest load": "hstats_router/max_load"},
    "Trajectories": {
        "Last move": "hstats_path/last_move",
        "Explained variance and mean cosine": "hstats_path/(explained_variance|mean_cosine)",
    },
    "Decoding": {"Accuracy and settling": r"hstats_decoding/\w+"},
}


def layout() -> bytes:
    """A run has room for one layout, so this one matches the tags of every callback `name`."""
    categories = [
        layout_pb2.Category(
            title=title,
            closed=title in _OPT_IN_CHARTS,
            chart=[
                layout_pb2.Chart(title=name, multiline=layout_pb2.MultilineChartContent(tag=[f"^(.+/)?{tags}$"]))
                for name, tags in charts.items()
            ],
        )
        for title, charts in (_CHARTS | _OPT_IN_CHARTS).items()
    ]
    return bytes(layout_pb2.Layout(category=categories).SerializeToString())
