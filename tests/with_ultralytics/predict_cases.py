"""`accelerate(YOLO(...))` beside the model itself."""

import copy
import pickle
import runpy
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

from tests.backends import HAS_GPU
from tests.examples import example
from tvm_vision.pytorch import accelerate

from .models import MODES, TASKS, assert_same, frame, pair, published, small
from .offline import YOLO, ultralytics

in_both_modes = pytest.mark.parametrize("cuda_graph", MODES)
DEVICE = "cuda" if HAS_GPU else "cpu"
SIZES = [(480, 270), (270, 480), (333, 211), (100, 37), (160, 160), (500, 301), (640, 3)]
"""500 x 301 fills its input of 160 x 96, which Ultralytics' way back takes for a narrower one."""


def compare(models, source, least=1, **options):
    stock, fast = models
    expected = stock(source, **options)
    for _ in range(2):  # A repeated call takes a shorter way.
        assert_same(found := fast(source, **options), expected, least)
    return found


def without_suppression(task):
    """Ultralytics suppresses rotated boxes by an approximate IoU."""
    return {"iou": 1.0} if task == "obb" else {}


@in_both_modes
@pytest.mark.parametrize("nms_free", [False, True])
@pytest.mark.parametrize("task", TASKS)
def test_results(task, nms_free, cuda_graph):
    models = pair(cuda_graph, task, nms_free)
    options = without_suppression(task)
    for size in SIZES:
        (found,) = compare(models, frame(*size), least=size[1] > 3, **options)
        assert type(found) is ultralytics.engine.results.Results
    compare(models, [frame(*size) for size in SIZES], least=50, **options)
    compare(models, [frame(333, 211, seed) for seed in range(3)], least=20, max_det=1000, conf=0.1, **options)
    assert len(compare(models, frame(333, 211), least=0, conf=1.0)[0]) == 0


def test_the_input_is_within_one_level_at_any_size(rng):
    models = pair(False)
    compare(models, frame(160, 160))
    for size in [*SIZES, *rng.integers(1, 700, (200, 2)).tolist()]:
        expected, found = (model.predictor.preprocess([frame(*size)]) for model in models)
        torch.testing.assert_close(found, expected, rtol=0, atol=1.01 / 255)


@in_both_modes
@pytest.mark.parametrize("nms_free", [False, True])
def test_retina_masks(nms_free, cuda_graph):
    models = pair(cuda_graph, "segment", nms_free)
    for rect in (True, False):
        for size in SIZES[:-1]:
            compare(models, frame(*size), retina_masks=True, rect=rect, max_det=12)
    compare(models, [frame(*size) for size in SIZES[:3]], retina_masks=True, max_det=12)
    compare(models, frame(160, 160), least=301, retina_masks=True, conf=0.0, iou=1.0, max_det=525)


def test_keypoints_without_a_confidence():
    compare(pair(HAS_GPU, "pose", keypoint_shape=(4, 2)), frame(333, 211))


def test_rotated_boxes_are_suppressed_by_their_exact_iou():
    import tvm_vision as tv

    stock, fast = pair(HAS_GPU, "obb")
    image = frame(160, 128)
    rows = stock(image, iou=1.0, max_det=1000)[0].obb.data.cpu()
    boxes = torch.cat([rows[:, :4], -rows[:, 4:5].rad2deg()], 1).numpy()
    kept = tv.reference.batched_nms(boxes, rows[:, 5].numpy(), rows[:, 6].numpy(), 0.3, box_format="cxcywhr")
    assert 5 < len(kept) < len(rows)
    torch.testing.assert_close(fast(image, iou=0.3)[0].obb.data.cpu(), rows[kept], rtol=0, atol=2e-3)


@pytest.mark.parametrize("name", ["yolov10n", "yolo26n-seg", "yolo11n-pose"])
def test_published_architectures(name):
    model = published(name)
    options = {"nms": False} if name != "yolo11n-pose" else {}
    models = model, accelerate(model, cuda_graph=HAS_GPU)
    source = torch.tensor(frame(160, 128)).permute(2, 0, 1)[None] / 255
    compare(models, source, least=5, conf=1e-7, max_det=20, device=DEVICE, **options)


