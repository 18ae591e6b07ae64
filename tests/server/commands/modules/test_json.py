"""JSON commands compared with RedisJSON."""

import json
import random

import pytest

from harness.differential import TaggedReply
from harness.sequences import compare_sequences

DOCUMENT = (
    '{"a":1,"b":[1,2.5,"x",null,true,{"a":[3,[4]]},[1.0,0]],'
    '"c":{"a":"é","z":false,"e":[7],"o":{},"n":0},"s":"abc","x-y":7,"0":2}'
)
PATHS = """
    . a .a ..a .* b c.z c.e c.o s b[20] nope c.nope
    $ $.a $..a $.* $.b $.c $.c.* $.s $["s","a"] $.nope $.x.y $..nope $.a.q $.a[0] $.c.o.k
    $.b[0] $.b[-1] $.b[-20] $.b[20] $.b[*] $.b[1,0] $.b[1:3] $.b[::3] $..[0] $.b[?(@>0)]
"""
COMMANDS = """
    GET P;GET P $.a;GET P a;MGET P;TYPE P;RESP P;STRLEN P;OBJLEN P;OBJKEYS P;ARRLEN P
    ARRINDEX P 1;ARRINDEX P [1,0];ARRINDEX P true -3 -1;ARRINDEX P [1.0,0] 99
    SET P {"a":[]};SET P 9 NX;SET P 9 XX;MSET P 5;MERGE P null;MERGE P {"a":null,"k":{"j":null}}
    DEL P;CLEAR P;TOGGLE P;NUMINCRBY P 2;NUMMULTBY P 1.5;NUMPOWBY P 2;STRAPPEND P "é"
    ARRAPPEND P 1 [2];ARRINSERT P -1 7;ARRINSERT P 2 7;ARRPOP P;ARRPOP P -99
    ARRTRIM P 1 2;ARRTRIM P -2 -1;ARRTRIM P 0 -99;ARRTRIM P 3 1
"""


def normalize_member_order(reply):
    """Sort the object members in `reply`.

    RedisJSON's member order depends on the number of paths and on earlier deletions.
    """
    if isinstance(reply, bytes) and reply.startswith(b"{"):
        return json.dumps(json.loads(reply), sort_keys=True)
    return reply


def normalize_error(reply):
    """Return "error" if `reply` is an error, because the two servers' syntax error texts differ."""
    return "error" if isinstance(reply, TaggedReply) and reply.marker == "-" else reply


def test_json_commands_match_redisjson_for_each_path_type(differential):
    cases = [("d", path) for path in PATHS.split()] + [("none", path) for path in (".", "$", "$.a")]
    for command in COMMANDS.strip().replace("\n", ";").split(";"):
        name, *arguments = command.split()
        for key, path in cases:
            resolved_arguments = [path if argument == "P" else argument for argument in arguments]
            requests = [
                ("JSON.SET", "d", "$", DOCUMENT),
                (f"JSON.{name}", key, *resolved_arguments),
                ("JSON.GET", key),
                ("DEL", "none"),
            ]
            for request in requests:
                differential.send(*request)
            for _ in requests:
                differential.read(normalize_member_order, requests[1])


def test_random_jsonpaths_match_redisjson(differential):
    rng = random.Random(9)
    operands = "@ @.a @[0] @.* $.a $.b[6] @.q 1 2.5 -1 1.0 'x' \"abc\" true false null".split()  # noqa: SIM905
    simple_steps = [
        ".a",
        ".b",
        ".c",
        "..a",
        ".*",
        "..*",
        "[*]",
        "[0]",
        "[-2]",
        "[1,5]",
        "[1:]",
        "[:-1]",
        "[-9:9:2]",
        "['a','z']",
        ".[5]",
        ".0",
    ]

    def build_filter(depth):
        left_operand, right_operand = rng.choices(operands, k=2)
        comparison = (
            f"{left_operand} {rng.choice(['==', '!=', '<', '<=', '>', '>='])} {right_operand}"
        )
        if depth and rng.random() < 0.4:
            return (
                f"({build_filter(depth - 1)}{rng.choice(['&&', ' || '])}{build_filter(depth - 1)})"
            )
        return left_operand if rng.random() < 0.2 else comparison

    differential("JSON.SET", "d", "$", DOCUMENT)
    match_count = 0
    for _ in range(600):
        steps = [
            rng.choice([*simple_steps, *[f"[?({build_filter(2)})]"] * 6])
            for _ in range(rng.randint(1, 3))
        ]
        match_count += differential("JSON.GET", "d", "$" + "".join(steps)) != b"[]"
    assert match_count > 100


