"""Training a cascade, from Python and from the command line."""

import contextlib
import json

import numpy as np
import pytest
import skimage.data
import tvm
from PIL import Image

import tvm_vision as tv
from tests.cascades import assert_as_opencv
from tests.images import needs_opencv4
from tvm_vision.cli import main
from tvm_vision.detect.cascade.model import ACCEPT_ALL
from tvm_vision.detect.cascade.training import boosting, negatives
from tvm_vision.detect.cascade.training.matrix import SortedMatrix
from tvm_vision.reference.cascade.detect import stages_passed
from tvm_vision.runtime.places import place_of
from tvm_vision.selfcheck.samples.cascades import labeled_patches, textures

LFW = (skimage.data.lfw_subset() * 255).round().astype("uint8")
FACES, OTHERS = LFW[:100], LFW[100:]
BACKGROUNDS = [skimage.data.coins()[::2, ::2], skimage.data.coffee()[::3, ::3], skimage.data.gravel()[:90, :120]]
QUICK = {"max_features": 1500, "negatives_per_stage": 300, "progress": False}


@pytest.fixture
def classes(rng):
    patches, labels = labeled_patches(rng, 240, 8, contrast=0.8)
    return patches[labels == 1], patches[labels == 0]


def test_faces_that_were_left_out_are_told_apart():
    right = 0
    for fold in range(4):
        held = np.arange(100) // 25 == fold
        cascade = tv.train_cascade(FACES[~held], OTHERS[~held], max_features=20_000, progress=False)
        right += cascade.classify(FACES[held]).sum() + (~cascade.classify(OTHERS[held])).sum()
    assert right >= 0.88 * len(LFW)


def test_each_stage_meets_its_rates_until_the_negatives_run_out(classes):
    cascade = tv.train_cascade(*classes, hit_rate=0.97, false_alarm_rate=0.4, progress=False)
    passed = [stages_passed(p.reshape(-1, 8), cascade, np.zeros(len(p), int), 8 * np.arange(len(p))) for p in classes]
    positives, others = (np.array([(p >= stage).sum() for stage in range(len(cascade.stages) + 1)]) for p in passed)
    assert 2 < len(cascade.stages) < 20
    assert (positives[1:] >= 0.97 * positives[:-1]).all()
    assert (others[1:] <= 0.4 * others[:-1]).all()
    assert others[-1] == 0


