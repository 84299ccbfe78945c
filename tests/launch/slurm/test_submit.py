"""The sbatch script, run by bash beside stand-ins for Slurm's commands. tests/cluster has the real ones."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from runs import overrides, small_recipe
from typer.testing import CliRunner

from ncp.errors import InputError
from ncp.launch.cli import app
from ncp.launch.recipe import load_recipe
from ncp.launch.slurm.submit import is_queued, queued_job, submit
from ncp.train.folder import RunFolder
from ncp.train.loop import train

AWKWARD = """a "b" it's $HOME $(touch oops) `touch oops` ${x} #1 100%"""
STAND_INS = {
    "sbatch": 'env >"$HERE/environment"; printf "%s\\n" "$@" >"$HERE/sbatch"; echo "17;cluster"',
    "squeue": 'echo "$ANSWER"',
    "scontrol": 'echo "$@" >>"$HERE/requeues"',
    "srun": 'touch "$HERE/started"; [ -z "$SAVES" ] || mkdir -p "$RUN/checkpoints/$SAVES"; exit "$STATUS"',
    "sleep": 'echo "$1" >>"$HERE/sleeps"',
}
#: Notes its options, and runs the task as the fourth of 16.
RUNS_A_RANK = """
while [ "$1" != bash ]; do echo "$1" >>"$HERE/srun"; shift; done
SLURM_PROCID=3 SLURM_LOCALID=1 SLURM_NTASKS=16 exec "$@"
"""
TOOLS = "bash cat date env grep hostname ls mkdir rm sort tail touch"
RUNNING = "RUNNING N/A 2000 None"


