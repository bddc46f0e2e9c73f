from stainops.notices import collect_notices, notify, notify_each


def test_a_notice_is_collected_or_else_logged(caplog):
    with collect_notices() as notices:
        notify_each(["first", "second"], "things")
    notify("third")
    assert (notices, caplog.messages) == (["first", "second"], ["third"])


def test_a_long_list_ends_with_a_count():
    with collect_notices() as notices:
        notify_each([f"row {number}" for number in range(1020)], "rows are odd")
    assert notices[-2:] == ["row 19", "1,000 more rows are odd"]
