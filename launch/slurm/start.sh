first_environment=$(export -p) first_folder=$PWD
job={{job}}
python={{python}}
export OMP_NUM_THREADS={{cpus}} MASTER_ADDR=$(hostname)
export MASTER_PORT=$((20000 + (SLURM_JOB_ID + 997 * SLURM_RESTART_COUNT) % 10000))
unset SLURM_CPUS_PER_GPU  # srun takes it for a rival of --cpus-per-task

# One rank, with the variables that torchrun would set. A container may reset them and the working directory, so both
# are set inside it. Python then finds the code in the job's folder first: a copy from the time of submission.
rank() {
    exec {{wrapper}} env -u PYTHONSAFEPATH RANK="$SLURM_PROCID" LOCAL_RANK="$SLURM_LOCALID" WORLD_SIZE="$SLURM_NTASKS" \
        MASTER_ADDR="$MASTER_ADDR" MASTER_PORT="$MASTER_PORT" OMP_NUM_THREADS="$OMP_NUM_THREADS" \
        bash -c 'cd "$0" || exit 2; exec "$@"' "$@"
}

# A task for each rank. When one ends, the rest get a minute.
on_ranks=(
    srun --export=ALL --cpus-per-task={{cpus}} --kill-on-bad-exit=0 --wait=60 {{srun_options}}
    bash -c "$(declare -f rank)"'; rank "$@"' rank "$job"
)

has_clients() {
    for client; do
        command -v "$client" >/dev/null && continue
        echo "error: $client is not on the PATH of the job's script. Run the script outside any container," \
            "and put the ranks into one with launch.srun_options (pyxis) or launch.wrapper (Apptainer)."
        return 2
    done
}
