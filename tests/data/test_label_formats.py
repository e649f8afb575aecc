"""Reading each labelling tool's export."""

import base64
import io
import pickle
import subprocess
import sys
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
import PIL.Image
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edgeseg import EdgesegError, Size
from edgeseg.data.dataset import open_dataset
from edgeseg.data.formats.contract import build_shape_manifest
from edgeseg.data.formats.registry import READER_BY_FORMAT
from edgeseg.data.labels import parsing
from edgeseg.data.labels.masks import IGNORE
from edgeseg.data.labels.run_lengths import decode_brush_rle
from edgeseg.data.labels.shapes import ImageAnnotation, build_polygon_shape
from tests.support.label_exports import (
    CLASSES,
    COLORS,
    EXPORT_FUNCTIONS,
    HEIGHT,
    IGNORE_PYCOCOTOOLS_WARNING,
    WIDTH,
    build_frames,
    build_labelme_document,
    build_palette_image,
    build_region,
    build_task,
    edit_json,
    export_coco,
    export_cvat,
    export_index_masks,
    export_label_studio,
    export_labelme,
    export_palette_masks,
    export_roboflow,
    export_yolo,
    generate_image,
    rasterize_polygon,
    write_file,
)

pytestmark = IGNORE_PYCOCOTOOLS_WARNING
COCO_JSON = "annotations/instances_train2017.json"
LABEL_STUDIO_JSON = "project-3-at-2025-01-02-03-04-5f6a7b8c.json"


def load_all_labels(root="."):
    return [sample.load()[1] for split in open_dataset(root).splits.values() for sample in split]


def list_stems(split):
    return [sample.image_path.stem for sample in open_dataset(".").get_split(split)]


@pytest.mark.parametrize("export", EXPORT_FUNCTIONS)
@settings(max_examples=3)
@given(seed=st.integers(0, 10**6))
def test_every_format_gives_same_classes_splits_and_masks(export, seed):
    export(root := mkdtemp(dir="."), frames := build_frames(seed))
    dataset = pickle.loads(pickle.dumps(open_dataset(root)))  # as a DataLoader worker receives it
    assert dataset.classes == CLASSES
    assert [sample.image_path.stem for sample in dataset.get_split("val")] == ["frame11"]
    samples = dataset.get_split("train") + dataset.get_split("val")
    np.testing.assert_array_equal(
        [sample.load()[1] for sample in samples], [frame.mask for frame in frames]
    )


@pytest.mark.parametrize(
    "export", [export_cvat, export_roboflow, export_coco, export_labelme, export_yolo]
)
def test_classes_file_sets_class_order(export):
    export(".", build_frames())
    write_file("classes.txt", "floor\ncone")
    assert open_dataset(".").classes == ("background", "floor", "cone")
    np.testing.assert_array_equal(load_all_labels()[0], np.array([0, 2, 1])[build_frames()[0].mask])
    write_file("classes.txt", "floor\ncone\n__ignore__")
    np.testing.assert_array_equal(
        load_all_labels()[0], np.array([IGNORE, 1, 0])[build_frames()[0].mask]
    )


@settings(max_examples=60)
@given(st.lists(st.integers(-30, 70), min_size=4, max_size=4))
def test_rectangle_covers_pixels_with_center_inside(edges):
    (left, right), (top, bottom) = sorted(edges[:2]), sorted(edges[2:])
    shape = build_polygon_shape("a", [[left, top, right, top, right, bottom, left, bottom]])
    labels = ImageAnnotation(Path(), [shape]).rasterize_shapes(
        Path(), Size(40, 30), {"background": 0, "a": 1}
    )
    y, x = np.mgrid[:30, :40] + 0.5
    np.testing.assert_array_equal(labels, (left < x) & (x < right) & (top < y) & (y < bottom))


def test_decode_brush_rle_reads_handwritten_bits():
    header = f"{24:032b} 00111 0010 0011 0111 1111"
    runs = "1 01 1011 00000000  0 00 011 00000001 00000010 00000011 11111111  1 00 111 01000000"
    content = np.packbits([int(bit) for bit in (header + runs).replace(" ", "")]).tobytes()
    (region,) = decode_brush_rle(content, Size(3, 2))
    assert region.is_covered.tolist() == [[False, False, False], [True, False, False]]


