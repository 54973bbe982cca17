"""Xid errors, a GPU that is lost, and a driver that does not answer."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from stepscope.store.events import Event
from stepscope_app.data.contents import Has
from stepscope_app.data.run_data import RunData
from stepscope_app.findings.common import locate, phrases
from stepscope_app.findings.common.kind import Controls, Kind, needs
from stepscope_app.findings.common.model import ERROR, INFO, Finding
from stepscope_app.findings.detectors.resources.gpus import gpu_name, used_gpus

KIND = Kind("gpu_error", "GPU error", rank=50, controls=Controls())
XID_ADVICE = (
    "The driver does not say which process it hit. Look the number up in NVIDIA's Xid catalogue,"
    " and read `dmesg`."
)
LOST_ADVICE = "Check its cooling and power supply. The machine may need a reboot."
MEANINGS = {
    13: "a fault in a running program",
    31: "an illegal memory access",
    48: "an uncorrectable memory error",
    79: "it has fallen off the bus",
}


@needs(Has.RESOURCES)
def detect(data: RunData, limits: None) -> Iterator[Finding]:
    used = {(gpu.host, gpu.number) for gpu in used_gpus(data)}
    groups: dict[tuple[Any, ...], list[Event]] = {}
    for event in (*data.record.events("xid"), *data.record.events("gpu_lost")):
        groups.setdefault((event["host"], event.get("gpu", 0), event.get("xid")), []).append(event)
    for (host, number, xid), events in groups.items():
        occurrences = [
            locate.at_moment(data, event["time"], event["time"], host=host)
            for event in events[:100]
        ]
        what = "stopped answering the driver" if xid is None else f"reported Xid {xid}"
        what += f" ({MEANINGS[xid]})" if xid in MEANINGS else ""
        times = f" {len(events):,} times, first" if len(events) > 1 else ""
        summary = (
            f"{gpu_name(data, host, number)} {what}{times} {phrases.when(data, occurrences[0])}."
        )
        is_ours = (host, number) in used or not used
        summary += "" if is_ours else " The run was not seen to use this GPU."
        yield KIND.finding(
            ERROR if is_ours else INFO,
            summary,
            LOST_ADVICE if xid in (None, 79) else XID_ADVICE,
            occurrences,
            {"xid": xid},
            subject=f"{locate.host_subject(data, host)} {number} {xid}",
        )
    for event in [event for event in data.record.events("gpu_status") if event.get("hanging")][:1]:
        occurrence = locate.at_moment(data, event["time"], event["time"], host=event["host"])
        summary = (
            f"NVML stopped answering {phrases.when(data, occurrence)}, so GPU figures are missing."
        )
        yield KIND.finding(
            INFO, summary, "Check the driver with nvidia-smi.", [occurrence], subject="NVML"
        )
