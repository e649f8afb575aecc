"""Writers that export the same labelled frames in each label format."""

import json
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
from pycocotools import mask as coco_mask

# pycocotools uses a form of `__array__` that NumPy 2 deprecates, but still supports.
IGNORE_PYCOCOTOOLS_WARNING = pytest.mark.filterwarnings(
    "ignore:__array__ implementation:DeprecationWarning"
)
WIDTH, HEIGHT = 48, 32
CLASSES = ("background", "cone", "floor")
COLORS = np.array([(0, 0, 0), (50, 183, 250), (250, 50, 83)], np.uint8)
VOC_COLORS = np.array([(0, 0, 0), (128, 0, 0), (0, 128, 0)], np.uint8)


@dataclass
class Frame:
    name: str
    split: str
    shapes: list  # of (label, corners in pixels), from the bottom layer up

    @property
    def mask(self):
        mask = np.zeros((HEIGHT, WIDTH), np.uint8)
        for label, corners in self.shapes:
            mask[rasterize_polygon(corners)] = label
        return mask


def encode_polygon(corners):
    return coco_mask.frPyObjects([np.ravel(corners).tolist()], HEIGHT, WIDTH)[0]


def rasterize_polygon(corners):
    return coco_mask.decode(encode_polygon(corners)).astype(bool)


def build_frames(seed=0, count=4):
    """Return frames with a full-width floor, and a cone that overlaps it. The last is in val."""
    rng = np.random.default_rng(seed)
    floor = np.array([(0, 18), (WIDTH, 14), (WIDTH, HEIGHT), (0, HEIGHT)], float)
    cone = np.array([(8, 0), (16, 22), (0, 22)])
    return [
        Frame(
            f"frame{index + 8}",
            "val" if index == count - 1 else "train",
            [
                (2, floor),
                (1, (cone + rng.uniform(0, (28, 6)) + rng.uniform(0, 4, (3, 2))).round(1)),
            ],
        )
        for index in range(count)
    ]


def write_file(path, content):
    (path := Path(path)).parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, np.ndarray):
        content = PIL.Image.fromarray(content)
    if isinstance(content, PIL.Image.Image):
        content.save(path)
    else:
        path.write_text(content if isinstance(content, str) else json.dumps(content, indent=1))


def generate_image(seed):
    blocks = np.random.default_rng(seed).integers(256, size=(4, 6, 3), dtype=np.uint8)
    return np.kron(blocks, np.ones((8, 8, 1), np.uint8))


def write_frame_image(directory, frame):
    write_file(f"{directory}/{frame.name}.jpg", generate_image(list(frame.name.encode())))


def build_palette_image(mask, colors=VOC_COLORS):
    image = PIL.Image.fromarray(mask).convert("P")
    image.putpalette(colors.tobytes())
    return image


def export_index_masks(root, frames, convert_mask=lambda mask: mask):
    write_file(f"{root}/classes.txt", "\n".join(CLASSES))
    for frame in frames:
        write_frame_image(f"{root}/images/{frame.split}", frame)
        write_file(f"{root}/masks/{frame.split}/{frame.name}.png", convert_mask(frame.mask))


def export_palette_masks(root, frames):
    export_index_masks(root, frames, build_palette_image)


def export_color_masks(root, frames):
    export_index_masks(root, frames, lambda mask: VOC_COLORS[mask])


def export_cvat(root, frames, convert_mask=lambda mask: COLORS[mask]):
    lines = [f"{CLASSES[index]}:{','.join(map(str, COLORS[index]))}::" for index in (1, 0, 2)]
    write_file(f"{root}/labelmap.txt", "\n".join(["# label:color_rgb:parts:actions", *lines, ""]))
    for split, subset in (("train", "Train"), ("val", "Validation")):
        names = [f"drive/{frame.name}\n" for frame in frames if frame.split == split]
        write_file(f"{root}/ImageSets/Segmentation/{subset}.txt", "".join(names))
    for frame in frames:
        write_frame_image(f"{root}/JPEGImages/drive", frame)
        write_file(f"{root}/SegmentationClass/drive/{frame.name}.png", convert_mask(frame.mask))


