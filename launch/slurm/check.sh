echo "Job $SLURM_JOB_ID, on $SLURM_JOB_NODELIST at $(date)"
trap '(($?)) && echo "The check failed." || echo "The check passed."; rm -rf "$job/run"' EXIT
trap 'exit 143' TERM

set -e
{{setup}}
has_clients srun squeue scontrol || exit

"${on_ranks[@]}" "$python" -m ncp.launch.slurm.preflight devices recipe.yaml
"${on_ranks[@]}" "$python" -m ncp.launch.slurm.preflight steps recipe.yaml  # ends in a save
"${on_ranks[@]}" "$python" -m ncp.launch.slurm.preflight steps recipe.yaml  # resumes from it
