"""Reading and writing OpenCV's cascade files."""

import gzip
import re

import numpy as np
import pytest

import tvm_vision as tv
from tests.cascades import assert_as_opencv
from tests.disks import full_disk
from tests.images import needs_opencv4
from tvm_vision.detect import files
from tvm_vision.detect.cascade.model import Feature, Node, Rectangle, Stage
from tvm_vision.selfcheck.samples.cascades import random_cascade, textures

NEW = """<?xml version="1.0"?>
<opencv_storage>
<cascade type_id="opencv-cascade-classifier">
  <stageType>BOOST</stageType> <featureType>HAAR</featureType> <height>10</height> <width>12</width>
  <featureParams><maxCatCount>0</maxCatCount></featureParams>
  <stages><_>
    <stageThreshold>-0.25</stageThreshold>
    <weakClassifiers><_>
      <internalNodes>0 1 0 1.5e-02
        -1 -2 1 -0.125</internalNodes>
      <leafValues>0.5 -1. 2.</leafValues></_></weakClassifiers></_></stages>
  <features>
    <_><rects><_>0 0 12 4 -1.</_><_>6 0 6 4 2.</_></rects></_>
    <_><rects><_>4 1 5 4 -1.</_><_>4 1 5 2 2.</_></rects><tilted>1</tilted></_></features></cascade>
</opencv_storage>
"""
OLD = """<?xml version="1.0"?>
<opencv_storage>
<thing type_id="opencv-haar-classifier">
  <size>12 10</size>
  <stages><_>
    <trees><_>
      <_><feature><rects><_>0 0 12 4 -1.</_><_>6 0 6 4 2.</_></rects><tilted>0</tilted></feature>
        <threshold>1.5e-002</threshold> <left_val>0.5</left_val> <right_node>1</right_node></_>
      <_><feature><rects><_>4 1 5 4 -1.</_><_>4 1 5 2 2.</_></rects><tilted>1</tilted></feature>
        <threshold>-0.125</threshold> <left_val>-1</left_val> <right_val>2</right_val></_></_></trees>
    <stage_threshold>-0.25</stage_threshold> <parent>-1</parent> <next>-1</next></_></stages></thing>
</opencv_storage>
"""
AXIS_ALIGNED = Feature((Rectangle(0, 0, 12, 4, -1), Rectangle(6, 0, 6, 4, 2)))
TILTED = Feature((Rectangle(4, 1, 5, 4, -1), Rectangle(4, 1, 5, 2, 2)), tilted=True)
EXPECTED = tv.Cascade((12, 10), [Stage((Node(AXIS_ALIGNED, 0.015, 0.5, Node(TILTED, -0.125, -1, 2)),), -0.25)])

SAVED_AS = {
    "plain": str.encode,
    "BOM": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "UTF-16": lambda text: text.encode("utf-16"),
    "comments": lambda text: text.replace("<_>", "<!-- é --><_>").replace(" 4 ", " <!-- h --> 4 ").encode(),
    "spacing": lambda text: re.sub(r">([^<]+)<", lambda m: ">\n\t" + m[1].replace(" ", "\t ") + " <", text).encode(),
    "a blank first line": lambda text: ("\n" + text).encode(),
}
YAML = """%YAML:1.0
cascade: !!opencv-cascade-classifier
   stageType: BOOST
   featureType: HAAR
   height: 10
   width: 12
   featureParams: { maxCatCount: 0 }
   stages:
      # stage 0
      -
         stageThreshold: -0.25
         weakClassifiers:
            -
               internalNodes: [ 0, 1, 0, 1.5e-02,
                   -1, -2, 1, -0.125 ]
               leafValues: [ 0.5, -1., 2. ]
   features:
      - { rects: [ [ 0, 0, 12, 4, -1. ], [ 6, 0, 6, 4, 2. ] ] }
      - { rects: [ [ 4, 1, 5, 4, -1. ], [ 4, 1, 5, 2, 2. ] ], tilted: 1 }
"""
OPENCV_TAKES = {
    "dashes.xml": NEW.replace("<stages>", "<!-- a -- b ---><stages>").encode(),
    "latin-1.xml": NEW.replace("<stages>", "<!-- Jos\xe9 --><by>Jos\xe9</by><stages>").encode("latin-1"),
    "unknown encoding.xml": NEW.replace('"1.0"', '"1.0" encoding="ANSI"').encode(),
    "attribute.xml": NEW.replace("<stages>", '<stages by="R & D <rd>">').encode(),
    "entity.xml": NEW.replace("<stages>", "<by>a&copy;</by><stages>").encode(),
    "comment between numbers.xml": NEW.replace("0.5 -1.", "0.5<!-- c -->-1.").encode(),
    "items.xml": NEW.replace("0.5 -1. 2.", "<_>0.5</_><_>-1.</_><_>2.</_>").encode(),
    "integers.xml": NEW.replace(">10<", ">012<").replace(">12<", ">0xC<").replace("6 0 6 4", "6. 0. 5.9 4.").encode(),
    "appended to.xml": (NEW + OLD.partition("\n")[2]).encode(),
    "padded.xml": NEW.encode() + bytes(9),
    "new.xml.gz": gzip.compress(NEW.encode()),
    "cascade.yml": YAML.encode(),
}


