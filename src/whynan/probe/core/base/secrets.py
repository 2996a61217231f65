"""Mask tokens, keys and passwords in whatever whynan quotes.

All of it is guesswork from names and shapes. "Token" and "key" are everyday words in machine learning, so a name only
sets how suspect its value is, and the value has its say too. Masking never adds or removes a line.

Logs have very long lines, so each pattern either consumes what it scans or has a bounded reach.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any

MASK = "***"

# What a name says of its value: nothing; secret if it looks random; secret unless it looks like a number or a
# tokenizer's marker; secret.
_PLAIN, _POSSIBLE, _LIKELY, _CERTAIN = range(4)


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_SECRET_ENDINGS = (
    "password", "passwords", "passwd", "passphrase", "secret", "secrets", "credential", "credentials", "apikey",
    "accesskey", "secretkey", "privatekey", "authkey", "apitoken", "authtoken", "accesstoken", "hftoken", "sshpass",
)  # fmt: skip
_SECRET_LAST_WORDS = _words("auth authorization bearer cookie creds jwt")
_SHORT_FOR_SECRET = _words("pass pw pwd pat")
# These follow the word that matters, as in API_KEY_PROD.
_VARIANTS = _words("b64 backup base64 default dev hex id new old prod production ro rw staging str string test v value")
_ABOUT_A_SECRET = _words("dim dir env field file folder len length name path prompt size stdin type uri url var")
_ISSUERS = _words(
    "access account admin anthropic api app auth aws azure bearer bot client comet consumer db deploy encryption ftp "
    "gcp gemini gh github gitlab google hf hub huggingface kaggle license master mlflow mysql neptune oauth openai pg "
    "private proxy redis refresh root s3 sas service session signing slack smtp ssh storage subscription user wandb"
)
_OF_A_MODEL = _words(
    "action attention attn audio backward batch blank bos cache checkpoint ckpt class cls column cond context current "
    "data dataset decoder dict dist dropout embed embedding encoder end eod eol eos eot feature first forward group "
    "image img index init initializer input instance label last latent layer loss mask max metric min model monitor "
    "next noise num obs oov output pad padding param partition patch per placeholder pred prefix prev primary prng "
    "prompt public query random register reward rng sample second seed sep single sort sos source special split src "
    "start state stop suffix target text tgt unk unknown video vision weight weights"
)
_NAME_PART = re.compile(r"[sS]3|[bB](?:ase)?64|[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_LONGEST_NAME = 80


def _suspicion(name: str) -> int:
    return _suspicion_of_short(name) if len(name) <= _LONGEST_NAME else _PLAIN


@lru_cache(maxsize=1024)
def _suspicion_of_short(name: str) -> int:
    words = [word.lower() for word in _NAME_PART.findall(name)]
    while len(words) > 1 and words[-1] in _VARIANTS and words[-2:] != ["token", "id"]:
        words.pop()
    if not words or words[-1] in _ABOUT_A_SECRET:
        return _PLAIN
    last, before = words[-1], "".join(words[-2:-1])
    if last in _SECRET_LAST_WORDS or any(word.endswith(_SECRET_ENDINGS) for word in words):
        return _CERTAIN
    if last in ("keys", "tokens"):
        return _LIKELY if before in ("api", "access", "auth") else _PLAIN
    if before in _OF_A_MODEL or not (last in ("key", "token") or last in _SHORT_FOR_SECRET):
        return _PLAIN
    if before in _ISSUERS:
        return _CERTAIN
    if last == "pwd" or last == "token" or name.isupper():
        return _LIKELY
    return _POSSIBLE


_STANDS_FOR_A_VALUE = re.compile(r"|\*+|(?i:true|false|none|null)|\{[\w.]*\}|\$[A-Z_]+|\$\{[\w.:]+\}|%s")
_NUMBER_MARKER_OR_PATH = re.compile(
    r"[-+]?(?:\d{1,6}(?:\.\d+)?(?:e[-+]?\d+)?|nan|inf)[a-z%]{0,2}|[<\[].{0,40}|\W{1,9}|.{1,2}|(?:~|\.\.?)?/[\w./-]*",
    re.IGNORECASE,
)
_KEY_CHARACTERS = re.compile(r"[\w+/=.-]{6,}", re.ASCII)
_ORDINARY_PIECE = re.compile(
    r"[A-Za-z][a-z]{0,15}(?:[A-Z][a-z]{2,15}){0,3}\d{0,2}[a-z]?|[A-Z]{1,5}\d{0,2}|[\dx]{0,9}|\d+e"
)


def _looks_random(value: str) -> bool:
    """Unlike `layer1.weight` or `LayerNorm`."""
    pieces = re.split(r"[_./-]", value) if _KEY_CHARACTERS.fullmatch(value) else []
    return not all(map(_ORDINARY_PIECE.fullmatch, pieces))


def _is_secret(value: str, suspicion: int) -> bool:
    if suspicion == _PLAIN or _STANDS_FOR_A_VALUE.fullmatch(value):
        return False
    if suspicion == _POSSIBLE:
        return _looks_random(value)
    return suspicion == _CERTAIN or not _NUMBER_MARKER_OR_PATH.fullmatch(value)


def _blanked(value: str) -> str:
    return "\n".join(MASK if line.strip() else line for line in value.split("\n"))


def _with_spans_replaced(text: str, edits: Iterable[tuple[int, int, str]]) -> str:
    pieces, done = [], 0
    for start, end, replacement in edits:
        pieces += [text[done:start], replacement]
        done = end
    return "".join(pieces) + text[done:]


# Secrets that need no name. In each pattern, the last group that matched is the secret.
_SHAPES = re.compile(
    r"(?<![A-Za-z0-9])("
    r"(?:hf|api_org)_(?=[a-z]{0,19}[A-Z0-9]|[a-z]{20})[A-Za-z0-9]{12,}"
    r"|(?:gh[pousr]|gsk|r8|npm|[sr]k_live|[sr]k_test)_[A-Za-z0-9]{12,}"
    r"|(?:github_pat_|wandb_v1_|glpat-|xox[abeprs]-|pypi-AgE|ya29\.|AIza|dckr_pat_)[\w-]{12,}"
    r"|sk-(?=[a-z_-]{0,40}[A-Z0-9]|[a-z]{20})[\w-]{12,}"
    r"|(?:AKIA|ASIA)[A-Z0-9]{12,}"
    r"|(?<![_-])eyJ[\w-]{8,}\.[\w.-]{8,}"
    r")"
    r"|PRIVATE KEY(?: BLOCK)?-----([A-Za-z0-9+/=\s\\]{16,})"
    r"|(?:hooks\.slack\.com/services/|discord(?:app)?\.com/api/webhooks/|api\.telegram\.org/bot)([\w/:-]+)"
    # A password may hold an @ or a slash, but digits before a slash are a port.
    r"|://[^\s/:\"']{0,128}:(?!\{[\w.]{0,80}\}@)(?:([^\s/\"']{1,2048})@|(?!\d{1,5}[/?])([^\s@\"']{1,128})@)"
    r"|(?<=http)s?://([\w-]{7,2048})@",
    re.ASCII,
)
_IN_A_SENTENCE = re.compile(
    r"(?i:authorization\\?[\"']?[:=] {0,4}\\?[\"']?(?:bearer|basic|token|digest|apikey) {1,4})([\w+/=.~-]+)"
    r"|\b[Bb]earer {1,4}(?![a-z]{1,15}(?![\w+/=~-]))([\w+/=.~-]+)"
    r"|(?<!\S)(?:-u|--user|--proxy-user)[ =][\"']?[\w.@-]{2,128}:(?!//)([^\s\"']+)"
    r"|\b(?:sshpass|login|mysql)\b[^\n;&|]{0,100}? -p ?(\"[^\"\n]+\"|'[^'\n]+'|[^\s\"']+)"
    r"|\bwandb login(?: --\w{1,20}){0,4} (\w[\w-]*)"
    r"|(?<![^\s=\"'])[\w.-]{1,64}:([^\s:/@\"'{]{1,128})@(?=[A-Za-z0-9-]{1,64}\.[A-Za-z0-9])"
)


def _without(pattern: re.Pattern[str], text: str) -> str:
    spans = (found.span(found.lastindex or 0) for found in pattern.finditer(text))
    return _with_spans_replaced(text, ((start, end, _blanked(text[start:end])) for start, end in spans))


_NAMED = re.compile(
    r"(?<![\w.-])(?P<name>(?:(?i:api|access|secret|private) (?=(?i:key|token)))?[\w.-]+)"
    r"(?P<link>(?:\\?[\"']\]?)?[ \t]{0,40}(?:=(?!=)|:(?![:=/])|\.{3,80})[ \t]{0,40}| is:? |[ \t]{1,40})"
)
_QUOTED = re.compile(r"""\\"((?:[^\\\n]|\\[^"\n])*)|"((?:[^"\\\n]|\\.)*)|'([^'\n]*)""")
_BARE = {
    _POSSIBLE: re.compile(r"([\w+/.-]+=*)(?![\w+/.=(\[-])"),
    _LIKELY: re.compile(r"([^\s,;&|\"')\]}]+)"),
    _CERTAIN: re.compile(r"((?:\\ |[^\s\"'])+)"),
}
_IN_A_QUERY = re.compile(r"([^\s&#\"')]+)")
_SIGNS_A_URL = re.compile(r"(?i:(?:x-\w+-)?(?:sig|signature|hmac|code))")
_IS_CODE = re.compile(r"[\w.]+[(\[]|[(\[{]|(?:self|args|cfg|config|os)\.\w|[bfr][\"']|(?i:bearer|basic|token) ")


def _named_values(text: str) -> Iterator[tuple[int, int, str]]:
    """`name=value`, `name: value` and `--name value`, as in a shell, a URL, a log or a comment."""
    done = 0
    for found in _NAMED.finditer(text):
        name, link, start = found["name"], found["link"].strip(), found.end()
        is_query = link == "=" and text[max(0, found.start() - 1) : found.start()] in ("?", "&")
        suspicion = _CERTAIN if is_query and _SIGNS_A_URL.fullmatch(name) else _suspicion(name)
        if suspicion == _PLAIN or found.start() < done:
            continue
        is_flag = name.startswith("-")
        if not link and (not is_flag or text.startswith("--", start)):
            suspicion = _POSSIBLE  # a sentence that only mentions a password, or a flag that takes no value
        elif link.startswith("is") and suspicion == _LIKELY:
            suspicion = _POSSIBLE
        if not is_flag and _IS_CODE.match(text, start):
            continue
        value = _QUOTED.match(text, start) or (_IN_A_QUERY if is_query else _BARE[suspicion]).match(text, start)
        if value is None:
            continue
        start, done = value.span(value.lastindex or 0)
        secret = text[start:done] if value.re is _QUOTED else text[start:done].rstrip(",;)")
        if _is_secret(secret, _CERTAIN if is_query else suspicion):
            yield start, start + len(secret), MASK
        else:
            done = start if value.re is _QUOTED else done


# Not `tokenize` or `ast`: they reject a piece of a statement, a traceback, and the repr of a config in a log.
_LEXEME = re.compile(
    r"(?<!\w)[bBfFrRuU]{0,2}(?:"
    r'"""(?P<long_double>(?:[^"\\]|\\[\s\S]?|"(?!""))*)(?:"""|\Z)'
    r"|'''(?P<long_single>(?:[^'\\]|\\[\s\S]?|'(?!''))*)(?:'''|\Z)"
    r'|"(?P<double>(?:[^"\\\n]|\\[\s\S])*)"'
    r"|'(?P<single>(?:[^'\\\n]|\\[\s\S])*)')"
    r"|(?P<word>\w+)|(?P<sign>[=!<>:]=|\\[\s\S]|[^\w \t])"
)
_LOGS_IN = re.compile(
    r"(?i:\w{0,40}?(?:(?:login|log_in|signin|(?<!de)sign_in)(?!(?-i:[a-z]))|authenticate|(?:basic|digest|bearer|token)_?auth)\w{0,40}|secretstr)"
)
_TAKES_NAME_AND_VALUE = _words("add_header get getattr getenv pop putenv set setattr setdefault setenv")
_OPENS_A_BLOCK = _words("class def elif except for if lambda while with")
_BEFORE_A_GROUP = _words("and else if in not or return yield")
_MOST_TARGETS = 32
_COLON = re.compile(r" {0,9}:")
_A_NAME = re.compile(r"[\w.-]+")


class _Scope:
    """What is known of a statement, or of the inside of a pair of brackets, up to the place being read."""

    def __init__(self, inherited: int = _PLAIN, bracket: str = "", callee: str | None = None) -> None:
        self.inherited, self.bracket, self.callee = inherited, bracket, callee
        self.value = inherited  # of a literal at this place
        self.name = _PLAIN  # of the latest name
        self.annotated = _PLAIN  # of the name before a colon
        self.next_item = _PLAIN  # after "--token", say
        self.option = _PLAIN  # of the option whose `default=` may follow
        self.targets: list[int] = []  # of the names before each comma
        self.unpacked: list[int] = []  # of the values still to come in a tuple assignment, last first
        self.has_assigned = self.is_block = False

    def assign(self, keyword: str, is_tight: bool) -> None:
        name = max(self.name, self.annotated, self.option if keyword == "default" else _PLAIN)
        if self.bracket:
            self.value = _CERTAIN if name and self.inherited == _CERTAIN else max(name, min(self.inherited, _POSSIBLE))
        elif self.targets and not self.has_assigned:
            self.unpacked = [*self.targets, name][::-1]
            # `x, token="..."` is more likely a line from the middle of a call.
            self.value = max(self.unpacked.pop(), name if is_tight else _PLAIN)
        else:
            self.value = name if self.targets else max(self.value, name)
        self.has_assigned, self.targets = True, self.targets if self.bracket else []

    def colon(self, follows_string: bool) -> None:
        if self.is_block:
            self.value, self.targets, self.is_block = self.inherited, [], False
        elif follows_string or self.bracket == "{":
            self.value = max(self.inherited, self.name)
        else:
            self.annotated = self.name

    def comma(self) -> None:
        self.targets.append(self.name)
        self.value = max(self.inherited, self.next_item, self.unpacked.pop() if self.unpacked else _PLAIN)
        self.name = self.annotated = self.next_item = _PLAIN

    def opened(self, bracket: str, callee: str | None, follows_equals: bool) -> _Scope:
        if callee is None and follows_equals and self.unpacked:
            inner = _Scope(_PLAIN, bracket)
            inner.value, inner.unpacked, self.unpacked = self.value, self.unpacked, []
            return inner
        if callee is None or (bracket == "(" and callee in _TAKES_NAME_AND_VALUE):
            return _Scope(self.value, bracket, callee)
        if bracket == "[":
            return _Scope(_PLAIN, bracket, callee)
        if _LOGS_IN.fullmatch(callee):
            return _Scope(_CERTAIN, bracket, callee)
        setter = _suspicion(callee) if callee.lower().startswith(("set", "save", "with")) else _PLAIN
        return _Scope(
            max(setter, self.value if self.value == _CERTAIN else min(self.value, _POSSIBLE)), bracket, callee
        )

    def closed(self, inner: _Scope) -> None:
        if inner.callee is None:
            self.targets += inner.targets[:_MOST_TARGETS]
        self.name = _PLAIN if inner.callee is not None and inner.bracket == "(" else inner.name

    def string(self, content: str, is_dict_key: bool) -> int:
        """Takes note of a string, which may be a name itself, and returns how suspect it is."""
        self.name = _suspicion(content) if _A_NAME.fullmatch(content) else _PLAIN
        is_looked_up = self.callee in _TAKES_NAME_AND_VALUE and len(self.targets) == (self.callee[-4:] == "attr")
        if content.startswith("-") and self.name:
            self.next_item = self.option = self.name
            return _PLAIN
        if is_looked_up or (self.bracket == "(" and not self.targets and content.lower() == "authorization"):
            self.next_item = self.name
            return _PLAIN
        return _PLAIN if is_dict_key or (self.option and content.startswith("-")) else self.value


def _literals(text: str, mask_inner: Callable[[str], str], is_code: bool) -> Iterator[tuple[int, int, str]]:
    """Masks the literals that their place shows to be secret. Other strings, and comments, go to `mask_inner`."""
    scopes, position, last, last_kind = [_Scope()], 0, "", "sign"
    while found := _LEXEME.search(text, position):
        scope, kind, position = scopes[-1], str(found.lastgroup), found.end()
        lexeme, (start, end) = found[kind], found.span(kind)
        if kind == "word":
            if lexeme.isdigit() and len(lexeme) > 3 and scope.value == _CERTAIN and last in ("=", ":", ","):
                yield start, end, MASK
            scope.name = _suspicion(lexeme)
            scope.is_block |= lexeme in _OPENS_A_BLOCK
        elif kind != "sign":
            compared = _PLAIN if last not in ("==", "!=") else scope.name if scope.name == _CERTAIN else _PLAIN
            is_dict_key = not scope.is_block and bool(_COLON.match(text, position))
            is_secret = _is_secret(lexeme, max(compared, scope.string(lexeme, is_dict_key)))
            yield start, end, _blanked(lexeme) if is_secret else mask_inner(lexeme)
            kind, lexeme = "string", ""
        elif lexeme == "#" and is_code:
            position = text.find("\n", end) % (len(text) + 1)
            yield end, position, mask_inner(text[end:position])
            continue
        elif lexeme in ("=", ":="):
            scope.assign(last, is_tight=text[start - 1 : start] != " ")
        elif lexeme == ":":
            scope.colon(follows_string=last_kind == "string")
        elif lexeme == ",":
            scope.comma()
        elif lexeme in ("(", "[", "{"):
            is_applied = (last_kind == "word" and last not in _BEFORE_A_GROUP) or last in (")", "]")
            scopes.append(scope.opened(lexeme, last if is_applied and lexeme != "{" else None, last == "="))
        elif lexeme in (")", "]", "}") and len(scopes) > 1:
            scopes[-2].closed(scope)
            scopes.pop()
        elif lexeme in ("\n", ";") and len(scopes) == 1:
            scopes = [_Scope()]
        last, last_kind = lexeme, kind


# Most text has none of these, and is passed on after one search.
_ANY_HINT = re.compile(
    r"key|token|pass|pw|pat\b|secret|cred|auth|bearer|cookie|jwt|log_?in|sign_?in|sig|hmac|code=|@|-[pu]"
)


def _without_literals(text: str) -> str:
    return _with_spans_replaced(text, _literals(text, _without_literals, is_code=False))


def mask_text(text: str) -> str:
    """For a message, a traceback, a line of a log, or a shell's command line."""
    text = _without(_SHAPES, text)
    if not _ANY_HINT.search(text.lower()):
        return text
    text = _without_literals(_without(_IN_A_SENTENCE, text))
    return _with_spans_replaced(text, _named_values(text))


def mask_source(text: str) -> str:
    """For Python, whole or in part. Only strings, numbers and comments change, so `token=args.token` stays."""
    return _with_spans_replaced(text, _literals(text, mask_text, is_code=True))


_SETTING = re.compile(r"([-+~]{0,2}[\w.-]+)=(.*)", re.DOTALL)


def mask_command(words: Sequence[str]) -> list[str]:
    """A word is a whole value, whatever spaces or quotes it holds."""
    result: list[str] = []
    for at, word in enumerate(words):
        before, setting = words[max(0, at - 6) : at], _SETTING.fullmatch(word)
        previous = before[-1] if before else ""
        # `db.password X` is how detectron2 and its kin take an option.
        is_option = _A_NAME.fullmatch(previous) and (previous[0] == "-" or "." in previous) and result[-1] != MASK
        suspicion = _suspicion(previous) if is_option else _PLAIN
        if (previous == "-p" and {"sshpass", "login"} & set(before)) or list(before[-2:]) == ["wandb", "login"]:
            suspicion = _CERTAIN
        if not word.startswith("--") and _is_secret(word, suspicion):
            result.append(MASK)
        elif setting and _is_secret(setting[2], _suspicion(setting[1])):
            result.append(f"{setting[1]}={MASK}")
        else:
            flag = "-u " if previous in ("-u", "--user", "--proxy-user") else ""
            result.append(mask_text(flag + word)[len(flag) :])
    return result


def hidden_in(masked: str, original: str) -> list[str] | None:
    """What stands in `original` where `masked` has a mask. None if the two differ elsewhere."""
    if MASK not in masked:
        return [] if masked == original else None
    first, *middle, last = masked.split(MASK)
    position, end, hidden = len(first), len(original) - len(last), []
    if position > end or not (original.startswith(first) and original.endswith(last)):
        return None
    for piece in middle:
        found = original.find(piece, position, end)
        if found < 0:
            return None
        hidden.append(original[position:found])
        position = found + len(piece)
    return [*hidden, original[position:end]]


@lru_cache(maxsize=4)
def values_in(words: tuple[str, ...]) -> tuple[str, ...]:
    """The secrets among these words that could not be taken for ordinary text if they turned up without a name."""
    pairs = zip(mask_command(words), words)
    values = {value for masked, word in pairs if masked != word for value in hidden_in(masked, word) or ()}
    return tuple(
        value
        for value in values
        if not value.startswith(("/", ".", "~")) and "\n" not in value and (_looks_random(value) or len(value) >= 12)
    )


_ONLY_NUMBERS = ("history", "histories", "curve")
_SOURCE_FIELDS = ("source", "code", "edit")


def mask_json(content: Any, known: Iterable[str] = ()) -> Any:
    """A masked copy of evidence or a report. The `known` values are masked wherever they stand."""
    command = content.get("command") if isinstance(content, dict) else None
    values = {*known, *(values_in(tuple(command)) if _is_list_of(str, command) else ())}  # type: ignore[arg-type]
    return _walked(content, "", tuple(sorted(values, key=lambda value: (-len(value), value))))


def _walked(content: Any, field: str, known: tuple[str, ...]) -> Any:
    if isinstance(content, str):
        return _masked_string(content, field in _SOURCE_FIELDS, known)
    if isinstance(content, dict):
        return {key: each if key in _ONLY_NUMBERS else _walked(each, key, known) for key, each in content.items()}
    if not isinstance(content, (list, tuple)):
        return content
    if field == "command" and _is_list_of(str, content):
        return [_without_values(word, known) for word in mask_command(content)]
    if field == "context" and _is_list_of((list, tuple), content) and all(len(row) == 2 for row in content):
        lines = _masked_string("\n".join(str(line) for _, line in content), True, known).split("\n")
        return [[number, line] for (number, _), line in zip(content, lines)]
    return [_walked(each, field, known) for each in content]


def _is_list_of(kind: type | tuple[type, ...], content: Any) -> bool:
    return isinstance(content, (list, tuple)) and all(isinstance(each, kind) for each in content)


@lru_cache(maxsize=2048)  # the same evidence is written again every few seconds
def _masked_string(text: str, is_source: bool, known: tuple[str, ...]) -> str:
    return _without_values(mask_source(text) if is_source else mask_text(text), known)


def _without_values(text: str, known: tuple[str, ...]) -> str:
    for value in known:
        text = text.replace(value, MASK)
    return text
