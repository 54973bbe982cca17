"""The timeline's lanes, as plain Bokeh plots, so that the report can hold them too."""
