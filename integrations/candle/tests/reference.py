"""Greedy generation with Hugging Face transformers, as the reference for the `generate` example.

Prints the model's directory and the new tokens as one JSON object.
"""

import argparse
import json
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a directory, or the name of a model on huggingface.co")
parser.add_argument("prompt")
parser.add_argument("--tokens", type=int, required=True)
args = parser.parse_args()

directory = args.model
if not Path(directory).is_dir():
    directory = snapshot_download(
        directory, allow_patterns=["config.json", "tokenizer.json", "model.safetensors"]
    )

tokenizer = PreTrainedTokenizerFast(tokenizer_file=f"{directory}/tokenizer.json")
prompt = torch.tensor([tokenizer.encode(args.prompt)])
model = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)
output = model.generate(
    prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=args.tokens, do_sample=False
)
print(json.dumps({"directory": directory, "tokens": output[0, prompt.shape[1] :].tolist()}))