def test_regex_filters_match_redisjson(differential):
    rng = random.Random(3)
    atoms = ["a", "b", ".", "[ab]", "[^a]", "(a|bc)", "(?:ab*)", "(a|)", "é"]
    repeats = ["", "", "*", "+", "?", "{2}", "{1,2}", "{2,}", "+?"]
    texts = ["".join(rng.choices("abcAé\n", k=rng.randrange(7))) for _ in range(40)]
    differential("JSON.SET", "d", "$", json.dumps([*texts, 1, None]))
    for _ in range(150):
        body = "".join(rng.choice(atoms) + rng.choice(repeats) for _ in range(rng.randint(1, 3)))
        start, end = rng.choice(["", "^", "(?i)^", "(?m)^", "(?s)"]), rng.choice(["", "$", "|^c"])
        differential("JSON.GET", "d", f'$[?(@ =~ "{start}{body}{end}")]')


def test_number_and_string_serialization_matches_redisjson(differential):
    texts = """
        0 -0 -0.0 1.0 1e2 1e15 1e16 1e20 1e-5 1e-7 0.1 2.5e-300 9223372036854775807
        -9223372036854775808 9223372036854775808 18446744073709551615 18446744073709551616
        -9223372036854775809 [-0,"-0"] "\\u0000\\u001f\\u007f\\u00e9\\ud83d\\ude00\\/\\b\\n"
        {"a":1,"a":2} {"":[]}
    """
    for text in texts.split():
        differential("JSON.SET", "d", ".", f" {text}\n")
        differential.run_commands(
            "JSON.GET d \n JSON.TYPE d \n JSON.RESP d \n JSON.NUMINCRBY d $ 0.5"
        )


def test_malformed_json_and_paths_are_rejected(differential):
    differential("JSON.SET", "d", "$", DOCUMENT)
    for text in [
        "",
        "{",
        "nul",
        "1e999",
        "NaN",
        "01",
        "[1,]",
        "'a'",
        '"\\ud800"',
        b'"\xff"',
    ]:
        assert (
            normalize_error(differential("JSON.SET", "d", "$", text, normalize=normalize_error))
            == "error"
        )
    for path in ["", *"$[ $. $.. $...a $[a] $[::0] $[::-1] $.a,b $[0]a $[?()] $[?(@==)]".split()]:  # noqa: SIM905
        assert (
            normalize_error(differential("JSON.GET", "d", path, normalize=normalize_error))
            == "error"
        )
    differential("JSON.GET d")


