"""The manual agrees with what it is made from."""

import json

from bench import report


def test_the_benchmark_page_shows_the_stored_results():
    assert report.PAGE.read_text() == report.page(json.loads(report.RESULTS.read_text()))
