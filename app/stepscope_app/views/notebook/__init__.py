"""Views inline in a notebook, with nothing from the internet."""

from stepscope_app.views.notebook.following import new_selection
from stepscope_app.views.notebook.frontend import load_libraries
from stepscope_app.views.notebook.layout import VIEWS, notebook_view

__all__ = ["VIEWS", "load_libraries", "new_selection", "notebook_view"]