@in_both_modes
@pytest.mark.parametrize("nms_free", [False, True])
def test_any_sequence_of_sizes_and_settings(nms_free, cuda_graph, rng):
    stock = small("detect", nms_free)
    models = stock, accelerate(stock, cuda_graph=cuda_graph, max_graphs=3)
    choices = {
        "conf": [0.1, 0.3],
        "iou": [0.2, 0.5],
        "classes": [1, [0, 2], [], (2, 7, -1), np.array([0, 1])],
        "imgsz": [96, (64, 128), 100],
        "max_det": [3, 400],
        "agnostic_nms": [True],
        "rect": [False],
    }
    detections = 0
    for seed in range(24):
        options = {name: values[rng.integers(len(values))] for name, values in choices.items() if rng.random() < 0.3}
        for _ in range(rng.integers(1, 3)):
            size = SIZES[rng.integers(len(SIZES))]
            detections += len(compare(models, frame(*size, seed), least=0, **options)[0])
    assert detections > 300


def test_a_repeated_call_sees_changed_settings():
    models = pair(HAS_GPU)
    image = frame(333, 211)
    classes = [0]
    compare(models, image, classes=classes)
    classes[0] = 1
    assert compare(models, image, classes=classes)[0].boxes.cls.unique().tolist() == [1]
    for model in models:
        model.predictor.args.max_det = 1
    compare(models, image, least=2, classes=classes)
    for model in models:
        model.overrides["max_det"] = 1
    assert len(compare(models, image, classes=classes)[0]) == 1
    size = [96, 96]
    compare(models, image, imgsz=size)
    size[1] = 64
    compare(models, image, imgsz=size)
    for numbers in ([0, 1], [1, 2]):
        compare(models, image, classes=np.array(numbers))


def test_a_repeated_call_runs_a_new_callback_and_survives_an_earlier_stream(video):
    stock, fast = models = pair(HAS_GPU, nms_free=True)
    image = frame(333, 211)
    earlier = fast(video, stream=True, imgsz=64, agnostic_nms=True)
    compare(models, image)
    assert fast.predictor.without_loop(image)[0].speed["inference"] > 0
    assert_same(list(earlier), stock(video, imgsz=64, agnostic_nms=True))
    compare(models, image)
    seen = []
    fast.add_callback("on_predict_postprocess_end", lambda predictor: seen.append(predictor.results))
    found = compare(models, image)
    assert len(seen) == 2
    assert seen[1] == found


@in_both_modes
def test_sources(cuda_graph, tmp_path):
    models = pair(cuda_graph)
    image = frame(320, 192)
    for number, size in enumerate(SIZES[:3]):
        cv2.imwrite(str(tmp_path / f"{number}.png"), frame(*size))
    sources = [
        tmp_path,
        str(tmp_path / "0.png"),
        [tmp_path / "1.png", image],
        Image.fromarray(image),
        image[::-1, 10:-10, ::-1],
        image[..., 0],
        frame(320, 192, channels=4),
        image.astype("float32"),
        image.astype("uint16") << 8,
        torch.tensor(image).permute(2, 0, 1)[None] / 255,
        [frame(160, 32, seed) for seed in range(18)],
    ]
    for source in sources:
        compare(models, source)
    compare(models, tmp_path, batch=2)


@pytest.mark.parametrize("channels", [1, 5])
def test_other_channels(channels):
    compare(pair(HAS_GPU, channels=channels), frame(320, 192, channels=channels))


@in_both_modes
def test_frames_of_a_tensor_library(cuda_graph):
    stock, fast = pair(cuda_graph, "segment")
    images = [frame(480, 270, seed) for seed in range(2)]
    batch = torch.tensor(np.stack(images), device=DEVICE)
    expected = stock(images)
    assert_same(fast(batch), expected)
    assert_same(fast([batch[0], images[1]]), expected)
    (found,) = fast(batch[0])
    (expected,) = stock(images[0])
    assert_same([found[:3].cpu()], [expected[:3].cpu()])
    assert (found.plot(labels=False) != expected.plot(labels=False)).mean() < 1e-3
    for wrong in (batch[:0], batch[..., :2], [batch[0], batch[1].float()], [batch[0], "image.jpg"]):
        with pytest.raises(ValueError, match=r"source: expected uint8 frames \[H, W, 3\]"):
            fast(wrong)


