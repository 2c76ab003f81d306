"""A Hugging Face text classifier, with two integer inputs of any batch size and length.

pip install transformers
placerd export examples/distilbert.py:model -o distilbert.onnx
placerd profile distilbert.onnx --input-shape input_ids=1,32 --input-shape attention_mask=1,32
"""

from transformers import AutoModelForSequenceClassification, AutoTokenizer

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def model():
    texts = ["The board runs cool and fast.", "Too hot."]
    tokens = AutoTokenizer.from_pretrained(NAME)(texts, padding=True, return_tensors="pt")
    example = {name: tokens[name] for name in ("input_ids", "attention_mask")}
    open_axes = {name: {0: "batch", 1: "length"} for name in example}
    return AutoModelForSequenceClassification.from_pretrained(NAME), example, open_axes
