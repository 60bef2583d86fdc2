"""Members spread over four devices."""

import functools

import jax
import pytest

import adapters
from adapters_tests.ensembles.sweeps import alone, assert_same_runs, line, regressor
from adapters_tests.tools import Crash, CrashAt, assert_close, classifier, points, same_bits

SPREAD = functools.partial(regressor, sharding="data")


def bytes_on_each_device(shape):
    [stack] = [a for a in jax.live_arrays() if a.shape == shape and len(a.devices()) > 1]
    return [shard.data.nbytes for shard in stack.addressable_shards]


@pytest.mark.bits
def test_each_device_takes_some_members_and_resumes_to_the_same_bits(tmp_path):
    values = {"rate": [0.01 * n for n in range(1, 13)], "seed": range(12)}
    x, y = line(6)
    options = {"epochs": 2, "batch_size": 3, "verbose": 0}
    many = adapters.Ensemble(SPREAD, **values)
    many.fit(x, y, **options)
    assert bytes_on_each_device((12, 4)) == [3 * 4 * 4] * 4
    (last := regressor(0.12, 11)).fit(x, y, **options)
    assert_close(many[11].params, last.params)
    assert_close(many.predict(x)[11], many[11].predict(x))

    with pytest.raises(Crash):
        killed = adapters.Ensemble(SPREAD, **values)
        killed.fit(x, y, checkpoint_dir=tmp_path, callbacks=[CrashAt(1, 1)], **options)
    resumed = adapters.Ensemble(SPREAD, **values)
    resumed.fit(x, y, checkpoint_dir=tmp_path, **options)
    assert same_bits([member.params for member in resumed], [member.params for member in many])


@pytest.mark.costly
def test_every_family_ends_like_one_device(family):
    def build(seed, sharding=None):
        return classifier(family, 0.25, seed=seed, sharding=sharding)

    many = adapters.Ensemble(functools.partial(build, sharding="fsdp"), seed=range(2))
    models = alone(build, seed=range(2))
    for model in (many, *models):
        stopping = adapters.callbacks.EarlyStopping("loss", restore_best_weights=True)
        model.fit(*points(16), batch_size=8, callbacks=[stopping], verbose=0)
    assert_same_runs(many, models, 1e-4)


def test_members_that_do_not_divide_are_told_so():
    with pytest.warns(UserWarning, match="5 members run on 1 of the 4 devices"):
        adapters.Ensemble(SPREAD, rate=[0.1] * 5).predict(line(2)[0])