@pytest.fixture
def load(tmp_path):
    def load(data):
        (tmp_path / "a cascade.xml").write_bytes(data.encode() if isinstance(data, str) else data)
        return tv.Cascade.load(tmp_path / "a cascade.xml")

    return load


@pytest.mark.parametrize("form", SAVED_AS)
@pytest.mark.parametrize("text", [NEW, OLD], ids=["new", "old"])
def test_both_formats_however_they_were_saved(load, text, form):
    assert load(SAVED_AS[form](text)) == EXPECTED


@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_yaml_with_a_heading_and_other_line_ends(load, newline):
    assert load(f"# Visages à Noël\n{YAML}".replace("\n", newline).encode("utf-8-sig")) == EXPECTED


@needs_opencv4
@pytest.mark.parametrize("name", OPENCV_TAKES)
def test_what_opencv_loads_gives_its_boxes(tmp_path, rng, name):
    (tmp_path / name).write_bytes(OPENCV_TAKES[name])
    cascade, image = tv.Cascade.load(tmp_path / name), textures(rng, 1, 60, 40)[0]
    assert cascade == EXPECTED
    assert assert_as_opencv(cascade.detect(image, min_neighbors=0), tmp_path / name, image, min_neighbors=0)


@pytest.mark.parametrize(
    ("text", "old", "new", "message"),
    [
        (NEW, NEW[400:], "", "the file is cut off"),
        (NEW, NEW, "", "the file is empty"),
        (NEW, NEW, "text", "not valid XML"),
        (NEW, NEW, "<html><p/></html>", "expected a cascade inside <opencv_storage>, got <html>"),
        (NEW, "HAAR", "HOG", "expected the featureType HAAR or LBP, got HOG"),
        (NEW, "<height>10</height>", "", "<height> is missing"),
        (NEW, "<height>10", "<height>ten", "<height>: expected an integer, got 'ten'"),
        (NEW, "<height>10", "<height>256", "expected a window with sides from 3 to 255, got 12 x 256"),
        (NEW, "-2 1 -0.125", "-2 2 -0.125", "stage 0: feature index 2 is out of range"),
        (NEW, "-2 1 -0.125", "-2 -1 -0.125", "feature index -1 is out of range"),
        (NEW, "-1 -2 1", "-1 -3 1", "leaf index 3 is out of range"),
        (NEW, "-1 -2 1", "-1 1 1", "node index 1 is out of range"),
        (NEW, "0 1 0 1.5", "0 2 0 1.5", "node index 2 is out of range"),
        (NEW, "0.5 -1. 2.", "0.5 -1.", "one more leaf than nodes"),
        (NEW, "0.5 -1. 2.", "0.5 nan 2.", "expected a leaf that is finite"),
        (NEW, "1.5e-02", "1e39", "expected a threshold that is finite in float32"),
        (NEW, "1.5e-02", "0,015", "expected a number, got '0,015'"),
        (NEW, "6 0 6 4", "7 0 6 4", "feature 0: the rectangle 7 0 6 4 is out of range of the 12 x 10 window"),
        (NEW, "6 0 6 4", "6 0 -6 4", "rectangle 6 0 -6 4 is out of range"),
        (NEW, "4 1 5 4", "3 1 5 4", "the tilted rectangle 3 1 5 4 is out of range"),
        (NEW, "4 1 5 4", "4 2 5 4", "the tilted rectangle 4 2 5 4 is out of range"),
        (NEW, "<_>6 0 6 4 2.</_>", "<_>6 0 6 4 2.</_>" * 3, "expected 1 to 3 rectangles in a feature, got 4"),
        (OLD, "6 0 6 4", "6 7 6 4", "stage 0: the rectangle 6 7 6 4 is out of range"),
        (OLD, "<right_node>1", "<right_node>0", "node index 0 is out of range"),
        (OLD, "<left_val>0.5</left_val>", "", "<left_val> is missing"),
    ],
    ids=lambda value: value[:30] if len(value) < 100 else "",
)
def test_a_bad_file_gets_its_cause_named(load, text, old, new, message):
    with pytest.raises(ValueError, match=rf"a cascade\.xml: .*{re.escape(message)}"):
        load(text.replace(old, new))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_an_oversized_file_is_refused(load, pack):
    with pytest.raises(ValueError, match="larger than the limit of 32 MiB"):
        load(pack(bytes(files.MAX_BYTES + 1)))


