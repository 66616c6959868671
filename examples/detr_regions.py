"""Region features from DETR, a file for each photograph: python detr_regions.py DATA OUT [IMAGES_A_SPLIT]"""

import sys
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image, ImageOps
from torchvision.ops import box_convert

import caption

NAME, FEWEST, MOST, LIKELY = "facebook/detr-resnet-50", 10, 36, 0.1

data, out = (
    caption.read_dataset(sys.argv[1]).limited(int(sys.argv[3]) if sys.argv[3:] else None),
    Path(sys.argv[2]),
)
size = {"shortest_edge": 320, "longest_edge": 480}
processor = transformers.AutoImageProcessor.from_pretrained(NAME, size=size)
detector = transformers.AutoModelForObjectDetection.from_pretrained(NAME).eval()
out.mkdir(parents=True, exist_ok=True)
for example in (example for split in data.splits.values() for example in split):
    with torch.no_grad(), Image.open(example.path) as image:
        found = detector(**processor(ImageOps.exif_transpose(image).convert("RGB"), return_tensors="pt"))
    chances = 1 - found.logits[0].softmax(-1)[:, -1]  # that a query holds an object
    kept = chances.topk(int((chances > LIKELY).sum().clamp(FEWEST, MOST))).indices
    boxes = box_convert(found.pred_boxes[0, kept], "cxcywh", "xyxy").clamp(0, 1)
    np.savez(out / f"{example.path.stem}.npz", feat=found.last_hidden_state[0, kept], boxes=boxes)
