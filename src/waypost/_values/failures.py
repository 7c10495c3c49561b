"""Stores errors as data, and rebuilds them so that a replay takes the same `except` clause."""

import contextlib
import itertools
import json
import re
import sys
import types
from collections.abc import Iterator
from typing import Any

from waypost._errors import Undecodable, Unstorable, WaypostError
from waypost._values import credentials
from waypost._values.blobs import Tree
from waypost._values.catalog import Catalog, class_name, loaded, module_name
from waypost._values.decoding import from_tree
from waypost._values.encoding import Encoder, is_too_large
from waypost._values.libraries import models
from waypost._values.secrets import MASK, Scrubber, mask_urls

_MESSAGE_CHARACTERS = 2000
_MOST_ERRORS = 10_000  # in a group and all the groups inside it
_NO_CLASSES = Catalog()
_UNNAMED_CREDENTIAL = (
    r"""(?i)([?&](?:key|sig|(?:x-amz-|x-goog-)?signature)=)[^\s&#"'\\)]+"""  # a Google key, or a signed URL
    r"""|(https?://)[^\s/:@"']{1,1024}(?=:?@)"""  # a key in the place of a user's name
    r"""|(header value:? b?')[^']+"""  # a client quotes a header that it refuses, such as a key with a line break
    # libpq quotes the piece of a connection string that it cannot parse, which is most often the password.
    r"""|((?:percent-encoded (?:token|value):|unexpected spaces found in|missing "=" after) ").*(?=")"""
    r"""|(failed to resolve host ')[^']{1,1024}(?=@)"""  # the rest of a password that has an @
    r"""|(Header part )\(.*(?= must be of type)"""  # requests quotes a header that is not a text
)
_QUOTED_INPUT = r"(?<=, input_value=)(?:.*(?=, input_type=)|.*)"  # the message may be cut off within it


class Dropped:
    """Takes the place of an error's attribute that could not be stored."""

    def __init__(self, kind: str) -> None:
        self._kind = kind

    def __bool__(self) -> bool:
        return False

    def __repr__(self) -> str:
        return f"<{self._kind}, not stored>"

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"Waypost could not store this error's {vars(self).get('_kind')}, so it has no .{name}; "
            "catch the error inside the step, and raise or return what you need"
        )


class _ErrorEncoder(Encoder):
    """Refuses NumPy's values. Reading one needs NumPy, which perhaps only the step that failed has imported."""

    def array(self, value: Any, depth: int) -> Tree:
        return self.unknown(value, depth)


class _ErrorScrubber(Scrubber):
    """Masks the undeclared credentials of one error, which its step may have read from anywhere."""

    def __init__(self, error: BaseException) -> None:
        super().__init__()
        for holder in ("request", "request_info", "response"):  # a server may quote what it was sent
            with contextlib.suppress(Exception):  # most errors have none, and httpx raises from its property
                held = getattr(error, holder)
                headers = getattr(held, "request", held).headers
                self.remember_texts(credentials.in_arguments(dict(headers)))
        self._hides_inputs = False
        if models.is_validation_error(type(error)):
            refused = list(_refused_credentials(error))
            self.remember_texts(refused)
            self._hides_inputs = bool(refused)

    def message(self, error: BaseException) -> str:
        text = _text_of(error)
        # Pydantic cuts the middle out of a long input, so what is left of a credential would not be recognised.
        return self.text(re.sub(_QUOTED_INPUT, MASK, text) if self._hides_inputs else text)

    def text(self, text: str) -> str:
        text = re.sub(_UNNAMED_CREDENTIAL, rf"\1\2\3\4\5\6{MASK}", super().text(text))
        if text.startswith(("{", "[")):
            with contextlib.suppress(ValueError, RecursionError):  # a response's body has to remain JSON
                hidden = _masked_strings(credentials.masked_json(given := json.loads(text)))
                return text if hidden == given else json.dumps(hidden)
        return credentials.masked_text(text)


def _masked_strings(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _masked_strings(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_masked_strings, value))
    return credentials.masked_text(value) if isinstance(value, str) else value


def _refused_credentials(invalid: Any) -> Iterator[str]:
    """The credentials in the inputs of a ValidationError. The input of a missing field is the object that lacks it."""
    for problem in invalid.errors():
        name = str(problem["loc"][-1]) if problem["loc"] and problem["type"] != "missing" else ""
        with contextlib.suppress(Exception):  # an input can be anything
            if not is_too_large([problem["input"]], _NO_CLASSES):
                yield from credentials.in_arguments({name: problem["input"]})


