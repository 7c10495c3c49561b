def test_the_console_warns_beside_each_form_that_may_repeat_an_effect(served):
    served.start("d", "doubtful", "blocked")
    served.start("g", "goodwill", "completed")
    browser, _ = served.signed_in()
    assert "This repeats credit (call 1), if that did happen." in browser.get("/").text
    for way, warning in {"undo": "This undoes credit (call 2)", "allow_new": "This may repeat credit (call 2)"}.items():
        assert warning in browser.get(f"/runs/g/rewind?before=1&{way}=on").text
    assert "credit (call 2)" not in browser.get("/runs/g/rewind?before=1").text
