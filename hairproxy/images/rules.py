"""Offload rules, compiled into a map of the places in a document that matter."""

import re
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache

from hairproxy.config.rulepaths import ANY_DEPTH, ITEM, is_key, steps
from hairproxy.config.schema import Rule


class Tentative(Rule, frozen=True):
    """A rule for a key that has other uses too. Even a strict route lets other text pass there."""


_OPENAI = [
    Rule("data[].b64_json", rename="url"),
    # The events of a streamed generation or edit.
    Tentative("b64_json", rename="url"),
    # The Responses API, and its events.
    Tentative("partial_image_b64", rename="partial_image_url"),
    *(
        Tentative(f"{item}.result", when={"type": "image_generation_call"})
        for item in ("output[]", "item", "response.output[]")
    ),
    Tentative("choices[].**.image_url.url", data_uri_only=True),
]

# A handler that yields gives a list of outputs, and /stream gives them under `stream`.
_RUNPOD_OUTPUTS = ("output", "output[]", "stream[].output")
_RUNPOD = [
    *(
        Rule(f"{output}.images[].data", when={"type": "base64"}, set={"type": "s3_url"})
        for output in _RUNPOD_OUTPUTS
    ),
    *(
        Tentative(f"{output}{place}")
        for output in _RUNPOD_OUTPUTS
        for place in ("", ".images[]", ".image", ".image_base64", ".message")
    ),
    Tentative("output.**", data_uri_only=True),
    Tentative("stream[].output.**", data_uri_only=True),
]

_GEMINI = [
    *(
        Rule(f"{root}candidates[].content.parts[].{inline}.data", rename=uri, rename_parent=file)
        # Without alt=sse, streamGenerateContent answers with a list of replies.
        for root in ("", "[].")
        for inline, file, uri in (
            ("inlineData", "fileData", "fileUri"),
            ("inline_data", "file_data", "file_uri"),
        )
    ),
    # Imagen and Veo. Their clients know no other key for a link.
    *(
        Tentative(f"{item}.bytesBase64Encoded", rename="gcsUri")
        for item in ("predictions[]", "response.videos[]")
    ),
    # The Interactions API, and its events. Deltas of sound are pieces, not files.
    *(
        Tentative(f"{parts}[].data", rename="uri")
        for parts in ("steps[].content", "outputs", "step.content", "interaction.steps[].content")
    ),
    Tentative("delta.data", rename="uri", when={"type": "image"}),
]

PRESETS: dict[str, list[Rule]] = {
    "suffix": [Rule("data.**.*_base64", rename="*_url")],
    "openai": _OPENAI,
    "a1111": [Rule("images[]"), Tentative("image"), Tentative("current_image")],
    "cog": [Rule("output.**", data_uri_only=True), Tentative("chunk.**", data_uri_only=True)],
    "runpod": _RUNPOD,
    "gemini": _GEMINI,
}

# The depth of the structures that one match of a skipping pattern can pass over.
SKIP_DEPTH = 6
CACHED_KEYS, MAX_CACHED_KEY = 256, 64

State = tuple[int, int]


class RuleSet:
    def __init__(self, rules: Sequence[Rule]) -> None:
        self.rules = rules
        self.paths = [steps(rule.path) for rule in rules]
        # In lower case. JSON that has none of them, escapes aside, holds no image.
        self.signs = frozenset(map(_sign, rules, self.paths))
        self._places: dict[frozenset[State], Place] = {}
        self.root = self.place((index, 0) for index in range(len(rules)))

    def place(self, states: Iterable[State]) -> "Place":
        """A state is a rule and how many steps of its path are behind."""
        reached = set()
        for rule, done in states:
            reached.add((rule, done))
            while self.paths[rule][done : done + 1] == (ANY_DEPTH,):
                done += 1
                reached.add((rule, done))
        key = frozenset(reached)
        if key not in self._places:
            self._places[key] = Place(self, key)
        return self._places[key]