def test_json_options_and_errors_match_redisjson(differential):
    differential("JSON.SET", "d", "$", DOCUMENT)
    differential.run_commands("""
        JSON.GET d INDENT '  ' NEWLINE / SPACE _ $.b NOESCAPE
        JSON.GET d NEWLINE /
        JSON.GET d INDENT
        JSON.GET d FORMAT EXPAND $.b nope
        JSON.GET d FORMAT EXPAND1 $.*
        JSON.GET d FORMAT STRING a
        JSON.GET d FORMAT other
        JSON.ARRPOP d FORMAT EXPAND $.b
        JSON.ARRPOP d FORMAT EXPAND .b
        JSON.ARRPOP d FORMAT STRINGS .b 0
        JSON.SET d $.a 1 NX XX
        JSON.SET d $.a 1 FORMAT JSON
        JSON.SET d '$["a b"]' 1
        JSON.SET d $.k:1 1
        JSON.NUMINCRBY d $.a '"x"'
        JSON.NUMMULTBY d $.x-y 1e308
        JSON.STRAPPEND d .s 1
        JSON.STRAPPEND d '"x"'
        JSON.ARRINSERT d $.b x 1
        JSON.ARRINDEX d $.b 1 0 0 0
        JSON.MSET d $.a 5 none $.a 1
        JSON.MSET d $.a 5 e $
        JSON.MSET d $.a 5 e $ [] d $.s 6
        JSON.DEBUG MEMORY none
        JSON.DEBUG MEMORY d nope
        JSON.DEBUG other
        JSON.DEBUG MEMORY none $
        SET text x
        JSON.GET text
        JSON.SET text $ 1
        JSON.MGET d text none e d $.a
        GET d
        TYPE d
        ~SCAN 0 TYPE ReJSON-RL MATCH d
        JSON.GET d
        EXPIRE d 1000
        JSON.SET d $ []
        PERSIST d
        RENAME d e
        EVAL 'return redis.call("JSON.ARRAPPEND", "e", "$", 1)' 0
        JSON.SET one $ 1
        JSON.DEL one $[?(@==1)]
        EXISTS one
        JSON.FORGET e
        EXISTS e
    """)


def test_json_sequences_and_notifications_match_redisjson(connect_differential):
    templates = """
        JSON.SET {key} $ '{{"a":[1,[2]],"n":1,"s":"x","t":true}}'
        JSON.SET {key} {path} {value}
        JSON.MERGE {key} {path} {value}
        JSON.MSET {key} {path} {value}
        JSON.DEL {key} {inner}
        JSON.CLEAR {key} $.n
        JSON.NUMINCRBY {key} {path} 1
        JSON.STRAPPEND {key} {path} '"y"'
        JSON.TOGGLE {key} {path}
        JSON.ARRAPPEND {key} {path} {value}
        JSON.ARRINSERT {key} {path} 0 {value}
        JSON.ARRPOP {key} $.a
        JSON.ARRTRIM {key} {path} 0 1
        JSON.GET {key}
    """
    placeholder_values = {
        "key": "de",
        "path": ["$.a", "$.n", ".s", "$.t", "$.a[*]", "a[0]"],
        "inner": ["$.a[0]", "$.a[1:]", "$"],
        "value": ["1", "[]", "false", "'\"v\"'"],
    }
    compare_sequences(connect_differential, templates, placeholder_values, examples=5)


@pytest.mark.parametrize(
    ("initial_text", "command", "reply", "expected_text"),
    [
        ('{"a":{"n":1},"b":{"n":2}}', "DEL d $[?(@.n==2)]", 1, '{"a":{"n":1}}'),
        ('{"a":1,"a-b":2,"c":3,"d":4}', """DEL d '$["a","a-b"]'""", 2, '{"c":3,"d":4}'),
        ('{"a":{"a":[1]},"b":2}', "DEL d $..*", 2, "{}"),
        ("[1,2]", "DEL d $[0,0]", 1, "[2]"),
        ('{"a":{"a":1}}', "SET d $..a [0]", TaggedReply("+", b"OK"), '{"a":[0]}'),
        ('["a1","b"]', r"""DEL d '$[?(@=~"\\d")]'""", 1, '["b"]'),
        ('{"é":1}', "DEL d $.é", 1, "{}"),
        (
            "[1,9223372036854775807]",
            "NUMINCRBY d $[*] 1",
            TaggedReply("-", b"ERR numeric overflow"),
            "",
        ),
        ("2", "NUMPOWBY d $ 9223372036854775807", TaggedReply("-", b"ERR numeric overflow"), ""),
        ("2", "NUMPOWBY d . -1", b"0.5", "0.5"),
    ],
)
def test_json_edits_that_trigger_redisjson_bugs_return_expected_reply_and_document(
    engine_client, initial_text, command, reply, expected_text
):
    engine_client("JSON.SET", "d", "$", initial_text)
    assert engine_client("JSON." + command) == reply
    assert engine_client("JSON.GET d").decode() == (expected_text or initial_text)