def _text_of(value: Any) -> str:
    """Returns the start of `str(value)`, without calling `str` if the result would exceed the size limit."""
    parts = value.args if isinstance(value, BaseException) else [value]
    is_text = isinstance(value, BaseExceptionGroup) or (len(parts) == 1 and type(parts[0]) is str)
    if not is_text and is_too_large(parts, _NO_CLASSES):
        first = parts[0][:_MESSAGE_CHARACTERS] if type(parts[0]) is str else ""
        return mask_urls(f"{first} (too large to store)".lstrip())
    return mask_urls(str(value))[:_MESSAGE_CHARACTERS]


def message_of(error: BaseException) -> str:
    try:
        return _ErrorScrubber(error).message(error)
    except Exception:
        return ""


def describe(error: BaseException) -> str:
    return _headline(type(error).__qualname__, message_of(error))


def describe_record(record: Tree) -> str:
    members = "; ".join(map(describe_record, record.get("members", [])[:3]))
    return _headline(record["classes"][0].partition(":")[2], members or record["message"])


def _headline(qualname: str, message: str) -> str:
    name = qualname.rpartition("<locals>.")[2]
    return f"{name}: {message}" if message else name


def to_record(error: BaseException, catalog: Catalog, scrubber: Scrubber) -> Tree:
    """Converts any error to a tree.

    An unstorable argument becomes its text, and an unstorable attribute a `Dropped`. Credentials are masked.
    """
    return _record(error, _ErrorEncoder(catalog), scrubber, itertools.count(1))


def _record(error: BaseException, encoder: Encoder, scrubber: Scrubber, counter: Iterator[int]) -> Tree:
    cls, catalog = type(error), encoder.catalog
    catalog.raised[class_name(cls)] = cls
    record: dict[str, Tree] = {
        "classes": [class_name(base) for base in cls.__mro__ if issubclass(base, BaseException)],
        "in_app": cls.__module__ in catalog.modules,
        "message": message_of(error),
    }
    if isinstance(error, BaseExceptionGroup):
        record["args"], record["members"] = [_or_text(error.message, encoder)], []
        for member in error.exceptions:
            if next(counter) > _MOST_ERRORS and record["members"]:
                break
            record["members"].append(_record(member, encoder, scrubber, counter))
    elif models.is_validation_error(cls):
        invalid: Any = error
        problems = [{key: p[key] for key in ("type", "msg", "loc", "input")} for p in invalid.errors()]
        if "input_value=" not in record["message"]:  # the model has `hide_input_in_errors`
            problems = [problem | {"input": MASK} for problem in problems]
        record["args"] = [invalid.title, [{key: _or_text(p[key], encoder) for key in p} for p in problems]]
    elif len(error.args) > 1 and is_too_large(error.args, catalog):
        record["args"] = [record["message"]]
    else:
        record["args"] = [_argument(error, argument, encoder) for argument in error.args]
    record["attributes"], record["dropped"] = {}, {}
    for name, value in _attributes(error):
        try:
            record["attributes"][name] = encoder.whole(value, name)
        except Unstorable:
            record["dropped"][name] = type(value).__qualname__
    own = _ErrorScrubber(error)
    given = {"args": record["args"]}
    if models.is_validation_error(cls):  # its title and the paths of its fields are names, and not credentials
        given = {str(index): problem["input"] for index, problem in enumerate(record["args"][1])}
    own.remember_texts(credentials.in_arguments(given | record["attributes"]))
    return record | {part: own.tree(scrubber.tree(record[part])) for part in ("message", "args", "attributes")}


def _argument(error: BaseException, value: Any, encoder: Encoder) -> Tree:
    """An object that the error keeps as an attribute and leaves out of its message is not stored even as text.

    aiohttp passes the request in that way, and its text has every header.
    """
    with contextlib.suppress(Unstorable):
        return encoder.whole(value, "argument")
    text = _or_text(value, encoder)
    if not isinstance(value, BaseException) and any(value is kept for kept in vars(error).values()):
        with contextlib.suppress(Exception):
            if text in _text_of(error):
                return text
        return repr(Dropped(type(value).__qualname__))
    return text


def _or_text(value: Any, encoder: Encoder) -> Tree:
    with contextlib.suppress(Unstorable):
        return encoder.whole(value, "argument")
    with contextlib.suppress(Exception):
        return _text_of(value)
    return type(value).__qualname__


def _attributes(error: BaseException) -> Iterator[tuple[str, Any]]:
    yield from vars(error).items()
    if isinstance(error, BaseExceptionGroup):
        return
    for base in type(error).__mro__:  # slots, and the C fields of built-in errors such as OSError.filename
        for name, member in vars(base).items():
            if isinstance(member, types.MemberDescriptorType) and not name.startswith("__"):
                value = getattr(error, name, None)
                if base.__module__ != "builtins" or (value is not None and (base, name) != (AttributeError, "obj")):
                    yield name, value