def test_every_backend_and_budget_gives_the_same_cascade(once, classes, rng):
    options = {"stages": 2, "max_features": 60, "max_stumps": 3, "negatives_per_stage": 50, "progress": False}
    images = list(textures(rng, 2, 30, 20))
    found = once.train_cascade(classes[0][:40], images, memory=200_000, **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(place_of(np.empty(0), "x"), "target", "cpu:native")
        assert found == tv.train_cascade(classes[0][:40], images, **options)
        assert found == tv.train_cascade(tvm.runtime.tensor(classes[0][:40]), images, memory=1, **options)
        assert found != tv.train_cascade(classes[0][:40], images, seed=1, **options)


@pytest.mark.parametrize("samples", [500, 32_768, 32_769])
def test_a_round_picks_the_best_stump_of_all(rng, samples):
    patches, labels = labeled_patches(rng, samples, 5, contrast=0.5)
    features, weights = tv.haar_feature_set(5, 5)[::23].copy(), rng.random(samples)
    matrix = SortedMatrix(place_of(patches, "patches"), patches, labels, features, memory=500 * samples)
    values = np.stack([matrix.values(i) for i in range(len(features))])
    stumps = tv.reference.best_stumps(values, values.argsort(stable=True), labels, weights)
    best = stumps.error.argmin()
    assert matrix.best_split(weights) == (best, (values[best] < stumps.threshold[best]).sum(), stumps.polarity[best])


def test_mining_spreads_over_the_images_and_takes_all_that_there_is(rng):
    """Each image has a brightness of its own. The first has one window, and the last is too small for any."""
    sizes = [(8, 8), (60, 50), (40, 70), (7, 90)]
    images = [60 * i + rng.choice(np.uint8([0, 59]), size) for i, size in enumerate(sizes)]
    place, cascade = place_of(images[0], "x"), tv.Cascade((8, 8), [ACCEPT_ALL])
    assert np.bincount(negatives.mine(place, cascade, images, 41, rng)[:, 0, 0] // 60).tolist() == [1, 20, 20]
    mined = negatives.mine(place, cascade, images, 10**6, rng)
    assert len(mined) == sum(len(cascade.detect(image, scale=1.2, min_neighbors=0)[0]) for image in images)
    assert cascade.classify(mined).all()


@needs_opencv4
def test_a_mined_cascade_finds_new_faces_and_opencv_agrees(tmp_path):
    cascade = tv.train_cascade(FACES[:75], BACKGROUNDS, stages=12, **QUICK)
    image = skimage.data.brick()[:70, :400].copy()
    for i, face in enumerate(FACES[75:85]):
        image[20:45, 40 * i + 6 : 40 * i + 31] = face
    boxes, _ = cascade.detect(image, min_neighbors=0)
    assert len({x // 40 for x, y, w, _ in boxes if abs(x % 40 - 6) < 5 and abs(y - 20) < 5 and w < 32}) >= 7
    assert sum(len(cascade.detect(background)[0]) for background in BACKGROUNDS) <= 2
    cascade.save(tmp_path / "faces.xml")
    assert assert_as_opencv(cascade.detect(image, min_neighbors=0), tmp_path / "faces.xml", image, min_neighbors=0)


def test_resuming_repeats_no_round_and_changes_nothing(tmp_path, monkeypatch, classes, rng):
    data, options = (classes[0], list(textures(rng, 3, 50, 40))), QUICK | {"stages": 3}
    expected, propose, rounds = tv.train_cascade(*data, **options), boosting.Booster.propose, []

    def interrupted(booster):
        rounds.append(len(rounds) % 3 < 2)
        if not rounds[-1]:
            raise KeyboardInterrupt
        return propose(booster)

    monkeypatch.setattr(boosting.Booster, "propose", interrupted)
    found = None
    while found is None:
        with contextlib.suppress(KeyboardInterrupt):
            found = tv.train_cascade(*data, checkpoint=tmp_path / "state.json", **options)
    assert found == expected
    assert 4 < sum(rounds) == sum(len(stage.trees) for stage in expected.stages)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda saved: saved | {"format": 2}, "its format is 2"),
        (lambda saved: saved | {"settings": saved["settings"] | {"seed": 5}}, "made with other seed"),
        (lambda saved: saved | {"settings": saved["settings"] | {"pictures": ""}}, "made with other images"),
        (lambda saved: saved | {"stumps": [[10**6, 0, 1]]}, "impossible stump"),
        (lambda saved: [saved], "it is damaged"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused_and_kept(tmp_path, classes, change, message):
    path = tmp_path / "state.json"
    tv.train_cascade(*classes, stages=1, checkpoint=path, **QUICK)
    path.write_text(text := json.dumps(change(json.loads(path.read_text()))))
    with pytest.raises(ValueError, match=f"cannot resume from .*state.json: .*{message}"):
        tv.train_cascade(*classes, checkpoint=path, **QUICK)
    assert path.read_text() == text


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"positives": FACES / 255}, TypeError, "positives: expected one of uint8, got float64"),
        ({"positives": FACES[:0]}, ValueError, "positives: expected one or more patches"),
        ({"positives": FACES // 64}, ValueError, "positives: expected a patch with a standard deviation above 10"),
        ({"negatives": OTHERS[:, :20]}, ValueError, r"negatives: expected shape \[M, 25, 25\]"),
        ({"negatives": []}, ValueError, "negatives: expected a window"),
        ({"negatives": [OTHERS[0], OTHERS]}, ValueError, r"negatives\[1\]: expected shape \[H, W\]"),
        ({"negatives": FACES}, ValueError, "no feature tells the positives from the negatives"),
        ({"hit_rate": 99.5}, ValueError, "hit_rate: expected a number above 0 and at most 1, got 99.5"),
        ({"false_alarm_rate": 1}, ValueError, "false_alarm_rate: expected a number of at least 0 and below 1"),
        ({"stages": 0}, ValueError, "stages: expected an integer from 1"),
    ],
)
def test_bad_input(changes, error, message):
    with pytest.raises(error, match=message):
        tv.train_cascade(**{"positives": FACES, "negatives": OTHERS} | QUICK | changes)


@pytest.fixture
def command(tmp_path):
    for name, images in (("my faces", FACES[:40]), ("other", BACKGROUNDS)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "notes.txt").write_text("not an image")
        for i, image in enumerate(images):
            zoom = 2 + i % 2 if name == "my faces" else 1
            Image.fromarray(image.repeat(zoom, 0).repeat(zoom, 1)).save(
                tmp_path / name / f"é {i}.{['png', 'JPG'][i % 2]}"
            )
    folders = [str(tmp_path / name) for name in ("my faces", "other")]
    return ["train", *folders, "-o", str(tmp_path / "faces.xml"), "--max-features=500", "--negatives-per-stage=200"]


def test_the_command_trains_and_later_adds_stages(command, tmp_path, capsys):
    assert main([*command, "--stages=2"]) == 0
    first = tv.Cascade.load(tmp_path / "faces.xml")
    assert (first.window, len(first.stages)) == ((24, 24), 2)
    assert "Stage 2: " in capsys.readouterr().err
    assert main([*command, "--stages=3"]) == 0
    assert tv.Cascade.load(tmp_path / "faces.xml").stages[:-1] == first.stages
    output = capsys.readouterr()
    assert ("Resuming after 2 stages" in output.err, "Stage 2: " in output.err) == (True, False)
    assert "faces.xml: 3 stages" in output.out


def test_the_command_names_what_is_wrong_before_it_trains(command, tmp_path, capsys):
    (tmp_path / "empty").mkdir()
    assert main([command[0], str(tmp_path / "empty"), *command[2:]]) == 1
    assert "empty: no images in this folder" in capsys.readouterr().err
    assert main([*command, "-o", str(tmp_path / "missing" / "faces.xml")]) == 1
    assert "in a folder that exists" in capsys.readouterr().err
    assert not list(tmp_path.glob("faces.*"))


def test_the_command_names_bad_images_and_trains_on_the_rest(command, tmp_path, capsys):
    for folder in ("my faces", "other"):
        (tmp_path / folder / "broken.png").write_bytes(b"\x89PNG")
        for size in ((1, 1), (1, 70_000), (70_000, 1)):
            Image.new("L", size).save(tmp_path / folder / f"{size}.png")
    assert main([*command, "--stages=1"]) == 1
    assert capsys.readouterr().err.count("broken.png: not an image") == 2
    assert len(tv.Cascade.load(tmp_path / "faces.xml").stages) == 1
