from pathlib import Path

import pytest

from numdiff.snapshot.storage.urls import Url, display_location, parse_location


@pytest.mark.parametrize(
    ("text", "plain"),
    [
        ("s3://bucket/old", "s3://bucket/old"),
        ("s3://name:hunter22@bucket/old", "s3://bucket/old"),
        ("s3://name:hunter22/with+slash@bucket/old", "s3://bucket/old"),
        ("s3://AKIAEXAMPLEEXAMPLE:12/hunter22@bucket/old", "s3://bucket/old"),
        ("ftp://name:hunter22@at@host/old", "ftp://host/old"),
        ("https://hunter22@host/old", "https://host/old"),
        ("https://host:8443/old@v2?sig=hunter22&by=a@b", "https://host:8443/old@v2"),
        ("https://[::1]:8443/old@v2", "https://[::1]:8443/old@v2"),
        ("zip://old::s3://name:hunter22@bucket/all.zip", "zip://old::s3://bucket/all.zip"),
        ("abfs://container@account/old?sas_token=hunter22", "abfs://container@account/old"),
    ],
)
def test_a_url_is_shown_without_its_credentials(text, plain):
    assert display_location(text) == str(parse_location(text)) == plain
    assert "hunter22" not in repr(parse_location(text)) + Url(text).scrubbed(f"could not reach '{text}'")


@pytest.mark.parametrize("text", ["old", "a:b@c/old?x", "C://old", "./s3://old"])
def test_a_path_stays_a_path(text):
    assert parse_location(text) == Path(text) and display_location(text) == text


def test_a_file_url_is_a_path():
    assert parse_location("file:///data/my%20runs") == Path("/data/my runs")
