"""COCO's caption annotations, indexed by pycocotools."""

import contextlib
import io
import re
from pathlib import Path
from typing import Any

from caption.data import splits
from caption.data.formats.columns import ColumnNames
from caption.data.formats.listing import Listing, NoCaptions, counted, is_flagged
from caption.errors import CaptionError, unknown

_OFFICIAL = re.compile(r"captions_((train|val|test)\d{4})\.json", re.IGNORECASE)
USUAL = ColumnNames()
_IMAGE_KEYS = {
    "id",
    "file_name",
    "width",
    "height",
    "license",
    "date_captured",
    "coco_url",
    "flickr_url",
    "vizwiz_url",
    "text_detected",
}
_OTHER_TASKS = {
    "keypoints": "person keypoints",
    "segments_info": "panoptic segments",
    "bbox": "object instances",
    "category_id": "object instances",
}


def is_coco(document: Any) -> bool:
    """A test set's file may have no annotations; Karpathy's has none either, but its images hold sentences."""
    if not isinstance(document, dict) or not isinstance(images := document.get("images"), list):
        return False
    first = images[0] if images and isinstance(images[0], dict) else {}
    bare = {"id", "file_name"} <= first.keys() and first.keys() <= _IMAGE_KEYS
    return isinstance(document.get("annotations"), list) or bare


def read(document: dict[str, Any], path: Path, wanted: ColumnNames = USUAL) -> Listing:
    from pycocotools.coco import COCO

    annotations, images = document.get("annotations") or [], document["images"]
    if not annotations:
        raise NoCaptions(
            f"{path} lists {len(images):,} images without captions: it seems to hold COCO image details. "
            "Give a file such as captions_train2017.json, or caption them with `caption describe FILE --output FILE`."
        )
    caption = _key(annotations, "caption", wanted.caption, path) or "caption"
    file_name = _key(images, "image", wanted.image, path) or "file_name"
    split_key = _key(images, "split", wanted.split, path) or "split"
    if not any(isinstance(annotation, dict) and caption in annotation for annotation in annotations):
        first = annotations[0] if annotations and isinstance(annotations[0], dict) else {}
        task = next((task for key, task in _OTHER_TASKS.items() if key in first), "image details")
        raise CaptionError(
            f"{path} seems to hold COCO {task}, not captions. Give a file such as captions_train2017.json."
        )
    coco = COCO()
    coco.dataset = {"images": document["images"], "annotations": annotations}
    try:
        for number, annotation in enumerate(annotations, 1):
            annotation.setdefault("id", number)
        with contextlib.redirect_stdout(io.StringIO()):
            coco.createIndex()
    except (AttributeError, KeyError, TypeError) as error:
        raise CaptionError(
            f"{path} is not in COCO's format: each image needs an id, and each annotation an image_id."
        ) from error
    if len(coco.imgs) < len(document["images"]):
        for image in document["images"]:
            if image.get("file_name") != coco.imgs[image["id"]].get("file_name"):
                raise CaptionError(f"{path}: two images have the id {image['id']!r}. Give each its own.")

    listing = Listing("coco", path, "image id")
    official = _OFFICIAL.fullmatch(path.name)
    if images and split_key not in images[0]:
        labelled = (key for key in images[0] if splits.are_labels(image.get(key) for image in images))
        if stated := next(labelled, None):
            listing.note_split_column(split_key := stated)
    listing.note_flagged(sum(map(is_flagged, annotations)))
    for image_id, own in coco.imgToAnns.items():
        image = coco.imgs.get(image_id, {})
        captions = [annotation.get(caption) for annotation in own if not is_flagged(annotation)]
        split = image.get(split_key, official[2] if official else None)
        name = image.get(file_name, image_id) if image else None  # scoring needs no more than the id
        if entry := listing.add(image_id, name, captions, split):
            entry.image_id = image_id if type(image_id) is int else str(image_id)
            entry.folder = official[1] if official else ""
    if bare := [str(image.get("file_name")) for key, image in coco.imgs.items() if key not in coco.imgToAnns]:
        listing.problems.append(f"{path}: {counted('left out (no captions)', bare)}")
    return listing


def _key(records: list[Any], kind: str, given: str | None, path: Path) -> str | None:
    present = list(dict.fromkeys(key for one in records[:100] if isinstance(one, dict) for key in one))
    if given and given not in present:
        raise CaptionError(f"{path}: {unknown(f'--{kind}-column', given, present)}")
    return given
