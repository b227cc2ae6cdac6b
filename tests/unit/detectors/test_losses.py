"""The long-tail losses against their authors' numbers, and their statistics within a run."""

import sys
from pathlib import Path

import pytest
import torch
from helpers import (
    assert_close,
    assert_same_weights,
    checkpoint,
    finish,
    long_tail_answers,
    metrics,
    settings,
    start,
    train,
)

from oidet.detectors.inputs import Targets
from oidet.detectors.losses.base import Assigned, ClassLoss, Level
from oidet.detectors.losses.efl import EqualizedFocal
from oidet.detectors.losses.eqlv2 import EQLv2
from oidet.detectors.losses.marginal import Marginal
from oidet.detectors.losses.seesaw import Seesaw
from oidet.schema.catalogue import SETTINGS

LOSSES = (EQLv2, Seesaw, EqualizedFocal)


def rows(labels, used=None):
    used = torch.ones_like(labels, dtype=torch.bool) if used is None else used
    return Assigned(labels, used, 0 * labels, 0 * labels, None)


def end_step(loss):
    loss.update(loss.counted)
    loss.counted = None


@pytest.mark.parametrize(
    ("kind", "columns"),
    [(EQLv2, [5, *range(5)]), (Seesaw, [6, 5, *range(5)]), (EqualizedFocal, [*range(5)])],
)
def test_a_loss_gives_its_authors_numbers(kind, columns, reference):
    loss = kind(5)
    for step in long_tail_answers(reference, kind.name)["steps"]:
        logits, labels = torch.tensor(step["logits"]).requires_grad_(), torch.tensor(step["labels"])
        assigned = rows((labels + 1) % 6, labels >= 0)
        each = loss(logits[:, columns], assigned) * assigned.used
        total = each.sum() / step.get("normaliser", len(labels))
        total.backward()
        end_step(loss)
        assert_close(total, step["loss"])
        assert_close(logits.grad, step["grad"])
        assert_close(loss.scores(logits[:, columns]), step["scores"])
        if kind is Seesaw:
            assert_close(loss.seen, step["state"]["n"][:5])
        else:
            assert_close(loss.gradients, [step["state"]["P"], step["state"]["Q"]])
            assert_close(loss.ratio, step["state"]["g"])


def test_seesaws_layer_gives_its_authors_numbers(reference):
    case = {
        k: torch.tensor(v)
        for k, v in long_tail_answers(reference, "seesaw")["normed_linear"].items()
    }
    layer = Seesaw(5).layer(6, 7)
    layer.load_state_dict({key: case[key] for key in ("weight", "bias")})
    assert_close(layer(case["features"]), case["logits"])


@pytest.mark.parametrize("kind", LOSSES)
def test_a_class_without_positives_is_spared_and_unused_rows_count_for_nothing(kind):
    torch.manual_seed(0)
    loss, other = kind(3), kind(3)
    logits = torch.randn(40, 3 + kind.extra_columns, requires_grad=True)
    labels = torch.arange(40) % 3  # the last class never occurs

    def push_on_the_last_class():
        even = torch.zeros_like(logits[:1], requires_grad=True)
        return torch.autograd.grad(loss.eval()(even, rows(labels[1:2])).sum(), even)[0][0, -1]

    def step(loss, count, used=None):
        loss(logits[:count], rows(labels[:count], used))
        end_step(loss)

    before = push_on_the_last_class()
    step(loss.train(), 30)
    step(other, 40, torch.arange(40) < 30)
    torch.testing.assert_close(loss.state_dict(), other.state_dict())
    assert 0 < push_on_the_last_class() < before / 3


@pytest.mark.parametrize("kind", LOSSES)
def test_every_setting_of_a_loss_changes_it(kind):
    def second_step(**arguments):
        torch.manual_seed(0)
        loss, labels = kind(3, **arguments), torch.tensor([0, 0, 0, 1, 1, 1, 2, 3] * 4)
        logits = loss.layer(4, 3 + kind.extra_columns)(torch.randn(32, 4))
        loss(logits, rows(labels))
        end_step(loss)
        return loss(logits, rows(labels)).sum().item()

    own = {x.key.removeprefix("loss."): x.default for x in SETTINGS if kind.name in x.parts}
    assert second_step(**own) == second_step()
    assert len({second_step(), *(second_step(**{k: v / 2}) for k, v in own.items())}) == 4


def test_efls_shortcut_for_dense_anchors_changes_neither_loss_nor_statistics():
    torch.manual_seed(0)
    targets = Targets(torch.zeros(2, 3, 4), torch.tensor([[0, 1, 1], [2, 0, 0]]), None)
    boxes = [torch.randint(-2, 3, (2, anchors)) for anchors in (30, 7)]
    logits = [(4 * torch.randn(*box.shape, 4)).requires_grad_() for box in boxes]
    levels = [
        Level(x, box, (box >= 0).flatten().nonzero()[:, 0])
        for x, box in zip(logits, boxes, strict=True)
    ]
    outcomes = []
    for dense in (EqualizedFocal.dense, ClassLoss.dense):
        loss = EqualizedFocal(4)
        loss.ratio.copy_(torch.tensor([1, 0.7, 0.2, 0]))
        total = dense(loss, levels, targets)
        outcomes.append([total, loss.counted, *torch.autograd.grad(total, logits)])
    torch.testing.assert_close(*outcomes, rtol=1e-5, atol=1e-5)


