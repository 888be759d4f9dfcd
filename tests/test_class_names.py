"""Files of class names."""

import gzip

import pytest

from tvm_vision.detect.models.names import read_names

_ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}, *a{i}]\n" for i in range(60))


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("coco.names", "no\r\n café au lait \r\n\r\n".encode("utf-8-sig"), None),
        ("names.txt", "no\ncafé au lait".encode("utf-16"), None),
        ("data.YAML", "nc: 2\nnames:\n  1: café au lait\n  0: no  # none\n".encode(), None),
        ("data.yml", "names: [no, café au lait]".encode(), None),
        ("names.json", b'{"0": "no", "1": "caf\\u00e9 au lait"}', None),
        ("config.json", b'{"d_model": 256, "id2label": {"0": "no", "1": "caf\\u00e9 au lait"}}', None),
        ("data.yaml.gz", gzip.compress("all: &all [no, café au lait]\nnames: *all".encode(), mtime=0), None),
        pytest.param("data.yaml", f"{_ALIASES}names: *a60".encode(), "expected a list of names", id="nested aliases"),
        pytest.param("data.yaml", b"- " * 100000, "nested more than 32 deep", id="nested lists"),
        pytest.param("names.json", b"[" * 100000, "", id="nested arrays"),
        pytest.param("names.txt", gzip.compress(b"a\n" * (1 << 20)), "larger than the limit", id="gzipped"),
        ("names.json", b'{"1999999999": "no"}', "expected class numbers below"),
        ("names.txt", "no\ncafé".encode("cp1252"), "save the file as UTF-8"),
        ("names.txt", b"no\n\ntea", "the line after 'no' is blank"),
        ("names.txt", b"\n", "empty"),
        ("data.yaml", b"path: here", "expected a list of names"),
        ("data.yaml", b"names: [no", "line 1"),
    ],
)
def test_files_of_names(tmp_path, name, content, expected):
    (tmp_path / name).write_bytes(content)
    if expected is None:
        assert read_names(tmp_path / name) == {0: "no", 1: "café au lait"}
    else:
        with pytest.raises(ValueError, match=f"{name}: .*{expected}"):
            read_names(tmp_path / name)
