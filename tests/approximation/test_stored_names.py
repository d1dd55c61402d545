"""Schedules, stepper states and verdicts written by version 0.1.0 load, and are written again identically."""

import json
from pathlib import Path

from monro.approximation import Arrival, Constant, Custom, Geometric, Kesten, Power, WarmUp, decode_schedule

STORED = json.loads(Path(__file__).with_name("stored_by_0.1.0.json").read_text())


def test_schedules_keep_their_stored_names_and_order():
    expected = [
        Power(2, 0.6, 3),
        Constant(0.1),
        Geometric(0.5, 0.9),
        WarmUp(5, Kesten(Power(1, 1)), 0.5),
        Custom(None, "decay"),
    ]
    assert [decode_schedule(stored) for stored in STORED["schedules"]] == expected
    assert json.dumps([schedule.to_dict() for schedule in expected]) == json.dumps(STORED["schedules"])


def test_stepper_keeps_its_stored_names():
    stepper = Kesten().start(STORED["stepper"])
    assert stepper.get_state() == STORED["stepper"]
    assert stepper.next([1.0, 1.0]) == Power()(3)


def test_arrival_keeps_its_stored_names_and_order():
    arrival = Arrival.from_dict(STORED["arrival"])
    assert (arrival.verdict, arrival.distance, arrival.bound) == ("still moving", (1, -6), 3.5)
    assert json.dumps(arrival.to_dict()) == json.dumps(STORED["arrival"])