def export_cvat_palette(root, frames):
    export_cvat(root, frames, lambda mask: build_palette_image(2 - mask, COLORS[::-1]))


def export_pascal_voc(root, frames):
    root = f"{root}/VOCdevkit/VOC2012"
    write_file(f"{root}/class_names.txt", "_background_\ncone\nfloor")
    for split in ("train", "val", "trainval"):
        names = [frame.name for frame in frames if frame.split in split]
        write_file(f"{root}/ImageSets/Segmentation/{split}.txt", "\n".join(names))
    write_file(f"{root}/JPEGImages/only_boxes.jpg", generate_image(0))
    for frame in frames:
        write_frame_image(f"{root}/JPEGImages", frame)
        write_file(f"{root}/SegmentationClass/{frame.name}.png", build_palette_image(frame.mask))


def export_roboflow(root, frames):
    for frame in frames:
        directory = f"{root}/{frame.split.replace('val', 'valid')}"
        write_file(
            f"{directory}/_classes.csv", "Pixel Value, Class\n0, background\n1, cone\n2, floor"
        )
        write_frame_image(directory, frame)
        write_file(f"{directory}/{frame.name}_mask.png", frame.mask)


def build_coco_document(frames, encode_segmentation, categories, id_by_label):
    annotations = [
        {
            "image_id": index,
            "category_id": id_by_label[label],
            "segmentation": encode_segmentation(corners),
            "iscrowd": 0,
        }
        for index, frame in enumerate(frames)
        for label, corners in frame.shapes
    ]
    images = [
        {"id": index, "file_name": f"{frame.name}.jpg", "width": WIDTH, "height": HEIGHT}
        for index, frame in enumerate(frames)
    ]
    return {"categories": categories, "images": images, "annotations": annotations}


def export_coco(root, frames, encode_segmentation=lambda corners: [corners.ravel().tolist()]):
    categories = [{"id": 90, "name": "floor"}, {"id": 7, "name": "cone"}]
    for split, split_frames in groupby(frames, lambda frame: frame.split):
        document = build_coco_document(
            split_frames := list(split_frames), encode_segmentation, categories, {1: 7, 2: 90}
        )
        write_file(f"{root}/annotations/instances_{split}2017.json", document)
        write_file(
            f"{root}/annotations/captions_{split}2017.json", {"images": [], "annotations": []}
        )
        for frame in split_frames:
            write_frame_image(f"{root}/{split}2017", frame)


def export_coco_compressed(root, frames):
    export_coco(
        root,
        frames,
        lambda corners: (
            encode_polygon(corners) | {"counts": encode_polygon(corners)["counts"].decode()}
        ),
    )


def export_coco_uncompressed(root, frames):
    def encode_segmentation(corners):
        runs = [
            len(list(run)) for _, run in groupby([False, *rasterize_polygon(corners).T.ravel()])
        ]
        return {"size": [HEIGHT, WIDTH], "counts": [runs[0] - 1, *runs[1:]]}

    export_coco(root, frames, encode_segmentation)


def export_roboflow_coco(root, frames):
    categories = [{"id": 0, "name": "yard", "supercategory": "none"}]
    categories += [
        {"id": index, "name": CLASSES[index], "supercategory": "yard"} for index in (1, 2)
    ]
    for split, split_frames in groupby(frames, lambda frame: frame.split):
        document = build_coco_document(
            split_frames := list(split_frames),
            lambda corners: [corners.ravel().tolist()],
            categories,
            range(3),
        )
        write_file(f"{root}/{split}/_annotations.coco.json", document)
        for frame in split_frames:
            write_frame_image(f"{root}/{split}", frame)


def build_labelme_document(name, shapes):
    sizes = {"imageWidth": WIDTH, "imageHeight": HEIGHT}
    return {"shapes": shapes, "imagePath": f"..\\shots\\{name}.jpg", "imageData": None} | sizes


def export_labelme(root, frames):
    for frame in frames:
        shapes = [
            {"label": CLASSES[label], "points": corners.tolist(), "shape_type": "polygon"}
            for label, corners in frame.shapes
        ]
        write_file(
            f"{root}/{frame.split}/{frame.name}.json", build_labelme_document(frame.name, shapes)
        )
        write_frame_image(f"{root}/{frame.split}", frame)