@pytest.fixture
def fake_slurm(tmp_path, monkeypatch):
    """Leaves only the stand-ins and a few tools on the PATH. Returns a function that writes another stand-in."""

    def stand_in(name, text):
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / "bin" / name).chmod(0o755)

    (tmp_path / "bin").mkdir()
    for name, text in STAND_INS.items():
        stand_in(name, text)
    for tool in TOOLS.split():
        (tmp_path / "bin" / tool).symlink_to(shutil.which(tool))
    for name in [each for each in os.environ if each.startswith(("SLURM_", "SBATCH_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("HERE", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    return stand_in


def lines(path):
    return path.read_text().splitlines() if path.exists() else []


def variables(path):
    return dict(line.split("=", 1) for line in lines(path) if "=" in line)


def run_script(job, **environment):
    environment = os.environ | {name: str(value) for name, value in ({"SLURM_JOB_ID": 17} | environment).items()}
    return subprocess.run(["bash", job / "job.sbatch"], env=environment, capture_output=True, text=True, timeout=100)


def directives(text):
    return [each for line in text.splitlines() if line.startswith("#SBATCH") for each in shlex.split(line)[1:]]


def test_a_dry_run_prints_the_script_and_writes_nothing(shards, tmp_path):
    launch = {"nodes": 4, "gpu_type": "h100", "partition": "gpu", "account": "lab", "time": "12:00:00"}
    launch |= {"setup": "module load cuda/${CUDA}", "options": "[--mem=0, --exclusive, --comment=two words]"}
    arguments = overrides(shards, tmp_path / "run", {f"launch.{key}": value for key, value in launch.items()})
    text = CliRunner().invoke(app, ["submit", "tiny", *arguments, "--dry-run"], catch_exceptions=False).stdout
    expected = "--job-name=tiny --nodes=4 --ntasks-per-node=8 --cpus-per-task=4 --gres=gpu:h100:8 --partition=gpu "
    expected += f"--account=lab --time=12:00:00 --output={tmp_path}/run/jobs/1/slurm.log --open-mode=append --requeue "
    assert directives(text) == shlex.split(expected + "--signal=B:USR1@600 --mem=0 --exclusive '--comment=two words'")
    assert "\nmodule load cuda/${CUDA}\n" in text
    subprocess.run(["bash", "-n"], input=text, text=True, check=True)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("time", "seconds"),
    [("20", 1200), ("20:30", 1230), ("1:00:05", 3605), ("2-1", 176400), ("2-1:30", 178200), ("1-0:0:1", 86401)],
)
def test_reads_times_as_slurm_does(time, seconds):
    launch = load_recipe("tiny", [f"launch.time={time}"]).launch
    assert (launch.limit_seconds, launch.warning_seconds) == (seconds, min(seconds // 4, 600))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"launch.time": "12h"}, r"launch\.time is '12h'"),
        ({"launch.time": 5, "launch.warning_minutes": 5}, r"launch\.warning_minutes"),
        ({"launch.options": "mem=0"}, r"launch\.options"),
        ({"launch.options": "--exclusive -c8"}, "one option in each entry"),
        ({"launch.options": "-c many"}, "--cpus-per-task takes a number above 0, not 'many'"),
        ({"launch.options": "--gres=gpu:a:b"}, "--gres takes a number of GPUs"),
        ({"launch.options": "-t12h"}, r"--time in launch\.options is '12h'"),
        ({"launch.options": "-t5", "launch.warning_minutes": 5}, r"launch\.warning_minutes"),
        ({"launch.options": "--signal=B:USR1@600", "launch.time": 5}, "the lead of --signal"),
        ({"launch.options": "--signal=B:USR2@60"}, "would not save on --signal=B:USR2"),
        ({"launch.options": "--gpus-per-task=1"}, "each rank must see all"),
        ({"launch.options": "--gpu-bind closest"}, "each rank must see all"),
        ({"launch.options": "-a 0-3"}, "--array: a run has one job"),
        ({"launch.options": "--test-only"}, "the job's id"),
        ({"launch.options": "[-N3, -G8]"}, "--gpus=8 does not give every node the same"),
        ({"launch.options": "[-N3, -n8]"}, "--ntasks=8 does not give every node the same"),
        ({"launch.options": "[-N3, -n8, --ntasks-per-node=4]"}, "not --nodes times"),
        ({"launch.options": "[-c2, --cpus-per-gpu=2]"}, "cannot go with"),
        ({"launch.options": "--gpus-per-node=2", "launch.nproc": 4}, r"\(4\) is above .* launch\.options"),
        ({"launch.options": "-N3", "train.shard_size": 16}, "the job's 24 ranks"),
        ({"launch.srun_options": "--gpus-per-task=1"}, "each rank must see all"),
        ({"launch.srun_options": "-c8"}, r"--cpus-per-task belongs in launch\.options"),
        ({"launch.srun_options": "image.sqsh"}, r"launch\.srun_options takes one option"),
        ({"launch.wrapper": "apptainer exec 'image"}, r"launch\.wrapper .* No closing quotation"),
        ({"launch.gpus": 2, "launch.nproc": 4}, r"launch\.nproc \(4\) is above launch\.gpus"),
        ({"train.shard_size": 3}, r"train\.shard_size \(3\) must divide the job's 8 ranks"),
        ({"run.name": "one\ntouch oops"}, "line break"),
        ({"data.paths": None}, "names no shards"),
    ],
)
def test_refuses_before_anything_is_queued(shards, tmp_path, fake_slurm, changes, message):
    with pytest.raises(InputError, match=message):
        submit(small_recipe(shards, tmp_path / "run", changes))
    assert not (tmp_path / "run").exists()


def test_says_when_there_is_no_slurm(shards, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match="sbatch is not on the PATH"):
        submit(small_recipe(shards, tmp_path / "run"))


def test_the_job_takes_a_copy_of_the_users_part(shards, tmp_path, fake_slurm):
    file = shutil.copy(Path(__file__).parents[3] / "examples/attention_pooling.py", tmp_path / "mine.py")
    naming = {"model.parts.pooling.file": file, "model.parts.pooling.class_name": "AttentionPooling"}
    recipe, written = small_recipe(shards, tmp_path / "run", naming), file.read_text()
    submit(recipe)
    file.write_text("an edit while the job waits")
    queued = load_recipe(tmp_path / "run/jobs/1/recipe.yaml")
    assert queued == recipe and Path(queued.model.parts["pooling"].file).read_text() == written


def test_the_job_has_its_own_recipe_and_code(shards, tmp_path, fake_slurm, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "3")
    monkeypatch.setenv("SLURM_CPU_BIND", "of the job that submits")
    recipe = small_recipe(shards, tmp_path / AWKWARD, {"run.name": AWKWARD, "launch.setup": "echo ${x:-y} $z"})
    job = tmp_path / AWKWARD / "jobs" / "1"
    assert submit(recipe) == "17"
    assert load_recipe(str(job / "recipe.yaml")) == recipe
    assert "SLURM_CPU_BIND" not in (tmp_path / "environment").read_text()
    find = (
        "import ncp.launch.config, sys; print(*(m.__file__ for n, m in sys.modules.items() if 'ncp.' in n), sep='\\n')"
    )
    files = subprocess.check_output([sys.executable, "-c", find], cwd=job, text=True).splitlines()
    assert len(files) > 5 and all(Path(file).is_relative_to(job) for file in files)

    assert not is_queued(recipe)
    monkeypatch.setenv("ANSWER", f"5 RUNNING /elsewhere/jobs/1/job.sbatch\n9 PENDING {job / 'job.sbatch'}")
    assert is_queued(recipe) and submit(recipe) == "9"


@pytest.fixture
def attempts(shards, tmp_path, fake_slurm):
    """Takes the job through attempts of (ranks' status, step saved, squeue's answer), and tells how each ended."""

    def take(*planned, changes=None):
        run_dir, endings = tmp_path / AWKWARD, []
        submit(small_recipe(shards, run_dir, {"launch.retries": 2, "train.steps": 100} | (changes or {})))
        (tmp_path / "sbatch").unlink()
        for number, (status, step, answer) in enumerate(planned):
            environment = {"STATUS": status, "SAVES": f"step-{step:08d}" if step else "", "ANSWER": answer}
            environment |= {"RUN": run_dir} | ({"SLURM_RESTART_COUNT": number} if number else {})
            result = run_script(run_dir / "jobs/1", **environment)
            assert not result.stderr and not list(tmp_path.rglob("oops"))
            assert not lines(tmp_path / "sbatch") and not lines(tmp_path / "sleeps")
            endings.append("requeue" if (tmp_path / "requeues").exists() else result.returncode)
            (tmp_path / "requeues").unlink(missing_ok=True)
        return endings

    return take


def test_requeues_until_the_last_step(attempts):
    assert attempts((0, 8, RUNNING), (137, 9, RUNNING), (0, 100, RUNNING)) == ["requeue", "requeue", 0]


def test_a_background_process_of_the_set_up_does_not_hold_the_nodes(attempts):
    monitor = "while [ -d /proc/$$ ]; do /bin/sleep 0.1; done >/dev/null 2>&1 &"
    assert attempts((2, None, RUNNING), changes={"launch.setup": monitor}) == [2]


def test_a_job_that_cannot_count_its_attempts_is_not_requeued_for_ever(attempts):
    as_on_a_full_disk = """exec 2>/dev/null; rm "$job/progress"; mkdir "$job/progress" """
    assert attempts((2, 8, RUNNING), changes={"launch.setup": as_on_a_full_disk}) == [2]


def test_stops_at_a_pause(attempts):
    assert attempts((0, 8, RUNNING), changes={"train.stop_at": 8}) == [0]


def test_only_failures_in_a_row_without_a_checkpoint_count(attempts):
    crash, progress, preempted = (1, None, RUNNING), (1, 8, RUNNING), (0, None, "RUNNING 1000 1600 None")
    assert attempts(crash, crash, progress, crash, preempted, crash, crash) == 6 * ["requeue"] + [1]


@pytest.mark.parametrize("status", [2, 127])
def test_bad_input_ends_a_first_attempt_but_may_be_an_outage_later(attempts, status):
    assert attempts((status, None, RUNNING), (status, None, RUNNING)) == [status, "requeue"]


def test_a_set_up_line_that_fails_ends_a_first_attempt_but_may_be_an_outage_later(attempts, tmp_path):
    assert attempts((0, 100, RUNNING), (0, 100, RUNNING), changes={"launch.setup": "(exit 7)"}) == [7, "requeue"]
    assert not (tmp_path / "started").exists()


@pytest.mark.parametrize(
    ("answer", "ending"),
    [
        ("COMPLETING N/A 2000 None", 1),  # scancel
        ("COMPLETING 1000 1005 None", 1),  # scancel in the grace time of a preemption
        ("COMPLETING N/A N/A None", 1),  # scontrol requeue
        ("COMPLETING 1000 1000 Preempted", "requeue"),
        ("COMPLETING N/A 2000 TimeLimit", "requeue"),
    ],
)
def test_a_job_that_slurm_is_ending_is_requeued_unless_it_was_cancelled(attempts, answer, ending):
    assert attempts((0, 8, answer)) == [ending]


@pytest.fixture
def job(shards, tmp_path, fake_slurm, monkeypatch):
    """Submits a run of 100 steps, whose ranks pause at step 8. Returns the job's folder."""
    for name, value in {"RUN": tmp_path / AWKWARD, "STATUS": 0, "SAVES": "step-00000008", "ANSWER": RUNNING}.items():
        monkeypatch.setenv(name, str(value))

    def job(changes=None, check=False):
        submit(small_recipe(shards, tmp_path / AWKWARD, {"train.steps": 100} | (changes or {})), check=check)
        (tmp_path / "sbatch").unlink()
        return tmp_path / AWKWARD / ("checks" if check else "jobs") / "1"

    return job


@pytest.mark.parametrize(
    ("facts", "status", "is_requeued"),
    [
        ({"failure": "the run diverged"}, 2, False),
        ({"failure": None}, 2, True),
        ({"unscored": 100}, 0, True),
        ({"unscored": None}, 0, False),
    ],
)
def test_a_diverged_run_fails_once_and_unscored_benchmarks_are_requeued(job, tmp_path, facts, status, is_requeued):
    folder = job()
    RunFolder(tmp_path / AWKWARD).describe(**facts)
    result = run_script(folder, STATUS=status, SAVES="step-00000008" if status else "step-00000100")
    assert (result.returncode, (tmp_path / "requeues").exists()) == (status, is_requeued), result.stdout


def test_only_its_owner_can_read_a_jobs_secrets(job):
    folder = job({"data.paths": "https://alice:PASSW0RD@host/part.npy?signature=T0KEN"})
    holding = [each for each in folder.glob("*.*") if "PASSW0RD" in each.read_text()]
    assert holding == [folder / "recipe.yaml"] and holding[0].stat().st_mode & 0o077 == 0


def test_where_requeue_is_refused_the_job_submits_its_successor(job, fake_slurm, tmp_path):
    fake_slurm("scontrol", "exit 1")
    folder = job({"launch.setup": "[export MINE=$MINE:more ADDED=1, cd /]", "launch.partition": "gpu"})
    of_the_job = {"SLURM_NTASKS": 8, "SLURMD_NODENAME": "n1", "CUDA_VISIBLE_DEVICES": 3, "SBATCH_PARTITION": "cpu"}
    kept = {"MINE": AWKWARD, "SLURM_CONF": "slurm.conf", "SBATCH_ACCOUNT": "lab"}
    result = run_script(folder, **of_the_job, **kept)
    assert (result.returncode, result.stderr) == (0, "") and "so job 17 goes on" in result.stdout
    expected = ["--parsable", "--dependency=afterany:17", "--begin=now", f"--chdir={tmp_path}", f"{folder}/job.sbatch"]
    assert lines(tmp_path / "sbatch") == expected
    passed_on = variables(tmp_path / "environment")
    assert passed_on.items() >= kept.items()
    assert not passed_on.keys() & {*of_the_job, "SLURM_JOB_ID", "SLURM_TIME_FORMAT", "ADDED", "MASTER_ADDR"}
    assert not lines(tmp_path / "sleeps") and not list(tmp_path.rglob("oops"))


def test_successors_count_attempts_on_and_give_up_in_the_end(job, fake_slurm):
    fake_slurm("scontrol", "exit 1")
    folder = job({"launch.retries": 1})
    logs = [run_script(folder, SLURM_JOB_ID=17 + index, STATUS=status).stdout for index, status in enumerate([0, 2, 2])]
    assert ["goes on" in log for log in logs] == [True, True, False]
    assert "Job 19, attempt 3," in logs[2] and "2 attempt(s) in a row" in logs[2]


def test_a_job_that_can_neither_requeue_nor_submit_fails_soon(job, fake_slurm, tmp_path):
    folder = job()
    for client in "squeue", "scontrol", "sbatch":
        fake_slurm(client, "exit 1")
    result = run_script(folder)
    assert result.returncode == 1 and "submit again to go on from step 8" in result.stdout
    assert sum(map(int, lines(tmp_path / "sleeps"))) == 40


def test_a_short_outage_of_the_controller_is_waited_out(job, fake_slurm, tmp_path):
    folder = job()
    fake_slurm("squeue", '[ -e "$HERE/sleeps" ] && echo COMPLETING N/A 2000 TimeLimit')
    run_script(folder)
    assert lines(tmp_path / "requeues") == ["requeue 17"] and not lines(tmp_path / "sbatch")


@pytest.mark.parametrize("silent", [["squeue"], ["scontrol", "sbatch"]])
def test_sigterm_ends_the_wait_for_slurm(job, fake_slurm, tmp_path, silent):
    folder = job({"launch.setup": "export SCRIPT=$$"})
    for client in silent:
        fake_slurm(client, f'echo {client} >>"$HERE/tries"; exit 1')
    fake_slurm("sleep", 'kill -TERM "$SCRIPT"')
    assert run_script(folder).returncode == 1
    assert lines(tmp_path / "tries") == silent and not lines(tmp_path / "requeues")


def test_sigterm_to_the_script_alone_stops_the_ranks(job, fake_slurm, tmp_path):
    folder = job()
    fake_slurm("scontrol", "exit 1")
    wait = "for _ in $(/usr/bin/seq 900); do /bin/sleep 0.1; done"
    fake_slurm("srun", f"""trap 'touch "$HERE/saved"; exit' USR1; kill -TERM $PPID; {wait}""")
    assert run_script(folder).returncode == 143
    assert (tmp_path / "saved").exists() and lines(tmp_path / "sbatch")


@pytest.mark.parametrize("check", [False, True])
@pytest.mark.parametrize("client", ["srun", "squeue", "scontrol"])
def test_without_slurms_clients_the_script_fails_at_once(job, tmp_path, client, check):
    folder = job(check=check)
    (tmp_path / "bin" / client).unlink()
    result = run_script(folder)
    assert result.returncode == 2 and f"{client} is not on the PATH" in result.stdout
    assert "launch.srun_options" in result.stdout and "launch.wrapper" in result.stdout
    assert not (tmp_path / "started").exists() and not lines(tmp_path / "sleeps")


def test_ranks_run_in_a_container_that_resets_their_folder_and_variables(job, fake_slurm, tmp_path):
    fake_slurm("srun", RUNS_A_RANK)
    fake_slurm("apptainer", 'ls "$3" >"$HERE/image"; shift 3; cd /; exec env -i PATH="$PATH" HERE="$HERE" "$@"')
    fake_slurm("python3", 'echo "$@" >"$HERE/command"; env >"$HERE/rank"')
    (tmp_path / (image := AWKWARD + "{{job}}.sif")).touch()
    changes = {"wrapper": shlex.join(["apptainer", "exec", "--nv", image]), "setup": "python=python3"}
    changes |= {"srun_options": json.dumps([f"--container-name={AWKWARD}", "--mpi pmix", "-l"]), "options": "-c 6"}
    folder = job({f"launch.{key}": value for key, value in changes.items()})
    assert not run_script(folder).stderr and not list(tmp_path.rglob("oops"))
    assert lines(tmp_path / "srun")[-3:] == [f"--container-name={AWKWARD}", "--mpi=pmix", "-l"]
    assert lines(tmp_path / "image") == [image] and lines(tmp_path / "command") == ["-m ncp.launch train recipe.yaml"]
    expected = {"RANK": "3", "LOCAL_RANK": "1", "WORLD_SIZE": "16", "MASTER_PORT": "20017", "OMP_NUM_THREADS": "6"}
    assert variables(tmp_path / "rank").items() >= (expected | {"PWD": str(folder)}).items()


@pytest.mark.parametrize(
    ("options", "cpus"),
    [
        ("-c8", 8),
        ("-c 8", 8),
        ("--cpus-per-task 8", 8),
        ("--cpus-per-t=8", 8),
        ("[-c2, --cpus-per-task=8]", 8),
        ("[--cpus-per-gpu=6, --gres=gpu:4, --ntasks-per-node=2]", 12),
    ],
)
def test_cpus_in_the_options_reach_srun_and_the_threads(job, fake_slurm, tmp_path, options, cpus):
    fake_slurm("srun", 'env >"$HERE/rank"; printf "%s\\n" "$@" >"$HERE/srun"')
    folder = job({"launch.options": options, "launch.cpus_per_rank": 3})
    run_script(folder, SLURM_CPUS_PER_GPU=6)
    assert [each for each in lines(tmp_path / "srun") if each.startswith("--cpus")] == [f"--cpus-per-task={cpus}"]
    seen = variables(tmp_path / "rank")
    assert seen["OMP_NUM_THREADS"] == str(cpus) and "SLURM_CPUS_PER_GPU" not in seen
    assert sum(each.startswith("--cpus") for each in directives((folder / "job.sbatch").read_text())) == 1


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--gpus-per-node=4", "--ntasks-per-node=4 --gpus-per-node=h100:4 --gres="),
        ("--gres=gpu:a100:2,tmp:9G", "--ntasks-per-node=2 --gres=gpu:a100:2,tmp:9G"),
        ("--gres=gpu", "--ntasks-per-node=1 --gres=gpu:h100:1"),
        ("--gres=tmp:9G", "--ntasks-per-node=8 --gres=gpu:h100:8,tmp:9G"),
        ("[--gres=tmp:9G, --gpus-per-node=a:1]", "--gres=tmp:9G --gpus-per-node=a:1"),
        ("-G 6", "--ntasks-per-node=3 --gpus=h100:6 --gpus-per-node=h100:3 --gres="),
        ("-N4", "--nodes=4"),
        ("--nodes=3-4", "--nodes=3-4"),
        ("-n8", "--nodes=2 --ntasks-per-node=4 --gres=gpu:h100:4"),
        ("[-n12, --tasks-per-node=4]", "--nodes=3 --ntasks-per-node=4"),
        ("-t 8", "--time=8 --signal=B:USR1@120"),
        ("--time=UNLIMITED", "--time=UNLIMITED --signal=B:USR1@600"),
        ("--signal=USR1@90", "--signal=USR1@90"),
        ("[-p long, -A lab, -Jname, --gpu-bind=none]", "--partition=long --account=lab --job-name=name"),
    ],
)
def test_options_override_the_rest(options, expected):
    launch = "nodes=2", "gpu_type=h100", "time=20", "partition=gpu", f"options={options}"
    written = directives(submit(load_recipe("tiny", [f"launch.{each}" for each in launch]), dry_run=True))
    for option in expected.split():
        name, value = option.split("=")
        assert [each for each in written if each.startswith(f"{name}=")] == ([option] if value else [])