def test_labelme_rasterizes_every_shape_type():
    PIL.Image.fromarray(np.eye(3, dtype=np.uint8)).save(png := io.BytesIO(), "PNG")
    shapes = [
        ("rectangle", [[10, 8], [2, 2]]),
        ("circle", [[20, 8], [23, 12]]),
        ("linestrip", [[0, 24], [10, 24], [20, 24]]),
        ("mask", [[46, 29], [48, 31]]),
        ("point", [[35, 20]]),
    ]
    shapes = [{"label": kind, "shape_type": kind, "points": points} for kind, points in shapes]
    shapes[3]["mask"] = base64.b64encode(png.getvalue()).decode()
    shapes.append({"label": "__ignore__", "points": [[40, 0], [48, 0], [48, 2], [40, 2]]})
    write_file("json/a.json", build_labelme_document("a", shapes))
    write_file("shots/a.jpg", generate_image(0))
    (labels,), classes = load_all_labels(), open_dataset(".").classes
    areas = {name: (labels == label).sum() for label, name in enumerate(classes)}
    assert (areas["rectangle"], areas["linestrip"], (labels == IGNORE).sum()) == (48, 200, 16)
    assert areas["circle"] == areas["point"] == pytest.approx(25 * np.pi, abs=3)
    assert np.argwhere(labels == classes.index("mask")).tolist() == [[29, 46], [30, 47]]


def test_label_studio_rotates_rectangle_and_skips_unannotated_tasks():
    box = build_region("rectanglelabels", "box", x=50, y=25, width=25, height=25, rotation=90)
    task = build_task("/data/local-files/?d=shots/my%20a.jpg", box, {"type": "choices"})
    task["annotations"].append({"was_cancelled": True, "result": []})
    write_file("export.json", [task, {"data": {"image": "s3://bucket/b.jpg"}, "annotations": []}])
    for name in ("my a", "b"):
        write_file(f"{name}.jpg", generate_image(0))
    expected = np.zeros((HEIGHT, WIDTH))
    expected[8:20, 16:24] = 1
    np.testing.assert_array_equal(load_all_labels(), [expected])
    assert "b.jpg" in open_dataset(".").warnings[0]


def test_label_studio_merges_results_with_same_id():
    points = {"points": [[0, 0], [50, 0], [50, 50], [0, 50]]}
    unlabelled_result = {"id": "k", "type": "polygon", "value": points}
    write_file(
        "export.json",
        [
            build_task(
                "a.jpg", unlabelled_result, build_region("labels", "box", **points) | {"id": "k"}
            )
        ],
    )
    write_file("a.jpg", generate_image(0))
    assert load_all_labels()[0].sum() == WIDTH * HEIGHT / 4


def test_upload_prefix_does_not_affect_validation_split():
    export_label_studio(".", build_frames(count=14))
    for index, frame in enumerate(build_frames(count=14)):
        image = Path(f"images/{frame.name}.jpg")
        image.rename(image.with_name(f"{0xFEDCBA98 - 77 * index:x}-{image.name}"))
    assert [stem[9:] for stem in list_stems("val")] == ["frame20", "frame21"]


def test_same_image_name_in_two_splits_keeps_separate_labels():
    frames = build_frames(count=2)
    frames[1].name = frames[0].name
    export_coco(".", frames)
    assert open_dataset(".").get_split("val")[0].image_path.parent.name == "val2017"
    np.testing.assert_array_equal(load_all_labels(), [frame.mask for frame in frames])


def test_yolo_missing_label_file_is_background_and_splits_are_disjoint():
    export_yolo(".", build_frames(), "{kind}")
    write_file("data.yaml", "train: images\nval: images\nnames: [no, 010]")
    Path("labels/frame8.txt").unlink()
    dataset = open_dataset(".")
    assert (dataset.classes, list_stems("val")) == (("background", "no", "010"), ["frame11"])
    assert not load_all_labels()[0].any()
    assert "frame8.jpg" in dataset.warnings[0]


def test_unnamed_colors_become_classes_with_those_colors():
    export_index_masks(".", build_frames(), lambda mask: COLORS[mask])
    Path("classes.txt").unlink()
    np.testing.assert_array_equal(load_all_labels(), [frame.mask for frame in build_frames()])
    np.testing.assert_array_equal(open_dataset(".").colors, COLORS)


