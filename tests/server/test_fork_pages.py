import pytest

import waypost

from support.served import run_path


def test_the_console_and_the_api_say_that_a_run_is_a_fork(shop, served):
    module = shop.load()
    served.start("r", "refund", "waiting")
    waypost.Client(module.app).fork(module.app, "r", id="f", before="pay")
    with pytest.raises(waypost.RunBlocked):
        module.refund.resume("f")
    browser, _ = served.signed_in()
    page = browser.get("/runs/f").text
    assert "a fork of" in page
    assert "it would have sent pay" in page
    assert "fork of r" in browser.get("/runs").text
    assert served.person("viewer").get(run_path("f")).json()["fork_of"] == "r"
