"""What was run: the command, the config, the commit and the versions."""

from __future__ import annotations

import json
import shlex
import time
from typing import Any

from stepscope_app.data.hosts import describe_clocks
from stepscope_app.data.run_data import RunData
from stepscope_app.views.base import markup
from stepscope_app.views.base.markup import Html, tag
from stepscope_app.views.base.surface import Surface
from stepscope_app.views.base.view import View

MAX_TEXT_CHARS = 20_000


def about_card(data: RunData) -> Html:
    manifest, imported = data.record.manifest, data.record.imported

    def pairs(field: str, between: str) -> str:
        entries = manifest.get(field)
        return (
            ", ".join(f"{name}{between}{value}" for name, value in entries.items())
            if isinstance(entries, dict)
            else ""
        )

    command = manifest.get("command")
    facts = {
        "Run": f"{data.record.name} ({data.record.id})",
        "Imported" if imported else "Started": _local_time(manifest["created"]),
        "Began": _local_time(imported.start) if imported and imported.clock == "wall" else "",
        "Files": ", ".join(imported.describe_files()) if imported else "",
        "Command": shlex.join(map(str, command)) if isinstance(command, list) else "",
        "Folder": manifest.get("cwd"),
        "Hosts": ", ".join(host.name for host in data.record.hosts.values() if not imported),
        "Clocks": " ".join(describe_clocks(data)),
        "GPUs": ", ".join(event["name"] for event in data.record.events("gpu")),
        "Git commit": manifest.get("git_commit"),
        "Config": json.dumps(manifest["config"], ensure_ascii=False)
        if manifest.get("config")
        else "",
        "Environment": pairs("environment", "="),
        "Python": " on ".join(
            str(manifest[field]) for field in ("python", "platform") if field in manifest
        ),
        "Packages": pairs("packages", " "),
    }
    rows = (
        tag("tr", tag("td.tight.soft", name), tag("td", str(value)[:MAX_TEXT_CHARS]))
        for name, value in facts.items()
        if value
    )
    return markup.table([], rows)


def _local_time(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(moment))


class About(View):
    follows = ("diagnosis",)

    def build(self) -> Any:
        return Surface()

    def draw(self) -> None:
        self.layout.display(about_card(self.data))
