"""Fine-tunes distilgpt2 under DDP for a few steps, and prints the losses: fine_tune.py BACKEND."""

import json
import sys

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL_NAME, STEP_COUNT = "distilbert/distilgpt2", 5
TEXTS = [
    "Every rank passes one slice to its neighbour and adds the slice that it gets, until all have the sum.",
    "When a process dies the kernel closes its sockets, and so the others learn of it within a moment.",
]

dist.init_process_group(sys.argv[1])
rank = dist.get_rank()
torch.manual_seed(rank)
tokens = AutoTokenizer.from_pretrained(MODEL_NAME)(TEXTS[rank % len(TEXTS)], return_tensors="pt").input_ids
model = torch.nn.parallel.DistributedDataParallel(AutoModelForCausalLM.from_pretrained(MODEL_NAME).train())
optimizer = torch.optim.SGD(model.parameters(), lr=2e-3)
losses = []
for _ in range(STEP_COUNT):
    optimizer.zero_grad()
    loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    dist.all_reduce(loss.detach())
    losses.append(loss.item() / dist.get_world_size())
if rank == 0:
    print(json.dumps(losses))
dist.destroy_process_group()
