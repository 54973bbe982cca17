"""What `panel serve app` runs, once for each visitor. `--args --store PATH` names a store."""

import sys

from stepscope_app.views.server.page import serve_page

serve_page(sys.argv[1:])