class Place:
    """A position in a document, as far as the rules can tell positions apart."""

    def __init__(self, rules: RuleSet, states: frozenset[State]) -> None:
        self._rules = rules
        self._enter_cached = lru_cache(CACHED_KEYS)(self._enter)
        self._open = [(rule, done) for rule, done in states if done < len(rules.paths[rule])]
        finished = min(states.difference(self._open), default=None)
        # The rule that takes a string found here, and the last step of its path.
        self.rule = None if finished is None else rules.rules[finished[0]]
        self.step = "" if finished is None else rules.paths[finished[0]][-1]
        self.takes_lists = self.rule is not None and is_key(self.step)
        ahead = [(rules.rules[rule], rules.paths[rule][done:]) for rule, done in self._open]
        marks = frozenset(mark for one in ahead for mark in _marks(*one))
        leads = frozenset(path[0] for _, path in ahead if is_key(path[0]) and "*" not in path[0])
        self.skip = _skipper(marks, leads)

    def enter(self, key: str | None) -> "Place":
        """The place under a key, or with None in a list's item."""
        if key is not None and len(key) > MAX_CACHED_KEY:
            return self._enter(key)
        return self._enter_cached(key)

    def _enter(self, key: str | None) -> "Place":
        states = []
        for rule, done in self._open:
            step = self._rules.paths[rule][done]
            if step == ANY_DEPTH:
                states.append((rule, done))
            elif step == ITEM if key is None else step != ITEM and _matches(step, key):
                states.append((rule, done + 1))
        return self._rules.place(states)

    def renamed(self, key: str) -> str:
        assert self.rule is not None
        rename = self.rule.rename or key
        if self.rule.rename and rename.startswith("*"):
            return key.removesuffix(self.step[1:]) + rename[1:]
        return rename


def _matches(step: str, key: str) -> bool:
    return key.endswith(step[1:]) if step.startswith("*") else key == step


ANY_STRING, DATA_URI = "*", "data:"


def _sign(rule: Rule, path: tuple[str, ...]) -> bytes:
    if rule.data_uri_only:
        return f'"{DATA_URI}'.encode()
    named = [step for step in path if is_key(step) and step != "*"]
    key = named[-1].lower() if named else "*"
    return (f'{key[1:]}"' if key.startswith("*") else f'"{key}"').encode()


def _marks(rule: Rule, ahead: tuple[str, ...]) -> list[str]:
    """Strings, one of which is in any piece of JSON that this rule has a use for."""
    keys: Sequence[str | None]
    if is_key(ahead[-1]):
        keys = [ahead[-1], rule.rename, rule.rename_parent, *rule.when, *rule.set]
    else:
        keys = [step for step in ahead if is_key(step)][-1:]
    if not keys:
        return [DATA_URI if rule.data_uri_only else ANY_STRING]
    return [key if key.startswith("*") else f'"{key}' for key in keys if key]


@cache
def _skipper(marks: frozenset[str], leads: frozenset[str]) -> re.Pattern[bytes]:
    """A pattern for a run of whole items or members, with their commas, that hold no mark.

    It stops at a key that `leads` towards a rule, whose value it would most likely read in vain.
    It does the bulk of the scanning. It need not tell valid JSON, which is checked at the end.
    Repeated groups are atomic, here and in the rewriter: before Python 3.11.5, a possessive
    repeat of a plain group keeps part of its failed last try.
    """
    if ANY_STRING in marks:
        string = "(?!)"
    else:
        start = "(?!(?i:data:))" if DATA_URI in marks else ""
        # An escaped ASCII character could be hiding a mark.
        escape = r"\\(?!u00[2-7])." if marks else r"\\."
        ends = "".join(f"(?<!{re.escape(mark.lstrip('*'))})" for mark in marks - {DATA_URI})
        string = rf'"{start}[^"\\]*+(?>{escape}[^"\\]*+)*+{ends}"'
    # Anything but quotes and brackets. Written as what it allows, it is a third faster.
    plain = r"[\0-!#-Z\\^-z|~-\xff]*+"
    group = "(?!)"
    for _ in range(SKIP_DEPTH):
        group = rf"[\[{{]{plain}(?>(?:{string}|{group}){plain})*+[\]}}]"
    between = r'[^"\[\]{},]*+'
    stop = "".join(rf'(?!\s*+"{re.escape(key)}")' for key in sorted(leads))
    return re.compile(rf"(?>{stop}{between}(?>(?:{string}|{group}){between})*+,)*+".encode())


@cache
def preset(name: str) -> RuleSet:
    return RuleSet(PRESETS[name])


NO_RULES = RuleSet([])