def build_region(kind, name, **value):
    sizes = {"original_width": WIDTH, "original_height": HEIGHT}
    return {"type": kind, "value": {kind: [name], **value}} | sizes


def build_task(image, *regions):
    return {"data": {"image": image}, "annotations": [{"result": list(regions)}]}


def build_polygon_region(name, corners):
    return build_region("polygonlabels", name, points=(100 * corners / (WIDTH, HEIGHT)).tolist())


def export_label_studio(root, frames, build_shape_region=build_polygon_region):
    tasks = [
        build_task(
            f"/data/upload/3/{0xFEDCBA98 - 77 * index:x}-{frame.name}.jpg",
            *(build_shape_region(CLASSES[label], corners) for label, corners in frame.shapes),
        )
        for index, frame in enumerate(frames)
    ]
    write_file(f"{root}/project-3-at-2025-01-02-03-04-5f6a7b8c.json", tasks)
    for frame in frames:
        write_frame_image(f"{root}/images", frame)


def encode_brush_rle(rgba):
    """Encode repeated bytes as runs and the others as literals, as Label Studio's editor does."""
    widths = (3, 4, 8, 16)
    bits = f"{rgba.size:032b}{7:05b}" + "".join(f"{width - 1:04b}" for width in widths)
    runs = [list(run) for _, run in groupby(rgba.ravel().tolist())]
    for is_repeat, group in groupby(runs, lambda run: len(run) > 1):
        for values in group if is_repeat else [[value for (value,) in group]]:
            kind = next(index for index, width in enumerate(widths) if len(values) <= 2**width)
            bits += f"{is_repeat:b}{kind:02b}{len(values) - 1:0{widths[kind]}b}"
            bits += "".join(f"{value:08b}" for value in values[: 1 if is_repeat else None])
    return np.packbits(list(map(int, bits))).tolist()


def export_label_studio_brush(root, frames):
    def build_shape_region(name, corners):
        rgba = rasterize_polygon(corners)[..., None] * np.array([255, 160, 158, 255])
        return build_region("brushlabels", name, format="rle", rle=encode_brush_rle(rgba))

    export_label_studio(root, frames, build_shape_region)


def export_yolo(root, frames, layout="{split}/{kind}"):
    write_file(
        f"{root}/data.yaml",
        "train: ../train/images\nval: ../val/images\nnames: ['cone', 'floor']\n",
    )
    for frame in frames:
        images, labels = (
            layout.format(split=frame.split, kind=kind) for kind in ("images", "labels")
        )
        rows = [
            " ".join(
                [str(label - 1), *(f"{value:.6f}" for value in (corners / (WIDTH, HEIGHT)).ravel())]
            )
            for label, corners in frame.shapes
        ]
        write_file(f"{root}/{labels}/{frame.name}.txt", "\n".join(rows) + "\n")
        write_frame_image(f"{root}/{images}", frame)


def export_yolo_lists(root, frames):
    export_yolo(root, frames, "{kind}/all")
    write_file(
        f"{root}/data.yaml",
        "path: /gone\ntrain: a.txt\nval: b.txt\nnames:\n  1: floor\n  0: cone\n",
    )
    for split, file in (("train", "a.txt"), ("val", "b.txt")):
        lines = [f"data/images/all/{frame.name}.jpg" for frame in frames if frame.split == split]
        write_file(f"{root}/{file}", "\n".join(lines))


EXPORT_FUNCTIONS = (
    export_index_masks,
    export_palette_masks,
    export_color_masks,
    export_cvat,
    export_cvat_palette,
    export_pascal_voc,
    export_roboflow,
    export_coco,
    export_coco_compressed,
    export_coco_uncompressed,
    export_roboflow_coco,
    export_labelme,
    export_label_studio,
    export_label_studio_brush,
    export_yolo,
    export_yolo_lists,
)


def edit_json(path, edit):
    document = json.loads(Path(path).read_text())
    edit(document)
    write_file(path, document)
