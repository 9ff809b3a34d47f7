"""Draws the speeds."""


def draw_chart(speeds, file):
    """`speeds` has, for each model, our speed over each peer's. Up to two peers that ran every model are drawn."""
    from matplotlib import pyplot, rcParams

    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "axes.spines.top": False, "axes.spines.right": False})
    figure, axes = pyplot.subplots(figsize=(7, 1 + 0.34 * len(speeds)), layout="constrained")
    common = [peer for peer in next(iter(speeds.values())) if all(peer in each for each in speeds.values())]
    for n, peer in enumerate(common[:2]):
        places = [row + 0.4 * n - 0.2 for row in range(len(speeds))]
        bars = axes.barh(places, [each[peer] for each in speeds.values()], 0.38, label=f"over {peer}")
        axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(speeds)), list(speeds))
    axes.set(xlabel="speed of the generated C; right of the line is faster", ylim=(len(speeds) - 0.5, -0.5))
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(file, metadata={"Date": None, "Creator": None, "Type": None, "Format": None})
