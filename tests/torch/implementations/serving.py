"""A plain decoder that scores whole sequences, against an engine that generates them."""

import torch
from implementations.decoder import VOCABULARY, Decoder, Engine, Mixture, Mlp
from ranks import CORRECT, defect, inconclusive, job

ROUNDED = {"verdicts": ["rounding"], "dtype": "bfloat16"}
DECODED = 3


def sequences():
    generator = torch.Generator().manual_seed(5)
    return [torch.randint(VOCABULARY, (n,), generator=generator).tolist() for n in (14, 9, 9)]


def score(run, model, temperature=1.0):
    with run.capture(model), torch.set_grad_enabled("trainer" in run.case):
        for tokens in sequences():
            logs = (model(torch.tensor([tokens])).float() / temperature).log_softmax(-1)
            if logs.requires_grad:
                logs[0, range(len(tokens) - 1), tokens[1:]].sum().backward()


def probabilities(run, logits):
    logits = logits.float() / (0.7 if "temperature" in run.case else 1)
    if run.has("top_p"):
        ordered, order = logits.sort(descending=True)
        is_cut = ordered.softmax(-1).cumsum(-1) - ordered.softmax(-1) > 0.8
        logits = logits.masked_fill(is_cut.scatter(1, order, is_cut), -torch.inf)
    return logits.softmax(-1) if "drawn" in run.case else logits.log_softmax(-1)


@torch.no_grad()
def generate(run, model):
    engine = Engine(run, model, 1 << 17 if "large_cache" in run.case else 256)
    wanted = sequences()
    if run.has("ok_samples_part"):
        wanted[1][-2] = (wanted[1][-2] + 1) % VOCABULARY
    if run.has("other_prompt"):
        wanted[2][3] = (wanted[2][3] + 1) % VOCABULARY
    cached = 4 if "prefix" in run.case or "chunks" in run.case else 0
    if "prefix" in run.case:
        engine.feed((0, 0, wanted[0][:cached]))
    with run.capture(engine):
        if run.has("ok_warmed_up"):
            engine.feed((3, 0, [0] * 7))
        if run.has("ok_in_chunks"):
            engine.feed((0, 0, wanted[0][:cached]))
        prompts = [(i, 0, each[:-DECODED]) for i, each in enumerate(wanted)]
        probabilities(run, engine.feed((0, cached, prompts[0][2][cached:]), *prompts[1:]))
        for left in range(DECODED, 1, -1):
            requests = [(i, len(each) - left, [each[-left]]) for i, each in enumerate(wanted)]
            order = -1 if run.has("ok_batch_reordered") and left == 2 else 1
            probabilities(run, engine.feed(*requests[::order]))


def serve(run, mlp=Mlp):
    model = Decoder(mlp).to(run.dtype)
    if run.sharded:
        return generate(run, model)
    score(run, model, 0.7 if run.case == "ok_same_temperature" else 1.0)


@job(
    1,
    ok=CORRECT,
    ok_samples_part=CORRECT,
    ok_warmed_up=CORRECT,
    ok_in_chunks=CORRECT,
    ok_batch_reordered=CORRECT,
    ok_trainer=CORRECT,
    ok_same_temperature=CORRECT,
    ok_drawn_at_a_temperature=CORRECT,
    ok_large_cache=CORRECT,
    ok_table=ROUNDED,
    ok_prefix={"verdicts": ["rounding"], "dtype": "float32"},
    prefix=inconclusive("Rounding has entered", dtype="bfloat16"),
    other_prompt=inconclusive("other tokens in the prompt"),
    requests_exchanged=inconclusive("not in the order of its requests"),
    table_and_slight_scale=inconclusive("part at blocks.1.attention", dtype="bfloat16"),
    table_and_halves_rotated=defect("blocks.1.attention", dtype="bfloat16"),
    trainer_and_slight_scale=defect("blocks.1.attention", "wrong-scale"),
    large_cache_and_slight_scale=defect("blocks.1.attention", "wrong-scale"),
    late_positions=defect("blocks.0.attention", "wrong-positions"),
    halves_rotated=defect("blocks.1.attention"),
    no_bias=defect("blocks.1.attention"),
    one_wrong_row=defect("blocks.1.attention.o", "inputs-differ"),
    token_before_last=defect("*"),
    logits_scaled=defect("model", "wrong-scale"),
    temperature=defect("sampler", "wrong-temperature", says="0.7 on the sharded"),
    top_p=defect("sampler", "truncated-distribution", says="the sharded side renormalises"),
)
def engine(run):
    serve(run)


@job(4, ok=CORRECT)
def engine_with_copies_of_keys(run):
    serve(run)


@job(
    2,
    ok=CORRECT,
    no_reduction=defect("blocks.1.attention*", "missing-reduction"),
    halves_cut_together=defect("blocks.1.mlp", "shard-order"),
)
def engine_on_ranks(run):
    serve(run)


@job(2, ok=CORRECT, renormalised=defect("blocks.1.mlp*"))
def engine_with_experts(run):
    serve(run, Mixture)
