"""Thumbnails for a folder of images. Needs Pillow.

    lazaretto run examples/thumbnails.py:thumbnails photos thumbs

A file that is cut off, or that is a decompression bomb, is left in quarantine, and the rest go on.
"""

import warnings
from functools import partial
from pathlib import Path

from celery import Celery
from PIL import Image, UnidentifiedImageError

from lazaretto import Job, Lazaretto, Poison, current_unit, sources

app = Celery("thumbnails")
lz = Lazaretto(app)


def shrink(target: Path, path: Path) -> str:
    # The same name on every attempt, so a unit that runs again only replaces its own work.
    thumbnail = target / f"{current_unit().key}.jpg"
    thumbnail.parent.mkdir(parents=True, exist_ok=True)
    try:
        with warnings.catch_warnings(action="error", category=Image.DecompressionBombWarning):
            image = Image.open(path)
    except (UnidentifiedImageError, Image.DecompressionBombError, Warning) as error:
        raise Poison(str(error)) from error
    with image:
        image.thumbnail((256, 256))
        image.convert("RGB").save(thumbnail)
    return str(thumbnail)


@lz.job(on_poison="skip", unit_timeout=60, unit_memory="1GiB")
def thumbnails(job: Job, folder: str, target: str) -> dict[str, object]:
    made = job.map("shrink", partial(shrink, Path(target)), sources.files(folder))
    return {"made": len(made), "skipped": made.skipped}