@pytest.fixture
def video(tmp_path):
    path = str(tmp_path / "pan.avi")
    writer = cv2.VideoWriter(path, cv2.VideoWriter_fourcc(*"MJPG"), 10, (160, 96))
    for step in range(5):
        writer.write(np.roll(frame(160, 96), step, 1))
    writer.release()
    return path


@in_both_modes
def test_streams(cuda_graph, video):
    stock, fast = pair(cuda_graph)
    image = frame(333, 211)
    later = fast(video, stream=True, max_det=4)
    compare((stock, fast), image, least=5)
    first = next(later)
    with pytest.raises(RuntimeError, match="Finish or close its stream"):
        fast(image)
    assert_same([first, *later], stock(video, max_det=4), least=20)
    next(fast(video, stream=True))  # It is abandoned.
    compare((stock, fast), image)


@in_both_modes
@pytest.mark.parametrize(
    ("task", "tracker"), [("detect", "tracktrack"), ("pose", "bytetrack"), ("segment", "botsort"), ("detect", "reid")]
)
def test_track(task, tracker, cuda_graph, video, tmp_path):
    trackers = ultralytics.utils.ROOT / "cfg" / "trackers"
    settings = ultralytics.utils.YAML.load(trackers / f"{tracker.replace('reid', 'botsort')}.yaml")
    settings |= {"with_reid": tracker == "reid", "track_high_thresh": 0.25, "new_track_thresh": 0.25}
    ultralytics.utils.YAML.save(tmp_path / "tracker.yaml", settings)
    options = {"tracker": str(tmp_path / "tracker.yaml"), "max_det": 10}
    images = [np.roll(frame(320, 192), step, 1) for step in range(3)]

    def tracked(model):
        results = list(model.track(video, stream=True, **options))
        results += [model.track(image, persist=True, **options)[0] for image in images]
        return results + model(images[0], max_det=10)

    expected, found = map(tracked, pair(cuda_graph, task))
    assert expected[4].boxes.is_track
    assert_same(found, expected, least=20)


@in_both_modes
def test_saving_callbacks_augment_and_embed(cuda_graph, tmp_path):
    stock = small()
    seen = []
    stock.add_callback("on_predict_batch_end", lambda predictor: seen.append((predictor.device, predictor.seen)))
    fast = accelerate(stock, cuda_graph=cuda_graph)
    image = frame(320, 192)
    for name, model in (("stock", stock), ("fast", fast)):
        model(image, save=True, save_txt=True, verbose=True, project=tmp_path, name=name)
    assert seen[0] == seen[1]
    assert (tmp_path / "fast" / "image0.jpg").exists()
    np.testing.assert_allclose(*(np.loadtxt(tmp_path / n / "labels/image0.txt") for n in ("fast", "stock")), atol=1e-4)
    compare((stock, fast), image, augment=True)
    torch.testing.assert_close(fast.embed(image), stock.embed(image))
    compare((stock, fast), image)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("nms_free", [False, True])
def test_val(task, nms_free, tmp_path):
    """The labels are some of the model's own detections."""
    stock, fast = pair(HAS_GPU, task, nms_free)
    (tmp_path / "images").mkdir()
    for number, size in enumerate([(160, 128), (128, 160)]):
        cv2.imwrite(str(tmp_path / "images" / f"{number}.png"), frame(*size))
        stock(frame(*size), max_det=12)[0][::2].save_txt(tmp_path / "labels" / f"{number}.txt")
    data = {"train": "images", "val": "images", "names": stock.names, "kpt_shape": [5, 3]}
    ultralytics.utils.YAML.save(tmp_path / "data.yaml", data)
    options = {"data": tmp_path / "data.yaml", "plots": False, "workers": 0, "max_det": 50, **without_suppression(task)}
    expected = stock.val(**options).results_dict
    assert expected["metrics/mAP50(B)"] > 0
    assert fast.val(**options).results_dict == pytest.approx(expected, abs=1e-5)


