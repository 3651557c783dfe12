"""The ways in which tests and the benchmark use the dashboard's charts, in a Playwright page."""

LOSS = "[data-chart='train/loss']"
_PLOT_LEFT, _PLOT_RIGHT = 54, 12


def painted(tab):
    """Wait until every chart shows the present settings."""
    tab.wait_for_selector("#dashboard[aria-busy=false]")
    tab.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")


def titles(tab):
    painted(tab)
    return tab.locator(".charts h2").all_inner_texts()


def lines(tab, chart=LOSS):
    """Each line of a chart as Vega has drawn it: its colour, its opacity and its values."""
    painted(tab)
    read = """paths => paths.map(path => ({
        color: path.getAttribute("stroke"),
        opacity: Number(path.getAttribute("stroke-opacity")),
        values: path.__data__.mark.items.map(item => item.datum.value),
    }))"""
    return tab.locator(f"{chart} .mark-line path").evaluate_all(read)


def peak(tab):
    return max(value for line in lines(tab) for value in line["values"])


def place(tab, share, chart=LOSS):
    """The point of the screen that is this far along a chart's x axis."""
    figure = tab.locator(f"{chart} figure")
    figure.evaluate("figure => figure.scrollIntoView({block: 'center'})")
    box = figure.bounding_box()
    return box["x"] + _PLOT_LEFT + share * (box["width"] - _PLOT_LEFT - _PLOT_RIGHT), box["y"] + 180


def drag(tab, start, end):
    first, last = place(tab, start), place(tab, end)
    tab.mouse.move(*first)
    tab.mouse.down()
    tab.mouse.move(*last)
    tab.mouse.up()
