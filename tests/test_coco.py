"""`tvm-vision detect --coco`, with pycocotools as the judge."""

import json
import math

import numpy as np
import pycocotools.mask
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from tests.commands import bright_part, contents, square, strict_json
from tests.disks import full_disk
from tests.mutations import mutations, resavings
from tvm_vision.cli.coco_ids import AnnotatedIds
from tvm_vision.cli.detectors import Detection
from tvm_vision.cli.rle import encode_mask

pytest_plugins = ["tests.commands"]


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def annotate(folder, images, categories, **more):
    tree = {
        "images": [{"id": i, "file_name": name, "width": 64, "height": 48} for name, i in images.items()],
        "categories": [{"id": i, "name": name} for name, i in categories.items()],
    }
    (folder / "instances.json").write_text(json.dumps(tree | more))
    return folder / "instances.json"


def column(path, key):
    return [result[key] for result in strict_json(path.read_text())]


def test_masks_are_encoded_as_pycocotools_does(rng):
    masks = [rng.random((31, 17)) < density for density in (0, 0.02, 0.5, 0.98, 1)]
    masks.append(np.repeat(np.arange(60) % 2, rng.integers(1, 1 << rng.integers(1, 18, 60)))[:, None] > 0)
    for mask in masks:
        expected = pycocotools.mask.encode(np.asfortranarray(mask, "uint8"))
        assert encode_mask(mask) == {"size": expected["size"], "counts": expected["counts"].decode()}


def test_perfect_detections_score_1_for_boxes_masks_and_keypoints(detect_with, tmp_path):
    def find(image):
        (found,) = bright_part(image)
        keypoints = [[found.box[0] + i % 16, 9.0, 0.9] for i in range(17)]
        lost = Detection([math.nan] * 4, 1, "person", 0)
        return [lost, found._replace(label="person", number=0, mask=image[..., 0] > 0, keypoints=keypoints)]

    def truth(image_id, x):
        outline = [[x, 8, x + 16, 8, x + 16, 24, x, 24]]
        shape = {"bbox": [x, 8, 16, 16], "area": 256, "segmentation": outline, "iscrowd": 0}
        pose = {"keypoints": [v for i in range(17) for v in (x + i % 16, 9, 2)], "num_keypoints": 17}
        return {"id": image_id, "image_id": image_id, "category_id": 5, **shape, **pose}

    square(tmp_path / "day" / "1.png", 4)
    square(tmp_path / "night" / "1.png", 40)
    images = {"night/1.png": 7, "day/1.png": 9}
    annotations = annotate(tmp_path, images, {"person": 5}, annotations=[truth(7, 40), truth(9, 4)])
    flags = "--coco", "r.json", "--annotations", annotations
    status, lines, _ = detect_with("day", "night", *flags, find=find, names=["person"])
    assert status == 0
    for kind in ("bbox", "segm", "keypoints"):
        data_set = COCO(annotations)
        evaluation = COCOeval(data_set, data_set.loadRes("r.json"), kind)
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
        assert evaluation.stats[0] == pytest.approx(1)
    printed = lines[0]["detections"][1]["mask"]
    assert printed == column(tmp_path / "r.json", "segmentation")[0]
    assert np.argwhere(pycocotools.mask.decode(printed))[[0, -1]].tolist() == [[8, 4], [23, 19]]


def test_a_keypoint_without_a_position_is_zeros(detect_with, tmp_path):
    found = [Detection([0, 0, 9, 9], 1, "spot", 0, keypoints=[[1, 2], [math.nan, 2]])]
    detect_with(square(tmp_path / "a.png"), "--coco", "r.json", find=lambda _: found)
    assert column(tmp_path / "r.json", "keypoints") == [[1, 2, 1, 0, 0, 0]]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["a/007.png", "b/cat.png"], [7, "cat"]),
        (["day/1.png", "night/1.png", "night/2.png"], ["day/1", "night/1", "night/2"]),
        (["a/1.png", "a/01.png"], ["1", "01"]),
        (["a/1.png", "a/1.jpg"], ["1.png", "1.jpg"]),
    ],
)
def test_image_ids_without_annotations(detect_with, tmp_path, names, expected):
    assert detect_with(*(square(tmp_path / name) for name in names), "--coco", "r.json")[0] == 0
    assert column(tmp_path / "r.json", "image_id") == expected


@pytest.mark.parametrize(
    ("images", "inputs", "expected"),
    [
        ({"val\\é.png": 3}, ["other/e\u0301.png"], [3]),
        ({"./1.png": 1, "a/1.png": 2, "b/a/1.png": 3}, ["1.png", "a/1.png", "b/a/1.png"], [1, 2, 3]),
        ({"day/1.png": 1, "night/1.png": 2}, ["1.png"], "expected one image called '1.png', got 2"),
        ({"1.png": 1}, ["2.png"], "expected one image called '2.png', got 0"),
        ({"day/1.png": 1}, ["day/1.png", "night/1.png"], "would have the same image_id"),
        ({"a.mp4": 1}, ["a.mp4"], "is a video"),
    ],
)
def test_image_ids_from_annotations(tmp_path, images, inputs, expected):
    ids = AnnotatedIds(annotate(tmp_path, images, {"spot": 1}), ["spot"])
    paths = [tmp_path / name for name in inputs]
    if isinstance(expected, str):
        with pytest.raises(ValueError, match=expected):
            ids.images(paths)
    else:
        assert list(ids.images(paths).values()) == expected