def test_gray_mask_values_index_label_map_lines():
    export_cvat(".", build_frames(), lambda mask: np.array([1, 0, 2], np.uint8)[mask])
    np.testing.assert_array_equal(load_all_labels()[0], build_frames()[0].mask)


def test_voc_file_names_select_voc_classes_and_void_label():
    write_file("JPEGImages/2007_000032.jpg", np.zeros((1, 3, 3), np.uint8))
    write_file("SegmentationClass/2007_000032.png", np.array([[0, 255, 15]], np.uint8))
    assert (open_dataset(".").classes[15], load_all_labels()[0].tolist()) == (
        "person",
        [[0, IGNORE, 15]],
    )


def test_value_table_accepts_semicolons_quotes_and_bom():
    export_roboflow(".", build_frames())
    rows = '\ufeff"Pixel Value";"Class"\r\n2;"floor";\r\n;;\r\n0;Background\r\n1;cone\r\n'
    Path("train/_classes.csv").write_bytes(rows.encode())
    assert open_dataset(".").classes == CLASSES


def edit_first_annotation(**changes):
    return lambda: edit_json(COCO_JSON, lambda document: document["annotations"][0].update(changes))


def edit_first_region(**changes):
    return lambda: edit_json(
        LABEL_STUDIO_JSON,
        lambda document: document[0]["annotations"][0]["result"][0].update(changes),
    )


def set_first_rle(counts, size=(HEIGHT, WIDTH)):
    return edit_first_annotation(segmentation={"size": size, "counts": counts})


def set_yolo_line(line):
    return lambda: write_file("train/labels/frame8.txt", line)


def replace_mask(convert_mask):
    return lambda: write_file("masks/train/frame9.png", convert_mask(build_frames()[0].mask))


def export_binary_masks(root, frames):
    export_index_masks(root, frames, lambda mask: np.uint8(255) * (mask == 1))
    Path("classes.txt").unlink()


