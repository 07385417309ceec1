"""One rank judges, and the others take its answer, even if the files are gone by then."""

from __future__ import annotations

import json
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

import torch.distributed as dist

Answer = tuple[int, str]  # the binary's exit status, and its report or error
ASKED: Counter[str] = Counter()


def answer_once(question: str, find: Callable[[], Answer]) -> Answer:
    """Goes through the process group's store, so a rank that never asks keeps nobody waiting."""
    if not dist.is_available() or not dist.is_initialized():
        return find()
    store = dist.distributed_c10d._get_default_store()
    ASKED[question] += 1
    key = f"shardiff/answer/{ASKED[question]}/{question}"
    answer: Answer | None = None
    # The rank that hosts the store may have ended already.
    with suppress(dist.DistError):
        if store.add(f"{key}/askers", 1) == 1:
            try:
                answer = find()
            finally:
                store.set(key, json.dumps(answer))
        else:
            while not store.check([key]):
                time.sleep(0.05)
            answer = json.loads(store.get(key))
    return find() if answer is None else answer
