"""COCO's caption annotations, indexed by pycocotools."""

import contextlib
import io
import re
from pathlib import Path
from typing import Any

from caption.data.formats.listing import Listing, counted
from caption.errors import CaptionError

_OFFICIAL = re.compile(r"captions_((train|val|test)\d{4})\.json", re.IGNORECASE)
_OTHER_TASKS = {
    "keypoints": "person keypoints",
    "segments_info": "panoptic segments",
    "bbox": "object instances",
    "category_id": "object instances",
}


def is_coco(document: Any) -> bool:
    return isinstance(document, dict) and all(
        isinstance(document.get(key), list) for key in ("images", "annotations")
    )


def read(document: dict[str, Any], path: Path) -> Listing:
    from pycocotools.coco import COCO

    annotations = document["annotations"]
    if not any(isinstance(annotation, dict) and "caption" in annotation for annotation in annotations):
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
    for image_id, own in coco.imgToAnns.items():
        image = coco.imgs.get(image_id, {})
        captions = [annotation.get("caption") for annotation in own]
        split = image.get("split", official[2] if official else None)
        if entry := listing.add(image_id, image.get("file_name"), captions, split):
            entry.image_id = image_id if type(image_id) is int else str(image_id)
            entry.folder = official[1] if official else ""
    if bare := [str(image.get("file_name")) for key, image in coco.imgs.items() if key not in coco.imgToAnns]:
        listing.problems.append(f"{path}: {counted('left out (no captions)', bare)}")
    return listing
