"""CamVid's eleven classes, in the order of the SegNet split."""

from edgeseg.imaging.preprocess import Color

_RGB_BY_CLASS: dict[str, Color] = {
    "Sky": (70, 170, 240),
    "Building": (160, 70, 50),
    "Pole": (220, 220, 170),
    "Road": (140, 60, 160),
    "Pavement": (240, 130, 220),
    "Tree": (60, 170, 50),
    "SignSymbol": (250, 220, 0),
    "Fence": (190, 140, 90),
    "Car": (20, 50, 240),
    "Pedestrian": (240, 20, 50),
    "Bicyclist": (255, 130, 0),
}
CLASSES = tuple(_RGB_BY_CLASS)
COLORS = tuple(_RGB_BY_CLASS.values())
VOID_VALUE = 11
FILE_NAME_PREFIXES = ("0001TP_", "0006R0_", "0016E5_", "Seq05VD_")  # one for each video sequence
TERMS = "Trained on CamVid (Brostow, Fauqueur, Shotton and Cipolla): for non-commercial use only."
