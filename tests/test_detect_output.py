"""What `tvm-vision detect` prints, and the drawn copies of `-o`."""

import math
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from tests.commands import bright_part, contents, square
from tests.disks import full_disk
from tvm_vision.cli import gallery
from tvm_vision.cli.detectors import Detection

pytest_plugins = ["tests.commands"]


@pytest.mark.parametrize("suffix", [".png", ".jpg"])
def test_a_copy_replaces_only_the_earlier_copy_of_the_same_image(detect_with, tmp_path, suffix):
    out = tmp_path / "out"
    day = square(tmp_path / "day" / f"1{suffix}")
    night = square(tmp_path / "night" / f"1{suffix}", 40)
    square(out / f"1.detections{suffix}", 20)
    (out / f"1.detections-2{suffix}").symlink_to("elsewhere")
    assert detect_with(day, "-o", out)[0] == 0
    first = contents(out)
    assert detect_with(night, "-o", out)[0] == 0
    second = contents(out)
    assert second.items() > first.items()
    assert detect_with(night, "-o", out, find=lambda _: [])[0] == 0
    assert {name for name, _ in contents(out).items() ^ second.items()} == {f"1.detections-4{suffix}"}
    assert len(os.listdir(out)) == 4


def test_runs_that_share_a_folder_lose_nothing(tmp_path):
    def run(number):
        pixels = np.full((4, 4, 3), number, "uint8")
        return gallery.Gallery(tmp_path, []).add_image(tmp_path / str(number) / "1.png", pixels, [])

    with ThreadPoolExecutor(8) as pool:
        paths = list(pool.map(run, range(24)))
    assert [np.array(Image.open(path)).max() for path in paths] == list(range(24))


@pytest.mark.parametrize("suffix", [".png", ".jpg"])
def test_a_full_disk_leaves_the_earlier_copy(detect_with, tmp_path, rng, suffix):
    Image.fromarray(rng.integers(256, size=(64, 64, 3), dtype="uint8")).save(image := tmp_path / f"a{suffix}")
    detect_with(image, "-o", tmp_path)
    before = contents(tmp_path)
    with full_disk():
        status, _, errors = detect_with(image, "-o", tmp_path, find=lambda _: [])
    assert (status, errors) == (1, [f"tvm-vision: {image}: cannot write its copy to {tmp_path}: File too large"])
    assert contents(tmp_path) == before


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_the_earlier_files_and_nothing_else(detect_with, tmp_path, monkeypatch, number):
    arguments = square(tmp_path / "a.png"), "-o", tmp_path, "--coco", tmp_path / "results.json"
    detect_with(*arguments)
    before = contents(tmp_path)
    monkeypatch.setattr(os, "fsync", lambda _: signal.raise_signal(number))
    status, _, errors = detect_with(*arguments, find=lambda _: [])
    assert (status, errors, contents(tmp_path)) == (128 + number, [], before)


def test_a_failure_of_standard_output_ends_the_run(detect_with, tmp_path, monkeypatch):
    images = [square(tmp_path / f"{name}.png") for name in "ab"]
    with open("/dev/full", "w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        status, _, errors = detect_with(*images)
    assert (status, errors) == (1, ["tvm-vision: cannot write to standard output: No space left on device"])


def test_numbers_that_json_lacks_are_null_and_are_not_drawn(detect_with, tmp_path):
    found = [
        Detection([math.nan, 0, 9, math.inf], 0.9, "a", 0),
        Detection([0, 0, 9, 9], math.inf, "a", 0),
        Detection([0, 0, 9, 9], 0.8, "a", 0, rotated_box=[1, 1, 1, 1, math.nan]),
        Detection([0, 0, 1e38, 1e38], 0.7, "a", 0, keypoints=[[math.nan, 1, 1], [1e38, -1e38, 1]]),
        Detection([-1e38, 0, 1e38, 9], 0.6, "a", 0, rotated_box=[1, 1, 1e38, 9, 30]),
    ]
    status, (line,), errors = detect_with(square(tmp_path / "a.png"), "-o", tmp_path, find=lambda _: found)
    assert (status, errors) == (0, [])
    first, second, third, fourth, _ = line["detections"]
    assert (first["box"], second["score"]) == ([None, 0, 9, None], None)
    assert (third["rotated_box"], fourth["keypoints"][0]) == ([1, 1, 1, 1, None], [None, 1, 1])


def test_names_with_control_characters_stay_whole_in_json(detect_with, tmp_path):
    image = square(tmp_path / os.fsdecode(b"\x1b[2J\n\xe9.png"))
    found = [detection._replace(label="\x9b2J") for detection in bright_part(np.array(Image.open(image)))]
    status, (line,), _ = detect_with(image, "-o", tmp_path, find=lambda _: found)
    assert (status, line["image"], line["detections"][0]["label"]) == (0, str(image), "\x9b2J")
