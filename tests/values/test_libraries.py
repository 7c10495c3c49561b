"""The values of other libraries: generic models, what SDKs return, NumPy and attrs."""

import asyncio
import gc
import json
import sys
import tracemalloc
import typing
from types import SimpleNamespace

import pydantic
import pytest

import waypost
from waypost._errors import Undecodable
from waypost._values import blobs, display
from waypost._values.catalog import Custom
from waypost._values.codec import Codec, supplied

from support.programs import program
from support.project import KILLED
from support.world import die_once, note, notes

T = typing.TypeVar("T")
MESSAGES = [{"role": "user", "content": "Refund?"}]


class Verdict(pydantic.BaseModel):
    refund: bool


class Page(pydantic.BaseModel, typing.Generic[T]):
    items: list[T]


def codec_for(annotation):
    codec = Codec()
    codec.catalog.admit(annotation)
    return codec


def read_back(value, annotation=typing.Any):
    """The value as a result and as an argument, read by a codec that has seen only the annotation."""
    writer, reader = codec_for(annotation), codec_for(annotation)
    back = reader.load(writer.store(value, "result")[0])
    argument = reader.load_arguments(writer.store_arguments({"it": value}), {}, {})[0]["it"]
    assert type(back) is type(argument) is type(value)
    assert reader.digest({"it": back}) == reader.digest({"it": argument}) == writer.digest({"it": value})
    return back


def given_as_json(value, annotation):
    return codec_for(annotation).load(blobs.pack(supplied(value, "input")), annotation)


def shown(value, annotation=typing.Any):
    return display.shown(codec_for(annotation).tree_of(value, "result")[0])


@pytest.mark.parametrize(
    "argument", [Verdict, int, list[Verdict], Verdict | None, tuple[str, ...], typing.Literal["a", 1], Page[Verdict]]
)
def test_a_generic_model_is_made_again_from_its_arguments(argument):
    page = Page[argument](items=[])
    assert read_back(page, Page | Verdict) == page


@pytest.mark.parametrize("recipe", [None, ["x:Page", None], ["x:Page", "wave:Wave_read"], [{"variable": "wave:T"}]])
def test_a_generic_model_with_unknown_arguments_keeps_its_digest_and_imports_nothing(recipe, monkeypatch):
    monkeypatch.delitem(sys.modules, "wave", raising=False)
    tree = {"$": "object", "class": f"{__name__}:Page[Gone]", "v": {"items": [1]}}
    codec = codec_for(Page)
    back = codec.value_of(tree | ({"generic": recipe} if recipe else {}))
    assert back == Page(items=[1]) and "wave" not in sys.modules
    assert codec._compared("it", back)[0] == tree | {"class": "Page[Gone]"}