@pytest.mark.parametrize(
    "text", ["<opencv_storage>" + "<_/>" * 500_000, "{a: [" + "0," * 1_000_000], ids=["XML", "YAML"]
)
def test_a_small_file_that_unpacks_to_much_is_refused_unparsed(load, text):
    with pytest.raises(ValueError, match=r"a cascade\.xml: it unpacks to more than 20 times its size"):
        load(gzip.compress(text.encode(), 1))


def test_a_cut_off_gzip_file_is_refused(load):
    with pytest.raises(ValueError, match="the gzip file is damaged or cut off"):
        load(gzip.compress(NEW.encode())[:-20])


def test_a_cascade_made_in_code_is_checked_too():
    with pytest.raises(ValueError, match="stage 0: the rectangle 0 0 12 4 is out of range of the 11 x 10 window"):
        tv.Cascade((11, 10), EXPECTED.stages)


def mutated(text, rng):
    tokens = re.findall(r"<[^>]*>|[^<\s]+|\s+", text)
    odd = [
        "-1",
        "0",
        "1",
        "2",
        "9",
        "255",
        "-2147483649",
        "9" * 5000,
        "1e38",
        "1e400",
        "nan",
        "",
        "<_/>",
        "&x;",
        "\0",
        "٣",
    ]
    for _ in range(rng.integers(1, 4)):
        numbers = [i for i, token in enumerate(tokens) if re.match(r"-?\d", token)]
        start = rng.integers(len(tokens))
        match rng.integers(6):
            case 0:
                del tokens[start : start + rng.integers(1, 8)]
            case 1:
                tokens[start:start] = tokens[start : start + rng.integers(1, 14)]
            case _:
                tokens[rng.choice(numbers)] = odd[rng.integers(len(odd))]
    data = bytearray("".join(tokens).encode())
    if rng.random() < 0.2:
        data[rng.integers(len(data))] = rng.integers(256)
    return bytes(data)


@pytest.mark.filterwarnings("ignore:.*encountered:RuntimeWarning")
@pytest.mark.parametrize("text", [NEW, OLD], ids=["new", "old"])
def test_a_fuzzed_file_is_refused_or_runs_as_the_reference(load, rng, text):
    image, loaded = textures(rng, 1, 18, 14)[0], 0
    for _ in range(1500):
        try:
            cascade = load(mutated(text, rng))
        except ValueError:
            continue
        loaded += 1
        options = {"scale": 2, "min_neighbors": 0}
        np.testing.assert_equal(
            cascade.detect(image, **options), tv.reference.cascade_detect(image, cascade, **options)
        )
    assert 50 < loaded < 1000


@needs_opencv4
def test_opencv_finds_the_same_boxes_with_what_we_save(rng, tmp_path):
    cascade, image = random_cascade(rng, (18, 14), (3, 9, 9, 20), depth=3, tilted=True), textures(rng, 1, 120, 90)[0]
    cascade.save(tmp_path / "saved.xml")
    assert tv.Cascade.load(tmp_path / "saved.xml") == cascade
    assert assert_as_opencv(cascade.detect(image, min_neighbors=0), tmp_path / "saved.xml", image, min_neighbors=0)


def test_a_failed_save_leaves_the_old_file(tmp_path):
    EXPECTED.save(tmp_path / "saved.xml")
    with full_disk(100), pytest.raises(OSError, match=r"File too large: .*saved\.xml"):
        EXPECTED.save(tmp_path / "saved.xml")
    assert [tv.Cascade.load(path) for path in tmp_path.iterdir()] == [EXPECTED]


def test_saving_replaces_a_cascade_and_no_other_file(tmp_path):
    (cascade := tmp_path / "opencv.xml").write_text(OLD)
    (labels := tmp_path / "labels.xml").write_text("<annotation/>")
    EXPECTED.save(cascade)
    with pytest.raises(FileExistsError, match=r"labels\.xml is not a cascade"):
        EXPECTED.save(labels)
    assert ("<featureType>" in cascade.read_text(), labels.read_text()) == (True, "<annotation/>")
