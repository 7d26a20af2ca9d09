import pytest

from autotune.measure import timing


@pytest.fixture
def lasting(monkeypatch):
    """Makes calls that advance a simulated clock."""
    now = [0.0]
    monkeypatch.setattr(timing.time, "perf_counter", lambda: now[0])

    def make(seconds, slowdown=lambda now: 1):
        def call():
            call.count += 1
            now[0] += seconds * slowdown(now[0])

        call.count = 0
        return call

    return make


@pytest.mark.parametrize("seconds", [1e-6, 1e-3, 1.0])
def test_samples_are_the_time_of_one_call(lasting, seconds):
    call = lasting(seconds)
    times = timing.time_kernel(call, 0.01)
    assert times == pytest.approx([seconds] * len(times)) and times
    assert call.count * seconds <= 0.0101 + seconds


def test_a_slow_challenger_is_cut_short(lasting):
    rounds = [len(timing.race(lasting(t * 1e-4), lasting(1e-4))[0]) for t in (3, 1.15, 0.9)]
    assert rounds == sorted(set(rounds)) and rounds[0] == 1


def test_the_ratio_holds_while_the_machine_slows(lasting):
    def drift(now):
        return 1 if now < 0.022 else 2

    _, ratio = timing.race(lasting(0.9e-4, drift), lasting(1e-4, drift))
    assert ratio == pytest.approx(0.9)


def test_a_win_counts_for_what_it_gains_in_most_rounds(monkeypatch):
    def race(*confirming):
        ours = iter([0.8, 0.8, 0.8, *confirming])
        monkeypatch.setattr(timing, "time_kernel", lambda call, seconds: [call() * 1e-4])
        return timing.race(lambda: next(ours), lambda: 1)[1]

    assert race(0.9, 1.5, 0.9, 0.8, 0.9, 2, 0.8) == pytest.approx(0.9)
    assert race(0.7, 0.7, 0.7, 0.7, 1.01, 1.02, 1.03) > 1


def test_interleaving_keeps_to_its_time_but_gives_one_round(lasting):
    calls = [lasting(0.1), lasting(0.2)]
    assert [len(each) for each in timing.interleave(calls, 10, 1.0)] == [3, 3]
    assert [len(each) for each in timing.interleave(calls, 10, 0.0)] == [1, 1]