def test_the_running_average_keeps_the_statistics_as_they_are(small):
    options = ("trainer.max_steps=2", "trainer.limit_val_batches=1", "validation_loss=true")
    train(small, "run", "method=eqlv2", "ema=0.9", *options)
    state = checkpoint("run")["state_dict"]
    live = {key: value for key, value in state.items() if key.startswith("detector.network.loss.")}
    assert live and all(value.sum() > 0 for value in live.values())
    assert all(state[key.replace("detector", "average")].equal(x) for key, x in live.items())


ELSEWHERE = """
import multiprocessing, os, signal, oidet
from oidet import api

def killed(settings):
    def die(module, optimizer):
        if module.global_step == 3:  # this step's statistics are counted, and not yet summed
            os.kill(os.getpid(), signal.SIGKILL)
        clip(module, optimizer)
    clip = oidet.DetectionModule.on_before_optimizer_step
    oidet.DetectionModule.on_before_optimizer_step = die
    oidet.train(*settings, "checkpoint_minutes=0")

for name, settings in RUNS.items() if "LOCAL_RANK" not in os.environ else ():
    own = [*settings, f"run_dir=killed-{name}"]
    (child := multiprocessing.get_context("fork").Process(target=killed, args=[own])).start()
    child.join()
    assert child.exitcode == -signal.SIGKILL
for name, settings in RUNS.items():
    oidet.train(*settings, f"run_dir=two-{name}", "trainer.devices=2")
"""


def test_the_marginal_loss_takes_unchecked_classes_for_the_background():
    shares = torch.tensor([[0.1, 0.2, 0.7]] * 3)
    checked = torch.tensor([[True, False], [True, True]])
    assigned = rows(torch.tensor([0, 1, 0]))._replace(
        image=torch.tensor([0, 0, 1]), checked=checked
    )
    for weight, first in ((0.5, 0.45), (0, 0.1), (None, 0.1 + 0.99 * 0.7)):
        logits = shares.log().requires_grad_()
        losses = Marginal(weight)(logits, assigned)
        assert (-losses).exp().tolist() == pytest.approx([first, 0.2, 0.1])
        assert torch.autograd.grad(losses.sum(), logits)[0].isfinite().all()


@pytest.mark.slow
def test_the_background_is_learnt_among_hundreds_of_unchecked_classes():
    """With a weight of 0.9 it is not."""

    def background_share(weight):
        torch.manual_seed(0)
        centres, layer = torch.randn(200, 64) * 0.7 + 0.5, torch.nn.Linear(64, 201)
        torch.nn.init.normal_(layer.weight, std=0.01)
        optimizer, every = torch.optim.SGD(layer.parameters(), 0.05, 0.9), torch.arange(128)
        is_object = every < 32
        for _ in range(1500):
            label, checked = torch.randint(200, [128]), torch.rand(128, 200) < 0.02
            logits = layer(
                torch.randn(128, 64) + torch.where(is_object[:, None], centres[label], 0.3)
            )
            assigned = rows((label + 1) * is_object)._replace(image=every, checked=checked)
            optimizer.zero_grad()
            Marginal(weight)(logits, assigned).mean().backward()
            optimizer.step()
        return logits.softmax(dim=1)[~is_object, 0].mean()

    assert background_share(None) > 0.5 > background_share(0.9)


@pytest.mark.cluster
def test_statistics_depend_neither_on_the_ranks_nor_on_a_kill(small):
    shared = ("model.frozen=true", "recipe.optimizer=sgd", "recipe.lr=0.01", "recipe.epochs=0")
    shared += ("recipe.min_steps=5", "recipe.global_batch=8", "recipe.warmup_steps=0")
    own = {
        "eqlv2": ("model.head=tsd", "model.hidden=32"),
        "seesaw": ("ema=0.9", "retrain_classifier=0.6", "model.norcal=auto"),
        "efl": (),
        "incomplete_labels": ("model.rpn=aligned",),
    }
    runs = {
        name: (f"method={name}", *shared, *more, "trainer.limit_val_batches=0")
        for name, more in own.items()
    }
    given = {k: [x for x in settings(small, "", *v) if x != "run_dir="] for k, v in runs.items()}
    Path("elsewhere.py").write_text(f"RUNS = {given}{ELSEWHERE}")
    finish(start([sys.executable, "elsewhere.py"]))
    for name, options in runs.items():
        assert checkpoint(f"killed-{name}")["global_step"] == 3
        for folder in (name, f"killed-{name}"):
            train(small, folder, *options)
        assert_same_weights(name, f"killed-{name}")
        one, two = (checkpoint(folder)["state_dict"] for folder in (name, f"two-{name}"))
        torch.testing.assert_close(one, two, rtol=1e-5, atol=1e-5)
    assert metrics("seesaw")["norcal"] == metrics("two-seesaw")["norcal"]
