"""The images and recordings that a model is given, as a processor takes them."""

from __future__ import annotations

import importlib
import math
from collections.abc import Sequence
from typing import IO, Any

import numpy as np

from meshwright.errors import LoadError


def read_image(path: str) -> Any:
    return decode_image(path, f"--image {path}")


def decode_image(
    file: str | IO[bytes], name: str, formats: Sequence[str] | None = None, most_pixels: float = math.inf
) -> Any:
    """Upright and in RGB, with white behind what is transparent, as a viewer shows it."""
    images, operations = _library("PIL.Image", name), _library("PIL.ImageOps", name)
    try:
        with images.open(file, formats=formats) as stored:
            if math.prod(stored.size) > most_pixels:
                raise LoadError(f"{name} has more than {most_pixels:,} pixels. Scale it down.")
            image = operations.exif_transpose(stored)
            if image.mode.startswith("I"):  # of 16 bits, which converting would clip to white
                image = images.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
            white = images.new("RGBA", image.size, "white")
            return images.alpha_composite(white, image.convert("RGBA")).convert("RGB")
    except (OSError, ValueError, SyntaxError, images.DecompressionBombError) as error:
        reason = "it is not an image" if isinstance(error, images.UnidentifiedImageError) else error
        raise LoadError(f"{name} cannot be read ({reason}). Give a PNG, JPEG or WebP file.") from None


def read_audio(path: str, rate: int) -> np.ndarray:
    """One channel, at `rate` samples a second."""
    soundfile, soxr = _library("soundfile", "--audio"), _library("soxr", "--audio")
    try:
        channels, own_rate = soundfile.read(path, dtype="float32", always_2d=True)
    except (soundfile.SoundFileError, TypeError) as error:
        reason = str(getattr(error, "error_string", error)).rstrip(".")
        raise LoadError(
            f"--audio {path} cannot be read ({reason}). Give a WAV, FLAC, Ogg or MP3 file; "
            "ffmpeg converts others."
        ) from None
    if not channels.size or not np.isfinite(channels).all():
        raise LoadError(f"--audio {path} is empty, or has samples that are not numbers. Give another file.")
    samples: np.ndarray = channels.mean(axis=1)
    return samples if own_rate == rate else soxr.resample(samples, own_rate, rate)


def _library(name: str, flag: str) -> Any:
    try:
        return importlib.import_module(name)
    except (ImportError, OSError) as error:
        raise LoadError(
            f"{flag} needs {name.partition('.')[0]} ({error}). Install it with: "
            "pip install 'meshwright[media]'"
        ) from None
