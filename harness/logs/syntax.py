"""How Python, IPython, pytest, rich and native code print a stack."""

import re

from harness.memo import remembering

HEADER = re.compile(r"Traceback \(most recent call last\):?[\s─╮]*$")
CHAIN = re.compile(r"\s*(?:During handling of the above exception|The above exception was the dir)")
# What Python says about the traceback that comes next.
PREAMBLE = re.compile(
    r"(?:\^C)?(?:Process (?P<process>[\w-]{1,60}):$|(?P<thread>Exception in thread "
    r"|Exception ignored (?:in thread started by|(?:on|while) calling ctypes callback))"
    r"|(?P<ignored>Exception ignored ))"
)
GROUP_MARGIN = re.compile(r" *[+|](?: |$)| *\+-[-+]+ (?:\d+ -+)?$")

_FRAME = re.compile(
    r'[\s|]*(?:E +)?File "(?P<path>[^"]{0,500})", line \d+(?:,? in (?P<function><\w+>|[\w.:]+))?'
    r"|File (?P<ipython_path>\S{1,500}):\d+, in (?P<ipython><\w+>|[\w.]+)"
    r"|(?:│ )?(?P<short_path>[\w./~-]{1,500}\.py)(?::\d+:?)? in (?P<short><\w+>|\w+)"
)
_INSTALL_FOLDER = re.compile(r".*(?:(?:site|dist)-packages|/lib/python[\d.]+)/")

_DOTTED = r"(?:(?:[A-Za-z_]\w{0,60}|<locals>)\.){0,12}"
# A name that only an exception has, and one that could also be a word of another line.
PLAIN_EXCEPTION = re.compile(
    rf"(?:E +|\^C)?(?P<text>{_DOTTED}(?:(?:[A-Za-z_]\w{{0,60}})?(?:Error|Exception)(?:\(\w+\))?"
    r"|KeyboardInterrupt|SystemExit|ExceptionGroup)(?::(?: .*)?)?)$"
)
ANY_EXCEPTION = re.compile(
    r"(?P<text>(?!Warning|Note|Killed|Terminated|Aborted|\w*Warning:)"
    rf"(?:{_DOTTED}_?[a-z]{{0,20}}[A-Z][A-Z]?[a-z]\w{{0,60}}|{_DOTTED}\w+\.(?:timeout|[A-Z]\w+)"
    rf"|{_DOTTED}\w{{0,60}}(?:error|exception)|{_DOTTED}\w+\.(?!(?:py|cpp|cc|cu|h|sh):)\w+(?=: ))"
    r"(?::(?: .*)?)?)$"
)
OTHER_SPEAKER = re.compile(r"[A-Z]+:\s|.{0,200}?(?:\] NCCL INFO |%\||:\d+: \w+Warning: )")
NATIVE_DETAIL = re.compile(
    r"\s|$|frame #|Exception raised|(?:Current )?[Tt]hread |Stack \(|PC: @|File \"|what\(\):"
    r"|=+ backtrace|terminate called"
)
PANIC = re.compile(r"thread '.* panicked at \S+:$")  # Rust gives the reason on the next line
OWN_THREAD = re.compile(r"Current thread |Stack \(most recent")
# Every CUDA error of torch's ends with these.
CUDA_HINT = re.compile(
    r"CUDA kernel errors might|For debugging consider|Compile with |Search for `"
)


@remembering
def parse_frame(text: str) -> str | None:
    """A frame as `path:function`, without the folder in which its package is installed."""
    found = _FRAME.match(text)
    if found is None:
        return None
    path = found["path"] or found["ipython_path"] or found["short_path"] or ""
    function = found["function"] or found["short"] or (found["ipython"] or "").rpartition(".")[2]
    if folder := _INSTALL_FOLDER.match(path):
        path = path[folder.end() :]
    return f"{path}:{function}"
