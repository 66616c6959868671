"""Caption a split with a Hugging Face vision-language model, and write a results file for `caption compare`.

python hub_captioner.py coco val 100 smolvlm.json
caption compare general smolvlm.json --data coco --split val --limit 100 --out report.html
"""

import json
import sys
import time
from pathlib import Path

from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

import caption

NAME = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = [{"type": "image"}, {"type": "text", "text": "Write a short caption for this photograph."}]

data, split, count, out = sys.argv[1:]
processor = AutoProcessor.from_pretrained(NAME, do_image_splitting=False)  # one tile, not seventeen
model = AutoModelForImageTextToText.from_pretrained(NAME, dtype="float32")
prompt = processor.apply_chat_template([{"role": "user", "content": QUESTION}], add_generation_prompt=True)

results, began = [], time.perf_counter()
for example in caption.read_dataset(data).splits[split][: int(count)]:
    inputs = processor(text=prompt, images=[Image.open(example.path).convert("RGB")], return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=30, do_sample=False)[0, inputs.input_ids.shape[1] :]
    text = processor.decode(tokens, skip_special_tokens=True).strip()
    results.append({"image_id": example.image_id, "caption": text.partition(". ")[0]})
Path(out).write_text(json.dumps(results))
print(f"{(time.perf_counter() - began) / len(results):.2f} seconds a photograph")