@pytest.mark.parametrize(
    ("categories", "names", "expected"),
    [
        ({"1": 1, "2": 2}, ["0", "1"], [1, 2]),
        ({"1": 3, "0": 4}, ["0", "1"], [4, 3]),
        ({"dog": 9, "cat": 4}, ["0", "1"], [4, 9]),
        ({"dog": 9, "cat": 4}, [], [4, 9]),
        ({"all": 0, "dog": 1, "cat": 2}, ["cat", "dog"], [2, 1]),
        ({"all": 0, "dog": 1, "cat": 2}, ["0", "1"], "3 categories, and the model 2 classes"),
        ({"cat": 2}, ["cat", "dog"], "expected one category called 'dog', got 0"),
        ({"chat": 1, "chien": 2}, ["cat", "dog"], "no category has the name"),
    ],
)
def test_category_ids_from_annotations(detect_with, tmp_path, categories, names, expected):
    found = [Detection([0, 0, 9, 9], 1, label, number) for number, label in enumerate(names or "01")]
    flags = "--coco", "r.json", "--annotations", annotate(tmp_path, {"a.png": 1}, categories)
    status, _, errors = detect_with(square(tmp_path / "a.png"), *flags, find=lambda _: found, names=names)
    if isinstance(expected, str):
        assert (status, expected in errors[0], (tmp_path / "r.json").exists()) == (1, True, False)
    else:
        assert column(tmp_path / "r.json", "category_id") == expected


def test_annotations_are_read_or_named(tmp_path, rng):
    path = annotate(tmp_path, {"a.png": 7.0}, {"spot": 1})
    text = path.read_text()
    for data in [*resavings(text), text.encode("utf-16")]:
        path.write_bytes(data)
        assert json.dumps(list(AnnotatedIds(path, ["spot"]).images([tmp_path / "a.png"]).values())) == "[7]"
    errors = []
    for data in [b"[" * 100_000, b'{"images": "caf\xe9"}', *mutations(text, rng, 200)]:
        path.write_bytes(data)
        try:
            AnnotatedIds(path, ["spot"])
        except ValueError as error:
            errors.append(str(error))
    assert ("nested too deeply" in errors[0], "save the file as UTF-8" in errors[1]) == (True, True)
    assert all(error.startswith(f"{path}: ") for error in errors)


_RESULT = '{"image_id": 1, "category_id": 0, "bbox": [1, 2, 3, 4], "score": 0.5'


@pytest.mark.parametrize(
    ("text", "is_replaced"),
    [
        ("", True),
        ("[]", True),
        (f"[{_RESULT}}}]\r\n\r\n", True),
        (f'[{_RESULT}, "turned_box": [1, 2, 3, 4, NaN]}}]\n', True),
        ('[{"name": "cat"}]\n', False),
        ('[{"image_id": 1, "caption": "a cat"}]\n', False),
        (f'[{_RESULT}, "checked": true}}]\n', False),
        (f"[{_RESULT}}}]", False),
        (f"[{_RESULT}}}, 1]\n", False),
        ("[]\n" + " " * 99 + "notes", False),
        ('[{"image_id": ' + "[" * 100_000, False),
    ],
    ids=range(11),
)
def test_only_our_own_results_are_replaced(detect_with, tmp_path, text, is_replaced):
    (path := tmp_path / "labels.json").write_text(text)
    status, lines, errors = detect_with(square(tmp_path / "a.png"), "--coco", path)
    if is_replaced:
        assert (status, column(path, "image_id")) == (0, ["a"])
    else:
        assert (status, lines, path.read_text()) == (1, [], text)
        assert f"{path} is not an unchanged file of this command's results" in errors[0]


def test_a_run_that_fails_loses_no_results(detect_with, tmp_path):
    results = tmp_path / "r.json"
    for name in "abc":
        square(tmp_path / f"{name}.png")
    assert (detect_with("typo.png", "--coco", results)[0], results.exists()) == (1, False)
    assert (detect_with("a.png", "typo.png", "--coco", results)[0], column(results, "image_id")) == (1, ["a"])
    assert detect_with("a.png", "b.png", "typo.png", "--coco", results)[0] == 1
    assert column(results, "image_id") == ["a", "b"]
    before = contents(tmp_path)
    assert (detect_with("typo.png", "--coco", results)[0], contents(tmp_path)) == (1, before)
    with full_disk(10):
        assert (detect_with("c.png", "--coco", results)[0], contents(tmp_path)) == (1, before)
    status, _, errors = detect_with("a.png", "typo.png", "c.png", "--coco", results)
    assert (status, "r.incomplete.json" in errors[-1], results.read_bytes()) == (1, True, before["r.json"])
    assert column(tmp_path / "r.incomplete.json", "image_id") == ["a", "c"]
