"""Xid errors on the run's GPUs, the loss of one, and a driver that does not answer."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from stepscope.store.events import Event
from stepscope_app.data.contents import Has
from stepscope_app.data.run_data import RunData
from stepscope_app.findings.common import locate, phrases
from stepscope_app.findings.common.gpus import gpu_name, usage
from stepscope_app.findings.common.kind import Controls, Kind, needs
from stepscope_app.findings.common.model import ERROR, INFO, Finding

KIND = Kind("gpu_error", "GPU error", rank=50, controls=Controls())
XID_ADVICE = (
    "The driver does not say which process it hit. Look the number up in NVIDIA's Xid catalogue,"
    " and read `dmesg`."
)
LOST_ADVICE = "Check its cooling and power supply. The machine may need a reboot."
NVML_ADVICE = "Check the driver with nvidia-smi."
XID_MEANINGS = {
    13: "a fault in a running program",
    31: "an illegal memory access",
    48: "an uncorrectable memory error",
    79: "it has fallen off the bus",
}
MAX_OCCURRENCES = 100


@needs(Has.RESOURCES)
def detect(data: RunData, limits: None) -> Iterator[Finding]:
    groups: dict[tuple[Any, ...], list[Event]] = {}
    for event in (*data.record.events("xid"), *data.record.events("gpu_lost")):
        host, number = event["host"], event.get("gpu", 0)
        if number in usage(data, host).used:
            groups.setdefault((host, number, event.get("xid")), []).append(event)
    for (host, number, xid), events in groups.items():
        moments = [event["time"] for event in events[:MAX_OCCURRENCES]]
        occurrences = [locate.at_moment(data, moment, moment, host=host) for moment in moments]
        what = "stopped answering the driver" if xid is None else f"reported Xid {xid}"
        what += f" ({XID_MEANINGS[xid]})" if xid in XID_MEANINGS else ""
        times = f" {len(events):,} times, first" if len(events) > 1 else ""
        when = phrases.when(data, occurrences[0])
        summary = f"{gpu_name(data, host, number)} {what}{times} {when}."
        advice = LOST_ADVICE if xid in (None, 79) else XID_ADVICE
        subject = f"{locate.host_subject(data, host)} {number} {xid}"
        yield KIND.finding(ERROR, summary, advice, occurrences, {"xid": xid}, subject)
    for event in [event for event in data.record.events("gpu_status") if event.get("hanging")][:1]:
        occurrence = locate.at_moment(data, event["time"], event["time"], host=event["host"])
        when = phrases.when(data, occurrence)
        summary = f"NVML stopped answering {when}, so GPU figures are missing."
        yield KIND.finding(INFO, summary, NVML_ADVICE, [occurrence], subject="NVML")
