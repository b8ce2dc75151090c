"""A slice of the fault campaign, and proof that its audit can fail."""

import os
import shutil
from dataclasses import replace

import pytest

from campaign import ray_trials, ssh_trials
from campaign.accidents import ACCIDENTS
from campaign.plan import trials
from campaign.site import open_site
from campaign.trial import PASSES, Roles

pytestmark = pytest.mark.xdist_group("campaign")  # one site, with its engine and its ports
TRIALS = {trial.name: trial for trial in trials(seed=1)}
SLICE = (
    "abort:3:first-request docker",
    "daemonise:1:load docker",
    "endless-flood:0:load quiet-illegal-access:1:load local",
    "SIGKILL-to-command:startup docker",
    "SIGKILL-to-both:load local",
    "SIGKILL-to-xdist-worker:shutdown local",
    "SIGTERM-to-pytest:load local",
    "SIGKILL-beside-a-client:once local",
    "SIGKILL-in-a-download:once local",
    "SIGKILL-to-engine-with-live-restore:load docker",
    "clean-meanwhile:load docker",
    "full-disk-and-a-fault:load local",
    "taken-port:startup local",
    "stale-server:load local",
    "cut-model:once local",
    "ray SIGKILL-to-raylet:load docker",
    "SIGKILL-to-lease-holder:load ssh",
)


@pytest.fixture(scope="module")
def campaign():
    if os.geteuid() != 0 or not shutil.which("dockerd"):
        assert not os.environ.get("REQUIRE_DOCKER"), "the campaign needs root and dockerd"
        pytest.skip("the campaign needs root and dockerd")
    with open_site(with_docker=True, with_ssh=True) as site:
        yield site


def test_a_seed_gives_the_same_trials_and_they_cover_every_accident():
    assert trials(seed=1) == [*TRIALS.values()] != trials(seed=2)
    assert len(TRIALS) > 500
    assert {trial.accident for trial in TRIALS.values()} == {
        None,
        *ACCIDENTS,
        *ray_trials.ACCIDENTS,
        *ssh_trials.ACCIDENTS,
    }


def test_each_role_has_every_accident_that_can_meet_a_server():
    downloads = {"cut-wheel", "cut-model", "cut-image", "SIGKILL-in-a-download"}
    for role in ("prefill", "decode"):
        own = {t.accident for t in TRIALS.values() if t.roles and t.roles.role == role}
        assert own == {None, *ACCIDENTS} - downloads


@pytest.mark.slow
def test_the_audit_sees_the_wrong_replica(campaign):
    second = Roles("decode", replica=1, has_router=True, kills_the_other=False)
    trial = replace(TRIALS["abort:1:load local"], roles=second, node_per_rank=False)
    expected = replace(trial.expected, servers=(("decode", 0),))
    (flaw,) = campaign.run(replace(trial, expected=expected))
    assert flaw.startswith("wrong diagnosis: failed, native-crash, decode, 1, 1, serving")


@pytest.mark.slow
@pytest.mark.parametrize("name", SLICE)
def test_the_harness_is_sound(campaign, name):
    assert campaign.run(TRIALS[name]) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "sort"),
    [
        ({"faults": ()}, "false pass"),
        ({"expected": PASSES}, "false failure"),
        ({"faults": ("abort:0:load",)}, "wrong diagnosis"),
    ],
)
def test_the_audit_sees_a_wrong_verdict(campaign, change, sort):
    flaws = campaign.run(replace(TRIALS["abort:1:load local"], **change))
    assert sort in {flaw.partition(":")[0] for flaw in flaws}
