"""The reader of shell scripts, against bash itself and where only a run could decide."""

import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.core.errors import UsageError
from harness.scenario.importing.inputs import Inputs
from harness.scenario.importing.shell.script import Shell
from harness.scenario.importing.unknowns import MARK

START = "V='x y'; E=; N=3; P=/a/b.c.d; L=(p 'q r'); set -- one 'two 2'; unset U\n"
PIECES = [
    *(
        "'a $b'",
        '"c\\"$V\\d"',
        "\\ .",
        "$V.",
        "${V}e",
        ".f#",
        "''",
        '""',
        "$E",
        '"$E"',
        "$1",
        '"$2"',
    ),
    *('"$@"', "$*", '"$*"', "$#", '"${L[@]}"', "${L[1]}", "${#L[@]}", '"${L[*]}"', '"${@:2}"'),
    *("${U:-d e}", '"${U:-d e}"', "${E-no}", "${E:-$N}", '${V:+-f "$V"}', "${U:+no}", "${#V}"),
    *("${P##*/}", "${P%.*}", "${P%%.*}", "${P#/}", "${P/b/z}", "${V^^}", "${P:1:3}", "$'t\\tu'"),
    *("$((N * (2 + $N) - 7 / 2))", "$((N > 2 ? -N % 2 : 0))", "$(echo $V)", '"$(echo "$V")"'),
    *('{"k":1}', '"{\\"k\\": $N}"', "=", ".a\\\nb", ".é", "`echo z`", '" $N "', '"$N $N"'),
]
STATEMENTS = [
    *("N=$((N + 1))", "((N += 2))", "V+=z", 'L+=("$N" -x)', "E=set", "shift", ': "${U:=u}"'),
    '[ -z "$E" ] && V=empty || V=full',
    "if [[ $N -gt 3 && -n $V ]]; then P=big; elif [ \"$E\" = '' ]; then P=none; else P=small; fi",
    'if ! [ "$N" -eq 3 -o "$E" != "" ]; then N=9; fi',
    'case "$V" in x*z) N=1 ;; empty|full) N=2 ;; *) N=$((N * 2)) ;; esac',
    'for i in 1 2 "$V"; do L+=("$i"); done',
    "for ((i = 0; i < N; i++)); do if [ $i = 2 ]; then break; fi; V=$V$i; done",
    "for i in $(seq 2) {5..6}; do [[ $i == 2 ]] && continue; P=$P$i; done",
    'while [ $# -gt 1 ]; do V="$V $1"; shift; done',
    'f() { local N=7 V; V=in; P="$1$N"; return; P=no; }; f "$E"',
    'g() { echo "<$1>"; }; V=$(g "$N")',
    "(N=100; V=lost)",
    "V=$(printf '%s-%d,' a 1 \"$P\" $N)",
    "eval 'N=$((N - 1))'",
    'read -ra L <<< "$V"',
    "V=$(cat <<END\nline $N \\$N\nEND\n)",
    "declare -A M=([k]=v); V=${M[k]}",
]


def words_of(text, **values):
    commands = []
    shell = Shell(Inputs(Path("/nonexistent"), values), commands.append, {})
    shell.read(text)
    return commands[-1].words[1:], shell.gaps


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.sampled_from(STATEMENTS), max_size=5),
    st.lists(st.lists(st.sampled_from(PIECES), min_size=1, max_size=3).map("".join), max_size=5),
)
def test_a_script_gives_the_words_that_bash_gives(statements, words):
    shown = f'show - {" ".join(words)} "$V" $N "$P" "${{L[@]}}" 2>&1 -'
    text = START + "\n".join([*statements, shown])
    script = f"set -f +B; show() {{ printf '%s\\0' \"$@\"; }}\n{text}".replace("{5..6}", "5 6")
    expected = subprocess.run(["bash", "-c", script], capture_output=True, text=True).stdout
    found, gaps = words_of(text)
    assert (found, gaps) == (expected.split("\0")[:-1], [])


@pytest.mark.parametrize(
    ("text", "word"),
    [
        ("A=1; if [ -f /x ]; then A=2; fi", "?"),
        ("A=1; if grep -q x /y; then A=1; fi", "1"),
        ('A=1; [ "$B" = x ] || exit 1; A=2', "2"),
        ('A=1; if [ "$B" = x ]; then A=2; exit 1; fi', "1"),
        ('A=1; f() { [ -n "$B" ] && return; A=2; }; f', "?"),
        ("A=1; for x in $B; do A=2; done", "?"),
        ("A=1; while true; do curl x && break; A=2; done", "?"),
        ('A=1; case "$B" in x) A=2 ;; esac', "?"),
        ("A=1; read A < file", "?"),
        ("A=$(nproc); A=${A:-4}", "?"),
        ("A=$((B + 1)); A=${A:-4}", "?"),
        ("A=$((1 / 0))", "?"),
        ("A=$1; A=${A:-4}", "4"),
        ('if [ -z "$A" ]; then A=4; fi', "4"),
        ('A="-x 1"; [ -n "$B" ] && A="$A -y"', "-x 1 ?"),
        ("cd /x && A=1", "1"),
        ("A=1; if [ -f /x ]; then A=$(echo 1); fi", "1"),
        ('A=1; while getopts a: o; do A=$OPTARG; done; for o in "$@"; do A=$o; done', "1"),
    ],
)
def test_what_only_a_run_decides_is_marked(text, word):
    assert MARK.sub("?", words_of(f'{text}\nshow "$A"')[0][0]) == word


def test_a_given_value_fills_only_what_is_open():
    text = 'A=$(nproc); B=2; if [ "$C" = y ]; then D=big; else D=small; fi; show $A $B $D "$@"'
    words, _ = words_of(text, A="8", B="9", C="y", **{"@": "-x 'a b'"})
    assert words == ["8", "2", "big", "-x", "a b"]


@pytest.mark.parametrize(
    "text",
    [
        "f() { f; f; f; f; }; f",
        "for a in {1..999}; do for b in {1..999}; do " * 2 + ":" + "; done" * 4,
    ],
)
@pytest.mark.slow
def test_an_endless_script_is_refused(text):
    with pytest.raises(UsageError, match="steps"):
        words_of(text)
