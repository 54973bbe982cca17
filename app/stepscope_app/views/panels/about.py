"""What was run: the command, the config, the commit and the versions."""

from __future__ import annotations

import json
import shlex

from stepscope_app.data.hosts import describe_clocks
from stepscope_app.data.run_data import RunData
from stepscope_app.views.base import markup
from stepscope_app.views.base.labels import local_time
from stepscope_app.views.base.markup import Html, tag
from stepscope_app.views.base.view import CardView

MAX_TEXT_CHARS = 20_000
_TIME = "%Y-%m-%d %H:%M:%S %Z"


def about_card(data: RunData) -> Html:
    """Returns a table of the facts that the run's manifest and hosts give."""
    manifest, imported = data.record.manifest, data.record.imported
    command, config = manifest.get("command"), manifest.get("config")
    python = [str(manifest[field]) for field in ("python", "platform") if field in manifest]
    facts = {
        "Run": f"{data.record.name} ({data.record.id})",
        "Imported" if imported else "Started": local_time(manifest["created"], _TIME),
        "Began": local_time(imported.start, _TIME) if imported and imported.clock == "wall" else "",
        "Files": ", ".join(imported.describe_files()) if imported else "",
        "Command": shlex.join(map(str, command)) if isinstance(command, list) else "",
        "Folder": manifest.get("cwd"),
        "Hosts": ", ".join(host.name for host in data.record.hosts.values() if not imported),
        "Clocks": " ".join(describe_clocks(data)),
        "GPUs": ", ".join(event["name"] for event in data.record.events("gpu")),
        "Git commit": manifest.get("git_commit"),
        "Config": json.dumps(config, ensure_ascii=False) if config else "",
        "Environment": _pairs(manifest.get("environment"), "="),
        "Python": " on ".join(python),
        "Packages": _pairs(manifest.get("packages"), " "),
    }
    rows = (
        tag("tr", tag("td.tight.soft", name), tag("td", str(value)[:MAX_TEXT_CHARS]))
        for name, value in facts.items()
        if value
    )
    return markup.table([], rows)


def _pairs(entries: object, separator: str) -> str:
    items = entries.items() if isinstance(entries, dict) else ()
    return ", ".join(f"{name}{separator}{value}" for name, value in items)


class About(CardView):
    card = about_card
