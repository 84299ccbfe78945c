checkpoints={{checkpoints}}
last_step={{last_step}}
retries={{retries}}

saved_step() {
    local name=$(ls "$checkpoints" 2>/dev/null | grep -Ex 'step-[0-9]+' | sort | tail -n 1)
    echo $((10#0${name#step-}))
}

# Succeeds if run.json gives this key a value other than null.
run_has() {
    grep -Eqs "^ \"$1\": [^n]" "${checkpoints%/*}/run.json"
}

leave() {
    trap '' TERM  # Slurm kills the job if the ranks take too long to save
    if [[ $ranks ]]; then
        [[ $state == COMPLETING ]] || kill -USR1 $ranks 2>/dev/null  # or nothing may have told them to stop
        wait $ranks
    fi
    exit "$1"
}

give_up() {
    echo "Not requeued: $1."
    leave $((status ? status : 1))
}

# Sets `answer` to a command's output. Slurm's controller may be restarting, so it gets several tries.
# SIGTERM ends those, but not the one under way: a requeue itself sends it.
with_retries() {
    local before=$terminated
    for try in 1 2 3 4 5; do
        answer=$(trap '' TERM; "$@") && return 0  # in a trap, a bare return gives the status from before it
        ((try < 5)) && sleep 5 && ((terminated == before)) || return 1
    done
}

# Runs an sbatch command as this job's own was run, without what Slurm and the setup lines have added since.
as_first_submitted() {
    cd "$first_folder"
    set -- "$first_environment" "$@"
    unset $(compgen -e) 2>/dev/null
    eval "$1" 2>/dev/null
    unset $(compgen -e | grep -E '^SLURMD?_' | grep -Ev '^SLURM_(CONF|CLUSTERS|JWT)')
    unset CUDA_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES GPU_DEVICE_ORDINAL
    unset {{overruled}}
    "${@:2}"
}

ask_squeue() {
    squeue -h --states=all --jobs="$SLURM_JOB_ID" --Format=State,PreemptTime,EndTime,Reason
}

requeue() {
    scontrol requeue "$SLURM_JOB_ID" && return 0
    local options=(--parsable --dependency="afterany:$SLURM_JOB_ID" --begin=now --chdir="$first_folder")
    [[ $reason != JobHeld* ]] || options+=(--hold)
    successor=$(as_first_submitted "$(command -v sbatch || echo sbatch)" "${options[@]}" "$job/{{script}}") &&
        echo "Slurm did not requeue this job, so job ${successor%%;*} goes on with the run."
}

# Runs however the attempt ends. The ranks may still be saving, and Slurm may not wait for them, so this does not.
end_attempt() {
    status=$?
    set +eu
    trap '' USR1
    trap '((++terminated))' TERM
    step=$(saved_step)
    ((status == 0 && step >= last_step)) && ! run_has unscored && exit 0
    ((status == 2)) && run_has failure && give_up "the run diverged, and another attempt would repeat that"

    export SLURM_TIME_FORMAT=%s
    unset "${!SQUEUE_@}"
    if ! with_retries ask_squeue; then
        ((!terminated)) || give_up "the job was told to end, and squeue does not say why"
        answer=RUNNING  # a job that is cancelled gets SIGTERM
    fi
    read -r state preempted ended reason <<<"$answer"
    # A job that ended at the moment of its preemption was cancelled by Slurm, not by you.
    [[ $state == RUNNING || $reason == TimeLimit || ($preempted == [0-9]* && $preempted == "$ended") ]] ||
        give_up "the job was cancelled, or Slurm requeues it itself"

    if ((step > known_step)); then
        known_step=$step fruitless=0
    elif [[ $preempted != [0-9]* ]]; then
        # 2 is bad input, and 127 a command that does not exist.
        [[ $attempt != 1 || ($ranks && $status != 2 && $status != 127) ]] ||
            give_up "mend the error above, and submit again"
        ((++fruitless <= retries)) || give_up "$fruitless attempt(s) in a row ended without a new checkpoint"
    fi
    echo "$known_step $fruitless $attempt" >"$job/progress" || give_up "the job's folder cannot be written"
    echo "Requeuing at step $step; the attempt ended with status $status."
    with_retries requeue || give_up "Slurm took neither a requeue nor a new job; submit again to go on from step $step"
    [[ -z $answer ]] || echo "$answer"
    leave $status
}

[[ -s $job/progress ]] || echo "$(saved_step) 0 0" >"$job/progress"
read -r known_step fruitless attempt <"$job/progress"
attempt=$((1 + (attempt > SLURM_RESTART_COUNT ? attempt : SLURM_RESTART_COUNT)))
echo "Job $SLURM_JOB_ID, attempt $attempt, on $SLURM_JOB_NODELIST at $(date)"
ranks= terminated=0
trap end_attempt EXIT
trap 'terminated=1; exit 143' TERM
trap '[[ -z $ranks ]] || kill -USR1 $ranks 2>/dev/null' USR1  # the ranks then save one step and exit with 0

set -e
{{setup}}
set +e
has_clients srun squeue scontrol || { trap - EXIT; exit 2; }

"${on_ranks[@]}" "$python" -m ncp.launch train recipe.yaml &
ranks=$!
while kill -0 $ranks 2>/dev/null; do wait $ranks; done  # a signal ends a wait early
wait $ranks
