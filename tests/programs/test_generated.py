"""Programs that are right under PyTorch's allocator are right under devpool.

TEST_SEED gives other programs. To repeat one on the simulated card:

    python tests/programs/generator.py SEED | build/tests/programs/on_sim none
"""

import os
import subprocess

import pytest
from generator import generate, text_of
from launch import BUILD, launch, needs

FIRST = 1000 * int(os.environ.get("TEST_SEED", "0"))
SEEDS = range(FIRST, FIRST + 60)

# Each rule, and how a program can end without it.
RULES = {
    # The pool is put under PyTorch's rules at all.
    "confine": ("wrong bytes", "hung"),
    # When memory is short, the host waits, and not the stream.
    "no-stream-waits": ("wrong bytes",),
    "host-wait": ("wrong bytes",),
    # While there is room, the host does not wait either.
    "no-host-wait-with-room": ("hung",),
    # A block leaves its stream after an event, which covers more than its own stream.
    "device-event": ("wrong bytes",),
    "whole-device-event": ("wrong bytes",),
    # So does a moved page leave its address.
    "old-address": ("wrong bytes",),
    # A block is held until an event on each recorded stream has completed.
    "record-stream": ("wrong bytes",),
    "recorded-event": ("wrong bytes",),
    "poll-events": ("wrong bytes",),
    # A graph keeps its memory, and no event over the device ruins its capture.
    "graph-memory": ("wrong bytes",),
    "announce-captures": ("failed: the capture has been invalidated",),
}


def simulate(seed, missing_rule="none"):
    return subprocess.check_output(
        [BUILD / "tests/programs/on_sim", missing_rule],
        input=text_of(generate(seed)),
        text=True,
        env=os.environ | {"DEVPOOL_LOG": "off"},
    ).strip()


def test_on_the_simulated_card():
    assert {seed: outcome for seed in SEEDS if (outcome := simulate(seed)) != "right"} == {}


@pytest.mark.parametrize("rule", RULES)
def test_a_program_goes_wrong_without_any_one_rule(rule):
    assert any(simulate(seed, rule).startswith(RULES[rule]) for seed in SEEDS)


def on_a_gpu(way):
    return launch(way, "on_torch.py", FIRST, len(SEEDS))["outcomes"]


def test_they_are_right_under_pytorchs_allocator():
    """Under the limit it may run out, or wait for a blocked stream, because it fragments."""
    needs("cupy")
    outcomes = list(on_a_gpu("stock").values())
    assert set(outcomes[0::2]) == {"right"}
    assert "right" in outcomes[1::2] and "wrong bytes" not in outcomes


@pytest.mark.parametrize("way", ["install", "run"])
def test_they_are_right_under_devpool(way):
    needs("cupy")
    assert on_a_gpu(way) == {str(seed): "right" for seed in SEEDS}
