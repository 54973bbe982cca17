"""Reads the timeline's lanes in a real browser. A lane is named by its class, as "LatencyLane"."""

_FIND = """
    const views = [...(window.Bokeh?.index.all_views() ?? [])]
    const view = views.find((one) => one.model.name == "timeline"), plot = view?.model
    const band = view?.shadow_el.querySelector(`[data-lane=${lane}]`)
"""


def drawn(page, lane, column):
    """Returns one column ("left", "x", "text") of a lane's marks; none until the lane is drawn."""
    code = """
        if (!band) return []
        const isInside = (y) => {
            const pixels = y * plot.frame_height - band.offsetTop
            return pixels > -1 && pixels < band.offsetHeight + 1
        }
        return plot.renderers.flatMap(({data_source: {data}}) =>
            [...(data[column] ?? [])].filter((_, row) =>
                isInside(data.top?.[row] ?? data.y?.[row] ?? data.ys[row][0])))
    """
    return page.evaluate(f"([lane, column]) => {{{_FIND}{code}}}", [lane, column])


def grid_lines(page, lane):
    """Returns the x of each grid line; none until the lane is drawn."""
    code = """
        const grid = band && Bokeh.index.find_one(plot.center.find((part) => part.type == "Grid"))
        return grid?.grid_coords("major", false)[0].map((line) => line[0]) ?? []
    """
    return page.evaluate(f"(lane) => {{{_FIND}{code}}}", lane)


def point_in(page, lane, share):
    """Returns where on the screen a lane is, this share of the way along its x axis."""
    page.locator(f"[data-lane={lane}]").first.wait_for()
    code = """
        band.scrollIntoView({block: "center"})
        const {left, top, width, height} = band.getBoundingClientRect()
        return [left + share * width, top + height / 2]
    """
    return page.evaluate(f"([lane, share]) => {{{_FIND}{code}}}", [lane, share])
