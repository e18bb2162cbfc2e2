"""The one chart of docs/performance.md."""

from matplotlib.figure import Figure

from bench.rig import figure

LABELS = {"nginx": "nginx+Lua", "haproxy": "HAProxy", "fastapi": "FastAPI"}
TITLES = {
    "one-image": "One image (HAProxy only relays)",
    "many-images": "Eight images (HAProxy only relays)",
    "download": "Download",
    "small": "Small (nginx checks no token)",
}


def draw(results, path):
    chart = Figure((10, 4.4), layout="constrained")
    chart.suptitle("Requests per second on one core; longer is better")
    for axes, (name, title) in zip(chart.subplots(2, 2).flat, TITLES.items(), strict=True):
        rates = dict(sorted(results[name].items(), key=lambda item: item[1]))
        colours = ["#2563c9" if one == "hairproxy" else "#aab2bf" for one in rates]
        bars = axes.barh([LABELS.get(one, one) for one in rates], rates.values(), color=colours)
        axes.bar_label(bars, map(figure, rates.values()), padding=3)
        axes.set_title(title, loc="left", fontsize=10)
        axes.set(xticks=[], xmargin=0.15)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    chart.savefig(path, dpi=110)
