"""Coverage-guided fuzzing: python -m tests.fuzz rewriter|paths [SECONDS]"""

import contextlib
import json
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["hairproxy"]):
    from hairproxy.images.edits import Unusable
    from hairproxy.images.judge import LONG_RUN
    from hairproxy.images.rules import PRESETS
    from tests.images.reference import expected, rewrite, rewrite_events
    from tests.test_routing import PIECES, check_no_bypass

REPLIES = [
    rb'{"data":{"a_url":1,"a_base64":"aGk=","l":[{"b_base64":["aG\/k",null,""]},[1.10,NaN]]}}',
    rb'{"data":[{"b64_json":"data:a\/b;base64,aGk=\n","url":"u"}],"images":["aGk",2]}',
    b'{"output":{"images":[{"data":"aGk=","type":"base64"}],"o":"data:a/b;base64,aGk="}}',
    b'{"candidates":[{"content":{"parts":[{"inlineData":{"mimeType":"m","data":"aGk="}}]}}]}',
    b'{"images":["s3://a/1","iVBORw0KGgo="],"data":{"a_base64":["iVBO Rw0K\\tGgo=","a b"]}}{}',
    b': c\r\nevent: e\ndata: {"url":\nid: 1\ndata: null,"b64_json":"iVBORw0KGgo="}\n\ndata: [DONE]',
]


class Repeated(Exception):
    pass


def without_repeats(pairs):
    if len(dict(pairs)) < len(pairs):
        raise Repeated
    return dict(pairs)


def attempt(text, rules, cuts):
    try:
        return rewrite(text, rules, cuts)
    except Unusable:
        return None


def same(one, other):
    return json.dumps(one, sort_keys=True) == json.dumps(other, sort_keys=True)


def check_lenient(text, rules, cuts):
    """Only an image makes a text unusable, and only an image changes a stream or broken JSON."""
    try:
        outputs = [rewrite_events(text, rules, cuts, lines) for lines in (False, True)]
        output = rewrite(text, rules, cuts, strict=False)
    except Unusable as error:
        assert str(error).endswith("is cut off") or len(text) > LONG_RUN
        return
    try:
        json.loads(text.decode("utf-8-sig", "replace"), strict=False)
    except ValueError:
        outputs.append(output)
    assert all(one == text or b"image:" in one for one in outputs)


def fuzz_rewriter(data):
    """Chunking changes nothing, only JSON passes, and the result is the reference's."""
    choice, text = data[0] if data else 0, data[1:]
    rules, step = [*PRESETS, *["suffix"] * 2][choice % 8], choice // 8 + 1
    check_lenient(text, rules, range(0, len(text), step))
    output = attempt(text, rules, ())
    assert output == attempt(text, rules, range(0, len(text), step))
    if output is None or not text.isascii():
        return
    json.loads(output)
    with contextlib.suppress(Repeated):
        json.loads(text, object_pairs_hook=without_repeats)
        assert rules != "suffix" or same(json.loads(output), expected(text))


def fuzz_paths(data):
    path = b"".join(
        PIECES[byte % len(PIECES)].encode() if byte > 127 else bytes([byte]) for byte in data
    )
    if not any(byte <= 32 or byte in b"?#" for byte in path):
        check_no_bypass(b"/" + path)


if __name__ == "__main__":
    target, seconds, *_ = [*sys.argv[1:], 60]
    corpus = Path(tempfile.mkdtemp(prefix="hairproxy-fuzz-"))
    for number, reply in enumerate(REPLIES if target == "rewriter" else []):
        for choice in range(8):
            (corpus / f"{number}-{choice}").write_bytes(bytes([choice]) + reply)
    flags = [f"-max_total_time={seconds}", "-max_len=300", f"-artifact_prefix={corpus}/"]
    atheris.Setup([sys.argv[0], str(corpus), *flags], globals()[f"fuzz_{target}"])
    atheris.Fuzz()
