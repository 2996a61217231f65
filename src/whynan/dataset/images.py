"""Whether a trainer can open an image."""

import os
import warnings
from pathlib import Path

from PIL import Image, UnidentifiedImageError

from whynan.dataset.problems import Problems, shortened

_ULTRALYTICS_SUFFIXES = {
    *(".jpg", ".jpeg", ".mpo", ".png", ".bmp", ".webp"),
    *(".tif", ".tiff", ".dng", ".jp2", ".avif", ".heic", ".heif"),
}
_SUFFIXES = _ULTRALYTICS_SUFFIXES | {".ppm"}
_PILLOW_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "JPEG2000", "AVIF")
_STARTS = (
    *(b"\xff\xd8\xff", b"\x89PNG", b"BM", b"II*\0", b"MM\0*", b"II+\0", b"MM\0+", b"RIFF", b"GIF8"),
    *(b"P3", b"P5", b"P6", b"\0\0\0\x0cjP", b"\xff\x4f\xff\x51"),
)
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1", b"avif", b"avis")
_JPEG_END = b"\xff\xd9"
_FEWEST_PIXELS = 10
_FIX = "Restore the image, or leave it out."


def is_image(name: str) -> bool:
    return os.path.splitext(name.strip("\"'"))[1].lower() in _SUFFIXES


def is_ultralytics_image(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in _ULTRALYTICS_SUFFIXES


def check_start(image: Path, problems: Problems) -> None:
    problems.checked["images"] += 1
    try:
        start = _start_of(image)
        fault = None if start.startswith(_STARTS) or _is_heif(start) else "The file is empty, or is no image."
    except OSError as error:
        fault = f"Cannot read the image: {error.strerror}."
    if fault:
        problems.add("error", "image", image, None, fault, _FIX)


def check_for_ultralytics(image: Path, problems: Problems) -> None:
    problems.checked["images"] += 1
    try:
        fault = _fault_in(image)
    except UnidentifiedImageError:
        fault = None if _needs_plug_in(image) else "The file is damaged, or is in no format that Ultralytics reads"
    except Exception as error:  # Pillow's readers raise many kinds for a damaged file
        fault = f"Cannot read the image ({shortened(getattr(error, 'strerror', None) or str(error))})"
    if fault:
        problems.add("error", "image", image, None, f"{fault}. Ultralytics drops it as corrupt.", _FIX)


def _fault_in(image: Path) -> str | None:
    Image.init()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of large images and odd EXIF data
        with Image.open(image, formats=[name for name in _PILLOW_FORMATS if name in Image.OPEN]) as opened:
            # Only decoding tells a JPEG that was cut short from one with bytes after its end.
            if opened.format == "JPEG" and _end_of(image) != _JPEG_END:
                opened.load()
            else:
                opened.verify()
            width, height = opened.size
    if min(width, height) < _FEWEST_PIXELS:
        return f"The image has {width} x {height} pixels, and each side needs {_FEWEST_PIXELS}"
    return None


def _needs_plug_in(image: Path) -> bool:
    """Pillow reads no HEIF by itself, and older releases no AVIF. Ultralytics installs what it lacks."""
    start = _start_of(image)
    return _is_heif(start) and not (start[8:11] == b"avi" and "AVIF" in Image.OPEN)


def _is_heif(start: bytes) -> bool:
    return start[4:8] == b"ftyp" and start[8:12] in _HEIF_BRANDS


def _start_of(image: Path) -> bytes:
    with image.open("rb") as file:
        return file.read(12)


def _end_of(image: Path) -> bytes:
    with image.open("rb") as file:
        file.seek(-len(_JPEG_END), os.SEEK_END)
        return file.read()