@pytest.mark.slow
def test_what_the_sdks_return_is_read_by_a_new_process(sync_project):
    for library in ("openai", "anthropic", "stripe", "numpy", "attrs"):
        pytest.importorskip(library)

    @program
    def asking(app):
        import typing

        import anthropic
        import attrs
        import httpx2
        import numpy as np
        import openai
        import pydantic
        import stripe
        from anthropic.types import ParsedMessage
        from openai.types.chat import ParsedChatCompletion
        from openai.types.responses import ParsedResponse

        T = typing.TypeVar("T")

        class Verdict(pydantic.BaseModel):
            refund: bool

        class Page(pydantic.BaseModel, typing.Generic[T]):
            items: list[T]

        @attrs.frozen
        class Scores:
            values: np.ndarray

        def client(kind, **reply):
            http = httpx2.Client(transport=httpx2.MockTransport(lambda _: httpx2.Response(200, json=reply)))
            return kind(api_key="key", base_url="http://127.0.0.1", http_client=http)

        text, asked = '{"refund": true}', [{"role": "user", "content": "Refund?"}]

        @app.step
        def chat() -> ParsedChatCompletion[Verdict]:
            choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": text}}
            completions = client(openai.OpenAI, id="c", choices=[choice]).chat.completions
            return completions.parse(model="m", messages=asked, response_format=Verdict)

        @app.step
        def respond() -> ParsedResponse[Verdict]:
            said = {"type": "message", "content": [{"type": "output_text", "text": text}]}
            return client(openai.OpenAI, id="r", output=[said]).responses.parse(input=asked, text_format=Verdict)

        @app.step
        def message() -> ParsedMessage[Verdict]:
            messages = client(anthropic.Anthropic, id="m", content=[{"type": "text", "text": text}]).messages
            return messages.parse(model="m", max_tokens=9, messages=asked, output_format=Verdict)

        @app.step
        def others() -> tuple[Page, stripe.Refund, Scores]:
            charge = {"object": "charge", "outcome": {"type": "authorized"}, "customer": {"object": "customer"}}
            refund = stripe.Refund.construct_from({"id": "re_1", "charge": charge}, "sk_test_x")
            return Page[Verdict](items=[Verdict(refund=True)]), refund, Scores(np.eye(2, dtype="f4"))

        @app.step
        def keep(values):
            note("kept")

        @app.workflow
        def main():
            got = [chat(), respond(), message(), *others()]
            keep(got)
            note("seen", repr([(type(value), str(value)) for value in got]))
            die_once()
            verdicts = [got[0].choices[0].message.parsed, got[1].output_parsed, got[2].parsed_output, *got[3].items]
            return [*(verdict.refund for verdict in verdicts), got[4].charge.outcome.type, got[5].values.sum()]

    sync_project.write(asking)
    sync_project.run(exits=KILLED)
    assert sync_project.run().json == [True, True, True, True, "authorized", 2]
    first, second = notes("seen")
    assert first == second and len(notes("kept")) == 1


def test_a_stripe_object_keeps_its_data_and_neither_stores_a_key_nor_takes_the_global_one(monkeypatch):
    stripe = pytest.importorskip("stripe")
    monkeypatch.setattr(stripe, "api_key", "sk_test_global")
    data = {"object": "payment_intent", "client_secret": "pi_1_secret_2", "description": "", "metadata": {"items": "1"}}
    page = stripe.ListObject.construct_from({"data": [data]}, "sk_test_mine")
    annotation = stripe.ListObject[stripe.PaymentIntent]
    back = read_back(page, annotation)
    assert back == page and type(back.data[0]) is stripe.PaymentIntent
    assert {back.api_key, back.data[0].api_key} == {"a-stored-object-has-no-api-key"}
    assert shown(page, annotation) == {"data": [data | {"client_secret": "***"}]}
    assert given_as_json(page.data[0], stripe.PaymentIntent) == page.data[0]


