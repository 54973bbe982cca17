"""What the wording of a console line says, whichever program printed it."""

from __future__ import annotations

import re

# Each line that is fatal or a logged error has one of these, in lower case.
ERROR_HINTS = (
    r"err|fatal|fail|critical|exception|panic|abort|crash|segfault|signal|sig[absi]|core dumped"
    r"|terminat|severe|recoverable|cannot continue|\b[ef]\d\d\d\d? |\b[ef] \S+:\d|\[[ef][\] ]"
)
# Not where the word names a figure, as in "td error: 0.3".
_NO_FIGURE = r"(?![\s:=|]*+(?:[-+]?\d*+\.\d|\d++\s*+(?:[,|]|$)|None\b|[Ff]alse\b))"
_GLOG = r"(?:^|[\s\[:]){0}(?:\d{{3,4}} \d\d:\d\d:| [\w./-]{{1,200}}\.(?:cc|cpp|cu|h):\d)"
_EXCEPTION = r"(?:[a-z_]\w{0,40}\.){0,8}_?[A-Z]\w{0,60}(?:Error|Exception): "
_FATAL = re.compile(
    rf"(?<![\w/=-])(?:FATAL|CRITICAL|PANIC)\b(?![/=_-]){_NO_FIGURE}"
    rf"|\[(?:[Ff]atal|[Cc]ritical|F)\]|level=(?:fatal|panic)|{_GLOG.format('F')}"
    rf"|(?:^|[:\]] *+)(?:[Ff]atal|panic)(?::|!| (?:IO )?[Ee]rror\b| exception| signal){_NO_FIGURE}"
    r"|\bpanicked at\b|\bAssertion [`'\"].{1,400}failed|\bAssertion failed[:!]|\bCheck failed: "
    r"|\bUnhandled [Ee]xception\b|\(core dumped\)|\b(?:[Uu]n|[Ii]r)recoverable (?:error|failure)"
    r"|\b(?:[Cc]aught|[Rr]eceived|[Gg]ot) (?:fatal )?(?:signal:? )?"
    r"\(?(?:SIG(?:SEGV|ABRT|BUS|ILL|FPE)|11\b)"
    r"|\*\*\* SIG(?:SEGV|ABRT|BUS|ILL|FPE)|\bSegmentation [Ff]ault\b|\bsegfault at\b|^Crash!!!"
    r"|[.,;:!] +(?:[Aa]borting|[Cc]annot continue)[.!]*+$"
    rf"|^(?:\[rank\d+\]: *+)?{_EXCEPTION}"
)
_LOGGED_ERROR = re.compile(
    rf"(?<![\w/=-])(?:ERROR|SEVERE)\b(?![/=_-]){_NO_FIGURE}|\[(?:[Ee]rror|ERR|E)\]|level=error"
    rf"|(?:^|[:\]] ++)(?:[A-Z]\w{{0,30}} )?[Ee]rror(?::|!| in | while | #?\d++:){_NO_FIGURE}"
    rf"|{_GLOG.format('E')}|\b[A-Z]\w{{0,60}}(?:Error|Exception): "
    r"|(?:^|[:\]] ++)(?:Failed to|Unable to|Could not) "
)
_GIVES_UP = re.compile(
    r"\b(?:abort(?:ing|ed)?|exiting|terminat(?:ing|ed)|shutting down|giving up|quitting|halting"
    r"|stopping|will (?:now )?(?:exit|stop|be stopped)"
    r"|(?:cannot|can't|unable to) (?:continue|recover)"
    r"|crashed|has died|unrecoverable|fatal)\b",
    re.IGNORECASE,
)
_GOES_ON = re.compile(
    r"(?i:\b(?:retrying|will retry|recovered|reconnect(?:ed|ing)|continuing|ignor(?:ed|ing)"
    r"|skipp(?:ed|ing)|fall(?:ing)? ?back|non-?fatal|not fatal|harmless)\b)"
    r"|^.{0,60}?(?:\b(?:WARN(?:ING)?|INFO|DEBUG)\b|Warning[:\]]|\[(?:[Ii]nfo|warn(?:ing)?)\])"
    rf"|{_GLOG.format('[WI]')}"
)
_PROGRESS = re.compile(
    r"(?:step|iter|iteration|itr|epoch|episode|update|frame|reward|return|score|loss|fps)s?"
    r"[\s:=|\[]++-?\d|\b\d++ (?:steps|episodes|frames)\b|\d(?:it/s|s/it)",
    re.IGNORECASE,
)
_COMPLETION = re.compile(
    r"\b(?:training|run|job|learning|experiment) (?:is |has )?(?:finished|completed?|done)\b"
    r"(?! with (?:err|exit code [^0]))|\b(?:finished|done|completed) (?:training|learning)\b"
    r"|\bexit code 0\b|^Successfully completed\.|(?:^|[\d:\]] )(?:all )?(?:done|finished)[.!]?$",
    re.IGNORECASE,
)
_STACK = re.compile(r"\s|frame #|#\d|\*\*\*|[,`=-]|\[\S{1,80}\] +\[ ?\d+\]|.{0,200}0x[0-9a-f]{6}")


def is_fatal(text: str) -> bool:
    """Returns whether the line says that its program cannot go on."""
    says_so = _FATAL.search(text) or (_GIVES_UP.search(text) and _LOGGED_ERROR.search(text))
    return bool(says_so) and not goes_on(text)


def is_logged_error(text: str) -> bool:
    """Returns whether the line has the level or the form of an error. Prose has not."""
    return _LOGGED_ERROR.search(text) is not None and not goes_on(text)


def goes_on(text: str) -> bool:
    """Returns whether the line is below the level of an error, or says that it was handled."""
    return _GOES_ON.search(text) is not None


def is_progress(text: str) -> bool:
    return _PROGRESS.search(text) is not None


def is_completion(text: str) -> bool:
    return _COMPLETION.search(text) is not None


def is_stack(text: str) -> bool:
    """Returns whether the line is blank, a native stack's, or the rest of the one before."""
    return not text or _STACK.match(text) is not None