@in_both_modes
def test_threads(cuda_graph):
    stock, fast = pair(cuda_graph)
    calls = [(frame(*size), conf) for size in SIZES[:4] for conf in (0.1, 0.2, 0.3)]
    expected = [stock(image, conf=conf)[0] for image, conf in calls]
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(lambda call: fast(call[0], conf=call[1])[0], calls)), expected)


def test_the_model_is_left_as_it_was():
    stock = small()
    before = pickle.dumps(stock.model), copy.deepcopy(stock.overrides), copy.deepcopy(stock.callbacks)
    fast = accelerate(stock, cuda_graph=HAS_GPU)
    fast.track(frame(160, 96))
    fast.fuse().to(DEVICE).half()
    assert stock.predictor is None
    assert (pickle.dumps(stock.model), stock.overrides, stock.callbacks) == before


def test_it_is_a_yolo_that_can_be_copied_and_reloaded():
    stock, fast = pair(HAS_GPU)
    image = frame(333, 211)
    compare((stock, fast), image)
    assert isinstance(fast, YOLO)
    assert (fast.names, fast.task) == (stock.names, stock.task)
    for twin in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast)), accelerate(fast)):
        compare((stock, twin), image)
    other = small()
    other.model.model[0].conv.weight.data.neg_()
    fast.load(other.model)
    compare((other, fast), image)


def test_what_it_cannot_honor_is_an_error():
    stock, fast = pair(False)
    with pytest.raises(ValueError, match="predictor: an accelerated model runs its own"):
        fast.predict(frame(64, 64), predictor=stock.task_map["detect"]["predictor"])
    with pytest.raises(ValueError, match="validator: an accelerated model runs its own"):
        fast.val(validator=stock.task_map["detect"]["validator"])
    with pytest.raises(ValueError, match="expected a CUDA device with cuda_graph, got cpu"):
        accelerate(stock, cuda_graph=True)(frame(64, 64), device="cpu")
    with pytest.raises(TypeError, match="expected a YOLO, got a Custom"):
        accelerate(type("Custom", (YOLO,), {})(small()))
    for _ in range(2):
        with pytest.raises(ValueError, match="conf=2"):
            fast(frame(64, 64), conf=2)
    compare((stock, fast), frame(333, 211))
    stock.task = "classify"
    with pytest.raises(ValueError, match="expected one of the tasks detect, segment, pose, obb, got 'classify'"):
        accelerate(stock)


def test_the_manual(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    small().save("yolo11n.pt")
    cv2.imwrite("street.jpg", frame(320, 192))
    code = example("ultralytics.md", "Use")
    exec(code if HAS_GPU else code.replace("cuda_graph=True", "cuda_graph=False"), names := {})
    assert len(names["result"].boxes) > 0


@in_both_modes
def test_a_trained_model(cuda_graph, outside_data):
    stock = runpy.run_path(outside_data / "models" / "trained_yolov8n.py")["load"]()
    models = stock, accelerate(stock, cuda_graph=cuda_graph)
    street = cv2.imread(str(outside_data / "images" / "street600_full_bgr.png"))
    for size in [(1920, 1080), (1280, 720), (1001, 601), (487, 613)]:
        compare(models, cv2.resize(street, size), least=3)
    compare(models, street, least=3, conf=0.05, iou=0.5, classes=[0, 2], imgsz=416)


def test_an_export(outside_data):
    stock = YOLO(outside_data / "models" / "yolov8n_int8.onnx")
    with pytest.raises(ValueError, match="cuda_graph: expected a PyTorch model"):
        accelerate(stock, cuda_graph=True)
    street = cv2.imread(str(outside_data / "images" / "street600_full_bgr.png"))
    compare((stock, accelerate(stock)), cv2.resize(street, (640, 480)), least=3, device="cpu")