def test_an_object_of_a_stripe_before_15_is_stored_by_its_registered_functions(monkeypatch):
    old = type("StripeObject", (dict,), {})
    monkeypatch.setitem(sys.modules, "stripe._stripe_object", SimpleNamespace(StripeObject=old))
    monkeypatch.setitem(sys.modules, "stripe._object_classes", SimpleNamespace(OBJECT_CLASSES={}))
    codec = codec_for(old)
    with pytest.raises(waypost.Unstorable, match="encode="):
        codec.store(old(id="re_1"), "result")
    codec.catalog.register(old, Custom(dict, old))
    back = codec.store(old(id="re_1"), "result")[1]
    assert type(back) is old and back == {"id": "re_1"}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_gemini_s_response_keeps_its_parsed_answer_and_a_reason_newer_than_the_sdk():
    types = pytest.importorskip("google.genai.types")
    content = {"parts": [{"text": "{}", "thought_signature": b"\xff"}]}
    response = types.GenerateContentResponse(candidates=[{"content": content, "finish_reason": "NEW"}])
    response.parsed = Verdict(refund=True)
    assert read_back(response, types.GenerateContentResponse) == response


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_litellm_s_response_comes_back_equal(monkeypatch):
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")
    litellm = pytest.importorskip("litellm")
    import httpx2
    import openai

    call = {"id": "c", "type": "function", "function": {"name": "pay", "arguments": "{}"}}
    choice = {"index": 0, "finish_reason": "tool_calls", "message": {"role": "assistant", "tool_calls": [call]}}
    usage = {"prompt_tokens": 2, "total_tokens": 2, "prompt_tokens_details": {"cached_tokens": 1}}
    reply = {"id": "r", "created": 1, "model": "m", "choices": [choice], "usage": usage}
    http = httpx2.Client(transport=httpx2.MockTransport(lambda _: httpx2.Response(200, json=reply)))
    where = {"api_key": "sk-not-for-the-store", "base_url": "http://127.0.0.1"}
    with asyncio.Runner():  # or litellm makes a loop, and leaves it open
        response = litellm.completion("openai/m", MESSAGES, client=openai.OpenAI(http_client=http, **where), **where)
    back = read_back(response, litellm.ModelResponse)
    assert back == response and back.model_dump() == response.model_dump()
    assert where["api_key"] not in json.dumps(codec_for(litellm.ModelResponse).tree_of(response, "result")[0])


class Open(pydantic.BaseModel, extra="allow"):
    audio: str | None = None


def test_a_model_keeps_a_deleted_field_deleted_and_may_hold_its_neighbours_as_extras():
    model = Open(usage=Verdict(refund=True))
    del model.audio
    back = read_back(model, Open)
    assert back == model and not hasattr(back, "audio")


@pytest.fixture
def np():
    return pytest.importorskip("numpy")


@pytest.mark.parametrize(
    "dtype", ["?", "i1", "u8", ">i4", "f2", "f4", "f8", "c8", "U3", "S3", "M8[ns]", ">M8[D]", "m8[s]"]
)
def test_numpy_s_values_keep_their_dtype_shape_and_bytes(np, dtype):
    whole = (np.arange(6) / 3 if dtype[0] in "fc" else np.arange(6)).astype(dtype).reshape(2, 3)
    for value in (whole, whole.T, whole[:, :0], whole[:0], whole[1, 1, ...], whole[1, 1]):
        back = read_back(value)
        assert (back.dtype, back.shape, back.tobytes()) == (value.dtype, value.shape, value.tobytes())


def test_numpy_s_odd_items_come_back(np):
    ragged = np.fromiter([[1, 2], [3, 4], None], object)
    for value in (np.array([np.nan, -np.inf, -0.0]), np.array(["NaT", "2026"], "M8[s]"), np.timedelta64("NaT"), ragged):
        assert repr(read_back(value)) == repr(value)


def test_an_array_s_digest_follows_its_content_and_not_its_memory(np):
    def digest(value):
        return Codec().digest({"it": value})

    square = np.arange(4).reshape(2, 2)
    assert digest(square) == digest(np.asfortranarray(square))
    assert len({*map(digest, [square, square.T, square.ravel(), square.astype("i2"), square.tolist()])}) == 5
    stored = {"$": "numpy", "dtype": "<i8", "shape": [2, 2], "v": [[0, 1], [2, 3]]}
    assert Codec()._compared("it", square)[0] == stored


def test_a_model_that_holds_a_numpy_float_has_the_digest_that_the_release_gave_it(np):
    page = Page(items=[np.float64(0.5)])
    assert Codec()._compared("it", page)[0]["v"] == {"items": {"$": "json", "v": "[0.5]"}}
    assert type(read_back(page, Page).items[0]) is np.float64


def test_a_large_value_s_digest_does_not_depend_on_which_numpy_floats_are_one_object(np):
    def digest(first, second):
        return Codec().digest({"it": ["x" * 2**20, Page(items=[first]), Page(items=[second])]})

    half = np.float64(0.5)
    assert digest(half, half) == digest(half, np.float64(0.5))