@pytest.mark.parametrize(
    ("export", "corrupt_files", "expected_message"),
    [
        (export_coco, edit_first_annotation(segmentation=[]), "frame8.jpg.*at most a box"),
        (export_coco, edit_first_annotation(segmentation=[[1, 2, 3]]), "odd number"),
        (export_coco, edit_first_annotation(segmentation=[[1e99] * 6]), "not a number within"),
        (export_coco, edit_first_annotation(category_id=5), "no category has the id 5"),
        (export_coco, edit_first_annotation(image_id=77), "image 77, which is not listed"),
        (export_coco, set_first_rle([5, 5]), "do not add up"),
        (export_coco, set_first_rle("55"), "not a valid shape"),
        (export_coco, set_first_rle("ooo1ooo1"), "not a valid shape"),
        (export_coco, set_first_rle([4], (2, 2)), "its mask is 2x2"),
        (
            export_coco,
            lambda: write_file(COCO_JSON, '{"images": ['),
            "train2017.json is not valid JSON",
        ),
        (export_coco, lambda: Path("train2017/frame9.jpg").unlink(), "frame9.jpg, which is not in"),
        (export_coco, lambda: write_file("train2017/frame9.jpg", generate_image(0)[:8]), "is 48x8"),
        (
            export_coco,
            lambda: write_file("annotations/instances_val.json", Path(COCO_JSON).read_text()),
            "twice",
        ),
        (
            export_labelme,
            lambda: write_file("classes.txt", "cone\nflor"),
            "'floor', which is not listed",
        ),
        (
            export_labelme,
            lambda: write_file("train/frame9.json", "{"),
            "frame9.json is not valid JSON",
        ),
        (export_labelme, lambda: Path("train/frame9.json").unlink(), "frame9.jpg has no labels"),
        (export_label_studio, edit_first_region(type="polygon", id="x"), "has no class"),
        (export_label_studio, edit_first_region(type="lasso"), "'lasso' has no class"),
        (
            export_cvat,
            lambda: write_file("labelmap.txt", "a:0,0,0::\nb:1;2;3::"),
            "gives no colour",
        ),
        (
            export_label_studio,
            edit_first_region(value={"polygonlabels": ["a"], "x": 1}),
            "not a polygon",
        ),
        (
            export_label_studio,
            edit_first_region(value={"polygonlabels": ["a"], "rle": [0]}),
            "truncated",
        ),
        (
            export_label_studio,
            lambda: write_file(LABEL_STUDIO_JSON, [{"annotation_id": 1}]),
            "not JSON-MIN",
        ),
        (
            export_label_studio,
            lambda: edit_json(
                LABEL_STUDIO_JSON, lambda document: document[0]["annotations"].append({})
            ),
            "has 2 annotations",
        ),
        (export_yolo, set_yolo_line("0 .5 .5 .2 .2"), "Line 1 of train/labels/frame8.txt.*a box"),
        (export_yolo, set_yolo_line("0 1 2 30 4 5 20"), "not fractions"),
        (export_yolo, set_yolo_line("2 0 0 1 0 1 1"), "class 2 has no name"),
        (export_yolo, lambda: write_file("data.yaml", "names: [a"), "not valid YAML"),
        (export_yolo, lambda: Path("data.yaml").unlink(), "no list of classes"),
        (
            export_cvat,
            lambda: write_file("labelmap.txt", "a:0,0,0::\nb:0,0,0::"),
            "b has the colour of a",
        ),
        (export_cvat, lambda: write_file("labelmap.txt", "a:0,0,0::\nb:1,1,256::"), "Line 2"),
        (
            export_cvat,
            lambda: write_file("labelmap.txt", "a:0,0,0::\nb:50,183,250"),
            r"\(250, 50, 83\)",
        ),
        (export_cvat, lambda: Path("JPEGImages").rename("x"), "Save images"),
        (
            export_roboflow,
            lambda: write_file("valid/_classes.csv", "1, floor"),
            "1 is already cone",
        ),
        (
            export_palette_masks,
            replace_mask(lambda mask: build_palette_image(mask, COLORS)),
            "different colours",
        ),
        (export_index_masks, replace_mask(lambda mask: COLORS[mask]), "frame9.png holds colours"),
        (export_binary_masks, replace_mask(lambda mask: mask % 2), "frame9.png holds 1"),
        (
            export_binary_masks,
            replace_mask(lambda _: np.eye(HEIGHT, WIDTH, dtype=np.uint8) * 99),
            "frame9.png holds the value 99",
        ),
    ],
)
def test_invalid_or_ambiguous_labels_raise_one_line_error(export, corrupt_files, expected_message):
    export(".", build_frames())
    corrupt_files()
    with pytest.raises(EdgesegError, match=expected_message) as error_info:
        load_all_labels()
    assert "\n" not in str(error_info.value)


def test_registered_reader_adds_label_format(monkeypatch):
    def read_manifest(directory):
        documents = directory.find_json_documents(lambda document: "triangles" in document)
        records = []
        for path, document in documents.items():
            annotation = ImageAnnotation(path, [build_polygon_shape("cone", document["triangles"])])
            records.append(
                directory.image_index.build_record(document["file"], path, annotation, None)
            )
        return build_shape_manifest(directory.root, records, (), []) if records else None

    monkeypatch.setitem(READER_BY_FORMAT, "Triangles", read_manifest)
    write_file("a.jpg", generate_image(0))
    with pytest.raises(EdgesegError, match=r"not a dataset.*Triangles"):
        open_dataset(".")
    corners = [0, 0, 20, 0, 0, 20]
    write_file("labels.json", {"file": "a.jpg", "triangles": [corners]})
    dataset = open_dataset(".")
    assert (dataset.format, dataset.classes) == ("Triangles", ("background", "cone"))
    np.testing.assert_array_equal(load_all_labels(), [rasterize_polygon(corners)])


def test_oversized_json_raises_before_reading():
    with Path("all.json").open("wb") as file:
        file.truncate(parsing.MAX_JSON_BYTES + 1)
    with pytest.raises(EdgesegError, match="past the limit of 1024 MiB"):
        open_dataset(".")


def test_mask_formats_work_without_train_extra():
    export_cvat("data", build_frames())
    program = (
        "import sys; sys.modules.update(pycocotools=None, yaml=None, torch=None, pydantic=None); "
        "import edgeseg; print(edgeseg.check_data('data').problems)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
