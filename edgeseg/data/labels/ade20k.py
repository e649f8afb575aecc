"""The 150 classes of ADE20K's scene parsing benchmark (Zhou et al., MIT CSAIL)."""

from pathlib import Path

DIRECTORY_NAME = "ADEChallengeData2016"
TERMS = "Trained on ADE20K (Zhou et al., MIT CSAIL): its images are for non-commercial use only."

_NAMES = (
    "wall, building, sky, floor, tree, ceiling, road, bed, windowpane, grass, cabinet, sidewalk, "
    "person, earth, door, table, mountain, plant, curtain, chair, car, water, painting, sofa, "
    "shelf, house, sea, mirror, rug, field, armchair, seat, fence, desk, rock, wardrobe, lamp, "
    "bathtub, railing, cushion, base, box, column, signboard, chest of drawers, counter, sand, "
    "sink, skyscraper, fireplace, refrigerator, grandstand, path, stairs, runway, case, "
    "pool table, pillow, screen door, stairway, river, bridge, bookcase, blind, coffee table, "
    "toilet, flower, book, hill, bench, countertop, stove, palm, kitchen island, computer, "
    "swivel chair, boat, bar, arcade machine, hovel, bus, towel, light, truck, tower, chandelier, "
    "awning, streetlight, booth, television, airplane, dirt track, apparel, pole, land, "
    "bannister, escalator, ottoman, bottle, buffet, poster, stage, van, ship, fountain, "
    "conveyer belt, canopy, washer, plaything, swimming pool, stool, barrel, basket, waterfall, "
    "tent, bag, minibike, cradle, oven, ball, food, step, tank, trade name, microwave, pot, "
    "animal, bicycle, lake, dishwasher, screen, blanket, sculpture, hood, sconce, vase, "
    "traffic light, tray, ashcan, fan, pier, crt screen, plate, monitor, bulletin board, shower, "
    "radiator, glass, clock, flag"
)
CLASSES = tuple(_NAMES.split(", "))
# The mask value 0 is "other objects", which the benchmark does not score.
MASK_VALUES = tuple(range(1, len(CLASSES) + 1))
VOID_VALUES = (0,)


def is_ade20k(root: Path, mask_paths: list[Path]) -> bool:
    """Return whether a dataset is ADE20K, judging by its file names.

    The layout does not prove it, since MMSegmentation's users keep their own data in the same one.

    Args:
        root: The dataset's directory.
        mask_paths: Its mask files.
    """
    return (
        root.resolve().name == DIRECTORY_NAME
        or (root / "objectInfo150.txt").exists()
        or all(path.name.startswith(("ADE_train_", "ADE_val_")) for path in mask_paths)
    )
