#!/bin/bash
#SBATCH --job-name=a_b_touch_oops_j_1
#SBATCH --account=lab-7
#SBATCH --partition=gpu
#SBATCH --time=1-06:30:00
#SBATCH --nodes=2
#SBATCH --ntasks=5
#SBATCH --ntasks-per-node=3
#SBATCH --cpus-per-task=16
#SBATCH --gpus-per-node=3
#SBATCH --output=RUN/logs/job.log
#SBATCH --open-mode=append
#SBATCH --signal=B:USR2@120
#SBATCH --requeue
#SBATCH --comment='two words'
#SBATCH --exclusive

# The warning before the time limit is for the supervisor, and would kill this shell.
trap '' USR2
# Left over from the submitting shell, it would send the ranks to the wrong node.
unset MASTER_ADDR

# A batch shell reads no profile, which is where `module` is defined. Some profiles reset PATH.
# shellcheck source=/dev/null
if ! command -v module >/dev/null; then
  submitted_path=$PATH
  if [[ -r ${MODULESHOME:-}/init/bash ]]; then . "$MODULESHOME/init/bash"; else . /etc/profile; fi
  PATH=$submitted_path:$PATH
fi

set -eo pipefail
trap 'echo "The job could not be set up. This failed: $(sed -n "${LINENO}p" "${BASH_SOURCE[0]}")" >&2' ERR
module load python

export NCCL_SOCKET_IFNAME=ib0
export NOTE='$(touch oops)'

# The supervisor starts the ranks. It replaces this shell, so that Slurm's signals reach it.
cd RUN || exit 1
exec PYTHON -m hpcpar.launch.supervisor RUN
