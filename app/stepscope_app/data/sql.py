"""The run's public tables, as DuckDB views over sealed files and live rows."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import duckdb
import pandas as pd

from stepscope.errors import StepscopeError, warn
from stepscope.store import schema
from stepscope.store.sealing import to_arrow
from stepscope.store.segments import empty_columns
from stepscope_app.data import event_tables, thinned
from stepscope_app.data.grouping import concatenate
from stepscope_app.data.run_data import RunData

_VISIBLE = "(s.hidden_from IS NULL OR r.time / 1e9 < s.hidden_from)"
_CALL_COLUMNS = f"""
    s.stream, r.episode::BIGINT AS episode, r.step::BIGINT AS step, r.time / 1e9 AS time,
    CASE WHEN r.flags & {schema.NO_DURATION} = 0 THEN r.duration / 1e9 END AS duration,
    CASE WHEN r.gap >= 0 THEN r.gap / 1e9 END AS gap"""
_HASH = f"CASE WHEN r.flags & {schema.NO_HASH} = 0 THEN r.hash END AS frame_hash"


def _nullable(column: str, kind: str = "DOUBLE") -> str:
    return f"CASE WHEN NOT isnan(r.{column}) THEN r.{column}::{kind} END AS {column}"


# Each view's segments, and its query. `r` is the rows.
VIEWS = {
    "steps": (
        "calls",
        f"""SELECT {_CALL_COLUMNS},
            CASE WHEN r.flags & {schema.NO_REWARD} = 0 THEN r.reward END AS reward,
            r.terminated, r.truncated, {_HASH}, r.transitions::BIGINT AS transitions
        FROM _calls r JOIN _streams s ON s.id = r.stream
        WHERE r.kind <= {schema.STEP} AND {_VISIBLE}""",
    ),
    "renders": (
        "calls",
        f"""SELECT {_CALL_COLUMNS}, {_HASH} FROM _calls r JOIN _streams s ON s.id = r.stream
        WHERE r.kind = {schema.RENDER} AND {_VISIBLE}""",
    ),
    "frames": (
        "frames",
        f"""SELECT s.stream, i.name AS key, r.episode::BIGINT AS episode, r.step::BIGINT AS step,
            r.time / 1e9 AS time, r.hash AS frame_hash, r.flags & {schema.BLANK} != 0 AS blank,
            r.repeats::BIGINT AS repeats, r.brightness::INTEGER AS brightness,
            r.change::INTEGER AS change
        FROM _frames r JOIN _streams s ON s.id = r.stream
        LEFT JOIN _images i ON i.source = s.source AND i.key = r.key WHERE {_VISIBLE}""",
    ),
    "phases": (
        "signals",
        f"""SELECT n.name, r.time / 1e9 AS start, (r.time + r.duration) / 1e9 AS "end",
            r.duration / 1e9 AS duration, r.depth::INTEGER AS depth, w.host, w.pid,
            if(isfinite(r.value) AND r.value > 1, r.value::BIGINT, 1) AS count
        FROM _signals r JOIN _writers w USING (source) LEFT JOIN _names n ON n.id = r.name::BIGINT
        WHERE r.kind = {schema.PHASE}""",
    ),
    "metrics": (
        "signals",
        f"""SELECT n.name, r.time / 1e9 AS time, r.value, w.host, w.pid
        FROM _signals r JOIN _writers w USING (source) LEFT JOIN _names n ON n.id = r.name::BIGINT
        WHERE r.kind = {schema.METRIC}""",
    ),
    "resources": (
        "resources",
        f"""SELECT r.time / 1e9 AS time, w.host, r.pid::BIGINT AS pid, r.rss, {_nullable("cpu")},
            {_nullable("cpu_wait")}, {_nullable("threads", "BIGINT")},
            {_nullable("descriptors", "BIGINT")}
        FROM _resources r JOIN _writers w USING (source)""",
    ),
    "headroom": (
        "hosts",
        f"""SELECT r.time / 1e9 AS time, w.host, r.available, r.total,
            CASE WHEN r.swap >= 0 THEN r.swap END AS swap, {_nullable("cpu")}
        FROM _hosts r JOIN _writers w USING (source)""",
    ),
    "gpus": (
        "gpus",
        f"""SELECT r.time / 1e9 AS time, w.host, r.gpu::INTEGER AS gpu, d.uuid, d.name,
            {_nullable("utilization")}, {_nullable("memory_used", "BIGINT")},
            {_nullable("memory_total", "BIGINT")}, {_nullable("temperature")},
            {_nullable("power")}, {_nullable("throttle", "BIGINT")}
        FROM _gpus r JOIN _writers w USING (source)
        LEFT JOIN _devices d ON d.host = w.host AND d.gpu = r.gpu""",
    ),
    "gpu_processes": (
        "gpu_processes",
        f"""SELECT r.time / 1e9 AS time, w.host, r.gpu::INTEGER AS gpu, r.pid::BIGINT AS pid,
            CASE WHEN r.graphics THEN 'graphics' ELSE 'compute' END AS kind,
            {_nullable("memory", "BIGINT")}
        FROM _gpu_processes r JOIN _writers w USING (source)""",
    ),
}


class Database:
    """Answers SQL queries about a run. `computed` tables are made only when a query names them."""

    def __init__(
        self, data: RunData, computed: dict[str, Callable[[RunData], pd.DataFrame]]
    ) -> None:
        self._data = data
        self._computed = computed
        config: Any = {"autoinstall_known_extensions": False, "python_enable_replacements": False}
        self._connection = duckdb.connect(config=config)
        self._versions: dict[str, int] = {}
        self._warned: set[str] = set()

    def query(self, sql: str, parameters: Sequence[Any] | None = None) -> pd.DataFrame:
        mentioned = sql.lower()
        wants_all = any(word in mentioned for word in ("show ", "information_schema", "duckdb_"))
        for name in (*VIEWS, *self._computed):
            if (wants_all or name in mentioned) and self._versions.get(name) != self._data.version:
                self._define(name)
        try:
            result: pd.DataFrame = self._connection.execute(sql, parameters).df()
        except duckdb.Error as error:
            if isinstance(error, duckdb.IOException) and self._was_thinned_meanwhile():
                return self.query(sql, parameters)
            tables = ", ".join(sorted((*VIEWS, *self._computed)))
            cause = " ".join(str(error).split("\n\nLINE")[0].split())
            cause += ' Write the column as "end".' if 'near "end"' in cause.lower() else ""
            raise StepscopeError(f"The query failed: {cause} The tables are: {tables}.") from None
        self._warn_of_thinning(mentioned)
        if "frame_hash" in result and result["frame_hash"].dtype == "uint64":
            result["frame_hash"] = result["frame_hash"].astype("UInt64")
        return result

    def _was_thinned_meanwhile(self) -> bool:
        chunks = [chunk for table in thinned.NOUNS for chunk in self._data.chunks.of(table)]
        whole = [chunk for chunk in chunks if chunk.sums is None]
        self._data.refresh()
        return any(chunk.sums for chunk in whole)

    def _warn_of_thinning(self, sql: str) -> None:
        for name, (table, _) in VIEWS.items():
            if name not in self._warned and re.search(rf"\b{name}\b", sql):
                for sentence in thinned.describe(self._data, [table]):
                    self._warned.add(name)
                    warn(f"The table {name} lacks rows. {sentence} Counts and episodes are whole.")

    def _define(self, name: str) -> None:
        if name in self._computed:
            self._connection.register(name, self._computed[name](self._data))
        else:
            table, query = VIEWS[name]
            if self._versions.get("_") != self._data.version:
                for helper, frame in event_tables.lookups(self._data).items():
                    self._connection.register(helper, frame)
                self._versions["_"] = self._data.version
            self._define_rows(table)
            self._connection.execute(f"CREATE OR REPLACE VIEW {name} AS {query}")
        self._versions[name] = self._data.version

    def _define_rows(self, table: str) -> None:
        chunks = self._data.chunks.of(table)
        for chunk in chunks:
            self._data.chunks.load(chunk)
        live = [chunk.live_columns for chunk in chunks if chunk.live_columns is not None]
        live_rows = to_arrow(concatenate([empty_columns(table), *live]))
        self._connection.register(f"_{table}_live", live_rows)
        by_shift = defaultdict(list)
        for chunk in chunks:
            if chunk.parquet is not None:
                by_shift[chunk.shift].append(_literal(str(chunk.parquet.path)))
        sealed = "".join(
            f"SELECT * REPLACE (time + {shift} AS time) FROM read_parquet([{', '.join(files)}],"
            " hive_partitioning = false, union_by_name = true) UNION ALL BY NAME "
            for shift, files in by_shift.items()
        )
        self._connection.execute(f"CREATE OR REPLACE VIEW _{table} AS {sealed}FROM _{table}_live")


def _literal(path: str) -> str:
    """Returns a path as SQL text in which neither a quote nor a wildcard means anything."""
    escaped = "".join(f"[{char}]" if char in "[*?" else char for char in path)
    return "'" + escaped.replace("'", "''") + "'"
