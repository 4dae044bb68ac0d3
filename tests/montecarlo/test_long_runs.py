"""Summaries, checkpoints, exports, and the same study on several devices and hosts."""

import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import study_process
from conftest import OPTIMISED
from study_process import TRIALS, chaotic, study

import jid

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture(scope="module")
def whole():
    return study()


def launch(out, **options):
    arguments = [f"{name}={value}" for name, value in options.items()]
    return subprocess.Popen([sys.executable, study_process.__file__, str(out), *arguments])


def test_a_summarised_study_agrees_with_the_whole_one(whole):
    short = study(keep=3)
    assert (
        short.counts
        == whole.counts
        == {str(s): np.sum(whole.status == s) for s in list(jid.Status)[:4]}
    )
    assert min(short.counts["not_identifiable"], short.counts["invalid"]) > 0
    assert (short.trials, short.verdict) == (TRIALS, whole.verdict)
    np.testing.assert_allclose(short.mean, np.nanmean(whole.coefficients, axis=0), rtol=1e-12)
    np.testing.assert_allclose(short.std, np.nanstd(whole.coefficients, axis=0), rtol=1e-12)
    np.testing.assert_array_equal(short.inputs, whole.inputs[short.indices])
    widest = np.where(whole.certified, whole.certificate.error_bounds.max(axis=1), np.inf)
    assert set(short.indices[short.certified]) == set(np.argsort(widest)[:3])
    np.testing.assert_array_equal(short.best_input, whole.inputs[widest.argmin()])
    assert short.failed.sum() == 3 and short.worst_input[1] >= 2
    median = float(str(short).split("Largest error bound: median ")[1].split(",")[0])
    assert median == pytest.approx(np.median(widest[whole.certified]), rel=0.06)


def test_killed_in_a_write_it_resumes_to_the_same_result(tmp_path):
    path = tmp_path / "study.npz"
    assert launch(tmp_path / "unused", checkpoint=path, die=3).wait(200) == -signal.SIGKILL
    assert list(tmp_path.glob(".study.npz.*"))
    resumed, unbroken = study(checkpoint=path, keep=3), study(keep=3)
    assert resumed.resumed == 512 and not list(tmp_path.glob(".study.npz.*"))
    for name in ("indices", "inputs", "coefficients", "certificate", "summary"):
        jax.tree.map(np.testing.assert_array_equal, getattr(resumed, name), getattr(unbroken, name))
    assert study(checkpoint=path, keep=3).resumed == TRIALS


def test_another_studys_checkpoint_is_refused_and_kept(tmp_path):
    path, sampler, key = tmp_path / "study.npz", jid.Gaussian(np.zeros(2)), jax.random.key(0)
    same = {"experiment": study_process.experiment, "sampler": sampler, "trials": 20, "key": key}
    jid.monte_carlo(**same, chunk_size=2, checkpoint=path)
    saved = path.read_bytes()
    for change in (
        {"key": jax.random.key(1)},
        {"trials": 21},
        {"sampler": jid.Gaussian(np.zeros(2), 1.1)},
        {"experiment": lambda x: study_process.experiment(x.clip(max=5.0))},
    ):
        with pytest.raises(ValueError, match="checkpoint of another study"):
            jid.monte_carlo(**same | change, chunk_size=2, checkpoint=path)
    assert path.read_bytes() == saved
    path.write_bytes(saved[:-99])
    with pytest.raises(ValueError, match="is no checkpoint"):
        jid.monte_carlo(**same, chunk_size=2, checkpoint=path)


@pytest.mark.parametrize("limit", [float, lambda value: np.full(2, value)], ids=["number", "array"])
def test_a_change_that_the_first_trials_do_not_show_is_refused(limit, tmp_path):
    def run(value):
        def sampler(key):
            return jax.jit(lambda x: x.clip(max=limit(value)))(jax.random.normal(key, (2,)))

        options = {"key": jax.random.key(0), "chunk_size": 2, "checkpoint": tmp_path / "study.npz"}
        return jid.monte_carlo(study_process.experiment, sampler, 20, **options)

    assert (run(5.0).resumed, run(5.0).resumed) == (0, 20)
    with pytest.raises(ValueError, match="checkpoint of another study"):
        run(6.0)


def test_exports(whole, tmp_path):
    table = whole.to_dataframe()
    assert table["status"].value_counts().to_dict() == whole.counts
    np.testing.assert_array_equal(table[["input[0]", "input[1]"]], whole.inputs)
    np.testing.assert_array_equal(table["coefficient[b1 ~ D3]"], whole.coefficients[:, 2])
    whole.save(tmp_path / "study.npz")
    with np.load(tmp_path / "study.npz", allow_pickle=False) as saved:
        np.testing.assert_array_equal(saved["error_bounds"], whole.certificate.error_bounds)
        assert (saved["terms"].tolist(), saved["verdict"]) == (["D1", "D2", "D3"], whole.verdict)


# .ci/optimised runs one host.
@pytest.mark.parametrize("hosts", [1 if OPTIMISED else 2])
def test_any_number_of_devices_and_hosts_gives_the_same(hosts, whole, tmp_path):
    shared = {"devices": 3, "checkpoint": tmp_path / "study.npz"}
    if hosts > 1:
        with socket.create_server(("127.0.0.1", 0)) as free:
            shared |= {"devices": 2, "port": free.getsockname()[1]}
    processes = [launch(tmp_path / f"{k}.npz", process=k, **shared) for k in range(hosts)]
    try:
        history = study_process.design().history
        assert [process.wait(300) for process in processes] == [0] * hosts
    finally:
        for process in processes:
            process.kill()
    for k in range(hosts):
        with np.load(tmp_path / f"{k}.npz") as found:
            assert str(found["device"]).startswith(f"{hosts * shared['devices']} devices")
            np.testing.assert_array_equal(found["inputs"], whole.inputs)
            np.testing.assert_allclose(found["coefficients"], whole.coefficients, atol=1e-9)
            np.testing.assert_allclose(found["decay"], np.tile([[0], [-1]], (37, 1, 1)), atol=1e-10)
            np.testing.assert_allclose(found["history"], history, rtol=1e-9)
            assert found["verdict"] == whole.verdict


def test_a_checkpoint_of_format_1_resumes(tmp_path):
    shutil.copy(STORED / "checkpoint_1.npz", tmp_path / "study.npz")
    resumed, unbroken = study(checkpoint=tmp_path / "study.npz", keep=3), study(keep=3)
    assert (resumed.resumed, resumed.counts) == (512, unbroken.counts)
    np.testing.assert_allclose(resumed.mean, unbroken.mean, rtol=1e-9)


@pytest.mark.parametrize(
    ("name", "options"),
    [("chaotic_1", {}), ("noisy_1", {"end": 10.0, "noise": 0.1}), ("chaotic_2", {})],
)
def test_a_chaotic_study_from_another_version_resumes_and_no_other_does(name, options, tmp_path):
    path = shutil.copy(STORED / f"checkpoint_{name}.npz", tmp_path)
    # Format 1 does not record the span, which therefore shows only where results are exact.
    for other in [{"rho": 30.0}, {"end": 8.0}][: 1 if options else 2]:
        with pytest.raises(ValueError, match="checkpoint of another study"):
            chaotic(checkpoint=path, **options | other)
    with np.load(path) as saved:
        before = saved["state.summary.mean"]
    resumed = chaotic(checkpoint=path, **options)
    assert (resumed.resumed, resumed.trials, resumed.certified_share) == (128, 140, 1.0)
    np.testing.assert_allclose(resumed.mean, before, atol=0.2 if options else 1e-9)