@pytest.mark.parametrize("check", [False, True])
def test_no_requeue_stands_alone_and_a_check_stays_short(check):
    recipe = load_recipe("tiny", ["launch.options=[--no-requeue, -t 2-00, --time-min=60]"])
    written = [each for each in directives(submit(recipe, True, check)) if "requeue" in each or "--time" in each]
    assert sorted(written) == ["--no-requeue", *(["--time=30"] if check else ["--time-min=60", "--time=2-00"])]


def test_the_plan_counts_the_gpus_of_the_options():
    def plan(*arguments):
        return CliRunner().invoke(app, ["plan", "ncp-1b", "--json", *arguments], catch_exceptions=False).stdout

    assert json.loads(plan("launch.options=[-N4, --gpus-per-node=4]")) == json.loads(plan("--gpus=16", "launch.gpus=4"))


def test_the_log_is_named_where_the_options_put_it(shards, tmp_path, fake_slurm, monkeypatch):
    arguments = overrides(shards, tmp_path / "run", {"run.name": AWKWARD, "launch.options": "-o my logs/%x-%4j.out"})
    log = tmp_path / "my logs" / f"{AWKWARD}-0017.out"
    assert (
        CliRunner().invoke(app, ["submit", "tiny", *arguments]).stdout == f"Submitted job 17. Its log will be {log}\n"
    )
    assert log.parent.is_dir()
    monkeypatch.setenv("ANSWER", f"17 PENDING {tmp_path}/run/jobs/1/job.sbatch")
    assert queued_job(small_recipe(shards, tmp_path / "run")) == ("17", log)