def from_record(record: Tree, catalog: Catalog) -> Exception:
    try:
        args = from_tree(record["args"], catalog)
        if "members" in record:
            args.append([from_record(member, catalog) for member in record["members"]])
        attributes = {name: Dropped(kind) for name, kind in record.get("dropped", {}).items()}
        attributes |= {name: from_tree(tree, catalog) for name, tree in record["attributes"].items()}
        cls = _class_of(record, catalog)
        error = _filled(_instantiate(cls, args), attributes)
        if record["message"] and not message_of(error):  # its __str__ needs something that was dropped
            speaking = _stand_in(class_name(cls), [cls], __str__=lambda _: record["message"])
            error = _filled(_instantiate(speaking, args), attributes)
        return error
    except (LookupError, TypeError) as damage:
        raise Undecodable(f"its error record is damaged ({damage!r})") from None


def _filled(error: Exception, attributes: dict[str, Any]) -> Exception:
    for name, value in attributes.items():
        with contextlib.suppress(AttributeError, TypeError):
            object.__setattr__(error, name, value)
    return error


def _instantiate(cls: type[Exception], args: list[Any]) -> Exception:
    if models.is_validation_error(cls):
        return models.validation_error(cls, *args)
    for base in cls.__mro__:
        # The first `__new__` that is written in C allocates the object without running any of the user's code.
        allocate = vars(base).get("__new__")
        if isinstance(allocate, types.BuiltinFunctionType) and issubclass(base, BaseException):
            with contextlib.suppress(TypeError):
                error: Exception = allocate(cls, *args)
                error.args = tuple(args)
                return error
    return _instantiate(_stand_in(class_name(cls), [cls.__mro__[1]]), args)


def _class_of(record: Tree, catalog: Catalog) -> type[Exception]:
    name = record["classes"][0]
    module, _, qualname = name.partition(":")
    nearby = [module_name(other) for other in sorted(catalog.modules)] if record["in_app"] else []
    for candidate in (name, *(f"{other}:{qualname}" for other in nearby)):
        if cls := _loaded_error(candidate, catalog):
            return _with_namesakes(cls)
    if "<locals>" not in qualname and (record["in_app"] or module in sys.modules):
        raise Undecodable(
            f"it raised {qualname} (from {module}), and there is no such class now; "
            f"if it was renamed, add app.register(NewName, formerly={qualname!r}), and if a library makes it on "
            "demand, pass it to app.register() at start-up"
        )
    # The call itself imported or defined the class, so an `except` clause in the workflow can name only its bases.
    return _stand_in(name, [cls for base in record["classes"][1:] if (cls := _loaded_error(base, catalog))])


def _with_namesakes(cls: type[Exception]) -> type[Exception]:
    """Returns a class that each class of this name would catch.

    botocore makes a `ThrottlingException` for each service and each session, and a record cannot tell them apart.
    """
    if cls.__module__ != "botocore.errorfactory":
        return cls
    base: Any = loaded("botocore.exceptions", "ClientError")
    namesakes = [other for other in base.__subclasses__() if class_name(other) == class_name(cls)]
    return _stand_in(class_name(cls), namesakes) if len(namesakes) > 1 else cls


def _loaded_error(name: str, catalog: Catalog) -> type[Exception] | None:
    module, _, qualname = name.partition(":")
    found = catalog.raised.get(name) or catalog.registered(name) or loaded(module, qualname)
    if found is None and module.startswith("waypost."):  # another release may have defined it in another module
        own = (cls for cls in _descendants(WaypostError) if cls.__module__.startswith("waypost."))
        found = next((cls for cls in own if cls.__qualname__ == qualname and "_stands_in" not in vars(cls)), None)
    if found is None and (module in sys.modules or module == module_name("__main__")):
        found = next((cls for cls in _descendants(Exception) if class_name(cls) == name), None)
    return found if isinstance(found, type) and issubclass(found, Exception) else None


def _descendants(cls: type) -> Iterator[type]:
    subclass: type
    for subclass in reversed(cls.__subclasses__()):  # if two classes share a name, the newer comes first
        if "_stands_in" not in vars(subclass):
            yield subclass
            yield from _descendants(subclass)


def _stand_in(name: str, bases: list[type], **methods: Any) -> type[Exception]:
    """Creates a class that stands in for an error class that is not loaded or cannot be instantiated."""
    module, _, qualname = name.partition(":")
    namespace = {"__module__": module, "__qualname__": qualname, "_stands_in": True, **methods}
    return type(qualname.rpartition(".")[2], tuple(bases) or (Exception,), namespace)
