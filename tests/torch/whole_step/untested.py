"""Steps that leave something untested, and runs that cannot be compared."""

import torch
from ranks import CORRECT, defect, inconclusive, job, mlp, sum_gradients
from torch import nn

FP32 = {"dtype": "float32"}


@job(
    2,
    ok=CORRECT,
    ok_same_data=CORRECT,
    ok_left_over_gradient=CORRECT,
    ok_zero_weight_two_steps=CORRECT,
    rate_zero=inconclusive("no update was tested"),
    zero_weight=inconclusive("began as zero"),
    same_data_unreduced=inconclusive("same data"),
    unseeded=inconclusive("drew its own"),
    compiled_function=inconclusive("ran eagerly", passes_with="--allow eager"),
    layer_not_loaded=defect("2", "inputs-differ"),
    other_betas=defect("optimizer", "wrong-update", says="betas"),
)
def training(run):
    torch.manual_seed(run.has("unseeded"))
    model, checkpoint = mlp(run), mlp(run).state_dict()
    if run.has("layer_not_loaded"):
        checkpoint = {name: value for name, value in checkpoint.items() if name[0] == "0"}
    model.load_state_dict(checkpoint, strict=False)
    if "zero_weight" in run.case:
        nn.init.zeros_(model[2].weight)
    trained = list((model[2] if run.case == "ok_left_over_gradient" else model).parameters())
    betas = (0.8 if run.has("other_betas") else 0.9, 0.99)
    optimizer = torch.optim.Adam(trained, 0 if run.case == "rate_zero" else 0.01, betas, 1e-4)
    torch.manual_seed(5)
    x = run.randn(8, 8)
    x = x if "same_data" in run.case else run.share(x)
    squash = torch.compile(lambda y: y.tanh()) if run.has("compiled_function") else torch.tanh
    with run.capture(model):
        for _ in range(1 + ("two_steps" in run.case)):
            optimizer.zero_grad()
            loss = (squash(model(x)) - x).float().square().mean()
            if run.case == "same_data_unreduced":
                loss.backward()
            else:
                (loss / run.world).backward()
                sum_gradients(run, trained)
            optimizer.step()


@job(
    2,
    reduced=inconclusive("other data", also="random numbers"),
    unreduced=defect("*", "missing-reduction", alone=True),
    other_rate_on_one_rank=defect("optimizer", "replicas-disagree", alone=True),
)
def other_data(run):
    """The two runs cannot be compared, but the ranks can."""
    model = nn.Sequential(mlp(run), nn.Dropout(0.2))
    rate = 0.1 + 0.1 * (run.has("other_rate_on_one_rank") and run.rank)
    optimizer = torch.optim.SGD(model.parameters(), rate)
    torch.manual_seed(run.world + run.rank)
    x = run.randn(8 // run.world, 8)
    with run.capture(model):
        model(x).float().square().sum().backward()
        sum_gradients(run, list(model.parameters())[run.has("unreduced") :])
        optimizer.step()


@job(
    1,
    ok_skipped_then_stepped=CORRECT | FP32,
    only_skipped=inconclusive("skipped step 1", **FP32),
)
def loss_scaler(run):
    model, x = mlp(run), run.randn(8, 8)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**30, backoff_factor=2.0**-24)
    with run.capture(model):
        for _ in range(1 if run.case == "only_skipped" else 2):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = model(x).float().square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
