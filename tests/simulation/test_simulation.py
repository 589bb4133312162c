"""A short run, and faults put into the product on purpose, which it must find."""

import logging

import pytest

from kuberefit.agent.copies import Copies
from kuberefit.agent.machines.driver import DriverMachine
from kuberefit.agent.machines.engine_rank import EngineRankRecord
from kuberefit.agent.machines.stager import Stager
from kuberefit.agent.machines.trial import Trial
from kuberefit.net.protocol import LEASE_SECONDS
from kuberefit.v1.rendezvous_pb2 import Verdict
from tests.refit import hooks
from tests.simulation.engines import Violation
from tests.simulation.world import FAULTS, World, run

SLOW_PODS = [World.delay_messages, World.cut_tiles_anew]


@pytest.fixture(autouse=True)
def quiet():
    logging.disable()
    yield
    logging.disable(logging.NOTSET)


def test_no_storm_leaves_a_mixture_a_stuck_replica_or_a_needless_outage():
    faults = [run(seed, storms=8) for seed in range(10)]
    assert {kind for counts in faults for kind in counts} == {kind.__name__ for kind in FAULTS}


def test_replicas_read_from_each_other_and_some_of_what_they_get_is_wrong():
    world, kinds = World(seed=0), ("trainer", "replica", "wrong")
    for _ in range(100):
        if all(world.pulls[kind] for kind in kinds):
            break
        world.storm()
    assert all(world.pulls[kind] for kind in kinds)


def test_a_seed_repeats_its_run():
    assert run(1, storms=3) == run(1, storms=3) != run(2, storms=3)


def test_a_dead_sidecars_last_words_do_not_steer_its_successors_engine():
    world = World(seed=0)
    engine, trainer = world.replicas[0], world.trainers[""]
    place = engine.places[0]
    trainer.publish()
    while not world.server.directory.sets[""].replicas["fleet/driven"].driver.asking:
        world.clock.run(0.001)
    world.cut[place.name] += 1  # So that its session outlives it.
    world.excuse([place])
    place.kill_sidecar()
    world.cut[place.name] -= 1
    place.start_sidecar()
    writes = engine.ranks[0].writes
    world.clock.run(2 * LEASE_SECONDS)
    assert engine.serves[1] == trainer.version and engine.ranks[0].writes == writes + 1


def a_refusal_lasts_as_long_as_its_catalog(monkeypatch):
    def must_capture(rank, catalog, commit):
        return rank.needs.catalog != catalog

    monkeypatch.setattr(EngineRankRecord, "must_capture", must_capture)


def a_paused_rank_asks_the_rendezvous_again(monkeypatch):
    def take_answer(rank, view, driven):
        answer = view.answers.get(rank.state.instance)
        if answer is not None and answer.serial > rank.answer.serial:
            rank.answer = answer

    monkeypatch.setattr(EngineRankRecord, "take_answer", take_answer)


def a_new_sidecar_knows_of_no_finished_turn(monkeypatch):
    start = DriverMachine.__init__

    def forgetful(driver, owner, weight_set, engine, finished_turn, *rest):
        start(driver, owner, weight_set, engine, 0, *rest)

    monkeypatch.setattr(DriverMachine, "__init__", forgetful)


def a_reader_with_no_route_goes_to_the_trainers_after_a_second(monkeypatch):
    follow = Stager._follow_route

    def impatient(stager, view, inputs, now):
        late = now - stager._entered > 1
        follow(
            stager, view, type(inputs)(**vars(inputs) | {"offline": late or inputs.offline}), now
        )

    monkeypatch.setattr(Stager, "_follow_route", impatient)


def readers_take_the_holders_word(monkeypatch):
    hooks.trust_holders(monkeypatch.setattr)


def every_trial_is_passed(monkeypatch):
    monkeypatch.setattr(Trial, "verdict", property(lambda trial: Verdict(commit=trial.commit)))


def copies_are_not_compared(monkeypatch):
    monkeypatch.setattr(Copies, "compare", lambda *_: None)


@pytest.mark.parametrize(
    ("put_back", "faults", "found"),
    [
        (a_refusal_lasts_as_long_as_its_catalog, FAULTS, "stuck"),
        (a_paused_rank_asks_the_rendezvous_again, FAULTS, r"pause of driven for \d+ s"),
        (a_new_sidecar_knows_of_no_finished_turn, [World.kill_sidecar], "version that it serves"),
        (a_reader_with_no_route_goes_to_the_trainers_after_a_second, SLOW_PODS, "copies"),
        (readers_take_the_holders_word, FAULTS, "wrong bytes"),
        (copies_are_not_compared, FAULTS, "wrong bytes"),
        (every_trial_is_passed, [World.push_a_bad_version], "displaced"),
    ],
)
def test_it_finds_a_fault_that_is_put_back(monkeypatch, put_back, faults, found):
    put_back(monkeypatch)
    monkeypatch.setattr("tests.simulation.world.FAULTS", faults)
    with pytest.raises(Violation, match=found):
        for seed in range(100):
            run(seed, storms=8)
