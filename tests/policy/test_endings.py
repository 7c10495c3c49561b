import pytest

from waypost._policy.endings import ended_early


@pytest.mark.parametrize(("reason", "early"), [(None, True), ("stop", False)])
def test_the_events_of_openais_stream_helper_are_judged_by_their_chunks(reason, early):
    chunk = {"object": "chat.completion.chunk", "choices": [{"finish_reason": reason}]}
    assert ended_early([{"type": "chunk", "chunk": chunk}, {"type": "content.delta"}]) is early