def test_an_array_that_would_not_come_back_or_is_too_large_is_refused_in_little_memory(np):
    refused = {
        "dtype": [np.zeros(1, [("a", "i4")])],
        "MaskedArray": [np.ma.masked_array([1], [True])],
        "secret": [np.array(["postgresql://me:hunter22@db/x"])],
        "larger than the limit": [np.broadcast_to(0.5, 10**9), np.empty((10**9, 0))],
    }
    tracemalloc.start()
    try:
        for why, values in refused.items():
            for value in values:
                with pytest.raises(waypost.Unstorable, match=why):
                    Codec().store(value, "result")
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


def test_without_numpy_an_array_is_shown_and_masked_but_imports_nothing(np, monkeypatch):
    headers = np.array([["Authorization", "Bearer abcdef"]])
    assert Codec().fingerprint({"it": headers}).sensitive == ("it",)
    blob, error = Codec().store([headers, np.int8(5)], "result")[0], Codec().store_error(KeyError(np.int8(5)))
    monkeypatch.delitem(sys.modules, "numpy")
    assert display.shown(blobs.unpack(blob)) == [[["Authorization", "***"]], 5]
    assert Codec().load_error(error).args == ("5",)
    with pytest.raises(Undecodable, match="import numpy"):
        Codec().load(blob)
    assert "numpy" not in sys.modules


def test_json_becomes_the_annotated_array_unless_that_would_change_it(np):
    from numpy.typing import NDArray

    for value, annotation in [
        (np.array([[0.5, np.nan]], "f4"), NDArray[np.float32]),
        (np.array([1, 2]), np.ndarray),
        (np.int8(5), np.int8),
    ]:
        assert repr(given_as_json(value, annotation)) == repr(value)
    for raw, annotation in [(1.5, np.int8), (300, np.int8), ([1], np.int8), ([1, "a"], np.ndarray), (1e9, np.float16)]:
        with pytest.raises(Undecodable):
            given_as_json(raw, annotation)


@pytest.mark.parametrize("slots", [True, False])
def test_an_attrs_object_comes_back_without_its_converters(slots):
    attrs = pytest.importorskip("attrs")
    gc.disable()  # which keeps the class that `slots=True` replaces
    try:

        @attrs.frozen(slots=slots, cache_hash=True)
        class Account:
            cents: int = attrs.field(converter=lambda euros: euros * 100)
            _api_key: str = "abcdefgh"
            tags: tuple = attrs.Factory(tuple)

        @attrs.frozen(slots=slots)
        class Savings(Account):
            pass

        for account in (Account(2), Savings(2)):
            assert {account} == {read_back(account, Account)}
    finally:
        gc.enable()
    assert shown(Account(2), Account) == {"cents": 200, "_api_key": "***", "tags": []}
    codec = codec_for(Account)
    assert codec.value_of(codec.tree_of(Account(2), "it")[0] | {"v": {"cents": 200}}) == Account(2)


def test_json_becomes_an_attrs_object_unless_a_field_is_misspelt():
    attrs = pytest.importorskip("attrs")
    order = attrs.make_class("Order", {"cents": attrs.field(type=int, default=0)})
    assert given_as_json(order(5), order) == order(5)
    with pytest.raises(Undecodable, match="no field 'cent'"):
        given_as_json({"cent": 5}, order)


def test_an_attrs_class_can_be_migrated():
    attrs = pytest.importorskip("attrs")
    old, new = attrs.make_class("Order", ["euros"]), attrs.make_class("Order", ["cents"])
    app = waypost.App("shop", store="memory:")
    app.register(new, migrate=lambda fields: {"cents": fields["euros"] * 100})
    back = app._home.codec.load(codec_for(old).store(old(2), "result")[0])
    assert back == new(200) and app._home.codec.digest({"it": back}) == Codec().digest({"it": old(2)})
