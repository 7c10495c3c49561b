import json
import subprocess
import urllib.error

import pydantic
import pytest

import waypost
from waypost._runtime.drivers import NeverRan
from waypost._values.codec import Codec


class Declined(ValueError):
    def __init__(self, *, code, client=None):
        super().__init__(f"declined with {code}")
        self.code, self.client = code, client


class Slotted(Exception):
    __slots__ = ("size",)


class Order(pydantic.BaseModel):
    cents: int


def raised(function):
    with pytest.raises(Exception) as caught:
        function()
    return caught.value


def again(error):
    """Through two codecs, as between two processes."""
    return Codec().load_error(Codec().store_error(error))


@pytest.mark.parametrize(
    ("error", "attributes"),
    [
        (Declined(code=51, client=object()), ["code"]),
        (KeyError(("a", 1)), []),
        (StopIteration(5), ["value"]),
        (raised(lambda: open("missing")), ["errno", "strerror", "filename"]),  # noqa: SIM115
        (raised(lambda: b"\xff".decode()), ["object", "start", "reason"]),
        (raised(lambda: json.loads("{")), ["pos", "doc"]),
        (raised(lambda: compile("(", "file", "exec")), ["lineno"]),
        (subprocess.CalledProcessError(2, ["ls"], b"out"), ["returncode", "output"]),
        (urllib.error.URLError("no route"), ["reason"]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_an_error_comes_back_with_its_class_text_and_attributes(error, attributes):
    back = again(error)
    assert (type(back), back.args, str(back)) == (type(error), error.args, str(error))
    assert [getattr(back, name) for name in attributes] == [getattr(error, name) for name in attributes]


def test_slots_notes_and_groups_come_back():
    slotted = Slotted()
    slotted.size = 3
    slotted.add_note("a note")
    group = again(ExceptionGroup("several", [slotted, Declined(code=1)]))
    assert (group.message, group.exceptions[0].size, group.exceptions[0].__notes__) == ("several", 3, ["a note"])
    assert group.exceptions[1].code == 1


def test_a_pydantic_validation_error_comes_back():
    back = again(raised(lambda: Order(cents="many")))
    assert isinstance(back, pydantic.ValidationError)
    assert [(p["type"], p["loc"], p["input"]) for p in back.errors()] == [("int_parsing", ("cents",), "many")]


def test_an_error_from_a_module_that_is_not_loaded_keeps_its_name_and_bases():
    back = again(type("Overloaded", (TimeoutError,), {"__module__": "some_sdk"})("busy"))
    assert (type(back).__name__, isinstance(back, TimeoutError), str(back)) == ("Overloaded", True, "busy")


def test_one_of_our_own_errors_comes_back_from_a_release_that_kept_it_in_another_file():
    stored = Codec().store_error(NeverRan("no"))
    moved = stored.replace(NeverRan.__module__.encode(), b"waypost._runtime.outcomes")
    assert (moved != stored, type(Codec().load_error(moved))) == (True, NeverRan)


def test_a_renamed_error_class_is_undecodable_until_it_is_registered():
    blob = Codec().store_error(Declined(code=1)).replace(b":Declined", b":Refused")
    codec = Codec()
    with pytest.raises(waypost.Undecodable, match="Refused"):
        codec.load_error(blob)
    codec.catalog.register(Declined, None, ("Refused",))
    assert type(codec.load_error(blob)) is Declined


def test_an_attribute_that_was_dropped_says_so_and_the_error_keeps_its_text():
    class HTTPError(Exception):
        def __str__(self):
            return f"status {self.response.__name__}"

    error, codec = HTTPError(), Codec()
    error.response = json
    back = codec.load_error(codec.store_error(error))
    assert (isinstance(back, HTTPError), str(back)) == (True, "status json")
    with pytest.raises(AttributeError, match="could not store this error's module"):
        back.response.status_code  # noqa: B018


@pytest.mark.parametrize(
    "error",
    [
        ValueError("404 for url: https://bank.test/pay?order=1&api_key=hunter2222"),
        ValueError("GET /v1/models?key=hunter2222 failed"),
        ValueError("https://bucket.test/a?X-Amz-Signature=hunter2222"),
        ValueError("https://hunter2222:@bank.test and https://hunter2222@bank.test"),
        ValueError("Illegal header value b'hunter2222\\n'"),
        ValueError(b"client_secret=hunter2222"),
        ValueError('{"error": ["cannot connect with password=hunter2222"]}'),
        ValueError(b'{"password": "hunter2222", "cut": "\\ud83d"}'),
        OSError("failed to resolve host 'hunter2222@db.test': Name or service not known"),
        Declined(code=1, client={"headers": {"Set-Cookie": "id=hunter2222"}}),
        ExceptionGroup("all", [OSError("sent {'Authorization': 'Bearer hunter2222'}")]),
    ],
)
def test_an_undeclared_credential_in_an_error_is_not_stored(error):
    back = again(error)
    assert "hunter2222" not in f"{back!r} {vars(back)} {Codec().describe(error)}"
    assert "***" in f"{back!r} {vars(back)}"


@pytest.mark.parametrize(
    "address",
    ["postgresql://u:hunter%zz@127.0.0.1/d", "postgresql://u:hunter%00@127.0.0.1/d", "password=my hunter"],
)
def test_a_password_that_libpq_cannot_parse_is_not_stored(address):
    psycopg = pytest.importorskip("psycopg")
    error = raised(lambda: psycopg.conninfo.conninfo_to_dict(address))
    back = again(error)
    assert "hunter" in str(error) and "hunter" not in f"{back!r} {Codec().describe(error)}"
    assert type(back) is psycopg.ProgrammingError


class Login(pydantic.BaseModel):
    username: str = pydantic.Field(min_length=2)
    password: str = pydantic.Field(pattern="!")


class Credentials(pydantic.BaseModel):
    auth: Login


@pytest.mark.parametrize(
    ("login", "kind", "field"),
    [
        ({"username": "ann", "password": "hunter2222"}, "string_pattern_mismatch", "password"),
        ({"username": "ann", "password": "hunter2222" * 9}, "string_pattern_mismatch", "password"),
        ({"note": "x" * 60, "password": "hunter2222" * 9 + "!"}, "missing", "username"),
        ({"username": "a", "password": "hunter2222!"}, "string_too_short", "username"),
    ],
)
def test_a_validation_error_loses_its_credentials_and_keeps_its_problems(login, kind, field):
    error = raised(lambda: Credentials(auth=login))
    back = again(error)
    assert "hunter" not in f"{back} {back.errors()} {Codec().describe(error)}"
    assert [(problem["type"], problem["loc"]) for problem in back.errors()] == [(kind, ("auth", field))]


def test_a_body_in_an_error_remains_json_when_it_is_masked():
    back = again(Declined(code=1, client='{"password": ["hunter2222"], "order": 7}'))
    assert json.loads(back.client) == {"password": "***", "order": 7}


def test_inputs_that_a_model_hides_in_its_errors_are_not_stored():
    class Pin(pydantic.BaseModel, hide_input_in_errors=True):
        digits: int

    assert "hunter" not in repr(again(raised(lambda: Pin(digits="hunter"))).errors())


def test_a_header_that_requests_refuses_is_not_stored():
    requests = pytest.importorskip("requests")
    error = raised(requests.Request("GET", "http://127.0.0.1", headers={"X-Key": ("hunter",)}).prepare)
    assert "hunter" in str(error) and "hunter" not in repr(again(error))
