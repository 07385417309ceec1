"""One rank judges, and the others take its answer, even if the files are gone by then."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

import torch.distributed as dist

from shardiff.rendezvous.store import has_process_group, shared_store
from shardiff.rendezvous.waiting import wait_until

Answer = tuple[int, str]  # the binary's exit status, and its report or error
ASKED: Counter[str] = Counter()


def answer_once(question: str, find: Callable[[], Answer]) -> Answer:
    """Goes through the process group's store, so a rank that never asks keeps nobody waiting."""
    if not has_process_group():
        return find()
    store = shared_store("answer")
    ASKED[question] += 1
    key = f"{ASKED[question]}/{question}"
    answer: Answer | None = None
    # The rank that hosts the store may have ended already.
    with suppress(dist.DistError):
        if store.add(f"{key}/askers", 1) == 1:
            try:
                answer = find()
            finally:
                store.set(key, json.dumps(answer))
        else:
            wait_until(lambda: store.check([key]))
            answer = json.loads(store.get(key))
    return find() if answer is None else answer