def test_exported_variables_give_way_to_the_recipe_and_fill_its_gaps(job, tmp_path, monkeypatch):
    beaten = "PARTITION TIMELIMIT NO_REQUEUE MEM_PER_NODE MEM_PER_CPU GRES GPUS_PER_NODE CPUS_PER_GPU JOB_NAME OUTPUT "
    beaten += "ERROR SIGNAL CONSTRAINT ARRAY_INX GPUS_PER_TASK GPU_BIND WAIT"
    for name in *beaten.split(), "ACCOUNT", "QOS":
        monkeypatch.setenv(f"SBATCH_{name}", "1")
    job({"launch.partition": "gpu", "launch.time": 60, "launch.options": "[--mem=0, -C ib]"})
    assert {name for name in variables(tmp_path / "environment") if "SBATCH" in name} == {
        "SBATCH_ACCOUNT",
        "SBATCH_QOS",
    }


def test_the_warning_fits_a_time_limit_from_the_environment(job, tmp_path, monkeypatch):
    monkeypatch.setenv("SBATCH_TIMELIMIT", "8")
    assert "--signal=B:USR1@120" in directives((job() / "job.sbatch").read_text())
    assert variables(tmp_path / "environment")["SBATCH_TIMELIMIT"] == "8"


def test_a_resubmitted_run_takes_no_milestones_that_its_bundled_recipe_has_gained(shards, tmp_path, fake_slurm):
    arguments = overrides(
        shards, tmp_path / "run", {"data.tokenizer": None, "train.stop_at": 1, "train.kernels": "torch"}
    )
    train(
        load_recipe(
            "ncp-190m", [*arguments, "checkpoint.milestone_every=null", "checkpoint.milestone_before_decay=false"]
        )
    )
    submit(load_recipe("ncp-190m", [*arguments, "train.stop_at=2"]))
    assert train(load_recipe(tmp_path / "run/jobs/1/recipe.yaml", ["launch.nproc=1"])) == 2
