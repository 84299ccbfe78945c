"""A sweep on a real Slurm."""

import pytest
from jobs import wait_for
from runs import assert_same_run, overrides, run
from slurm_cluster import running_cluster, slurm

from ncp.launch.commands.sweep import sweep


@pytest.mark.cluster
def test_each_run_gets_one_job_however_often_the_sweep_is_submitted(tmp_path, shards, monkeypatch, capsys):
    (tmp_path / "pair.yaml").write_text("recipes: tiny\nrungs: [plain, ncp]")
    settings = overrides(shards, tmp_path / "out", {"launch.gpus": 0, "launch.partition": "main"})
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.chdir(tmp_path)
    with running_cluster(monkeypatch):
        for _ in range(2):
            sweep(str(tmp_path / "pair.yaml"), settings, slurm=True)
        wait_for(lambda: not slurm("squeue", "-h"), every=1)
        sweep(str(tmp_path / "pair.yaml"), settings, slurm=True)
    printed = capsys.readouterr().out
    assert printed.count(" is job ") == 2 and "All runs are finished" in printed
    assert_same_run(tmp_path / "out/ncp_seed0", run(shards, tmp_path / "here"))
