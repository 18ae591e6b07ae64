import pytest

from keyrail.server.algorithms.json import paths


@pytest.mark.parametrize("path", ["$.users.u-1:é.name", "$.a[0][-12].7", "$[007]"])
def test_simple_path_is_parsed_without_general_parser(path, monkeypatch):
    expected_steps = paths._PathParser(path).parse_steps()
    monkeypatch.delattr(paths, "_PathParser")
    assert paths.parse_path(path.encode()).steps == expected_steps
