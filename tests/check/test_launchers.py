"""The scheduler against the launcher. A line that ends in #! must be flagged."""

import pytest

BATCH = "#!/bin/bash\n#SBATCH --nodes=4\n"
FLAGGED_BATCH = "#!/bin/bash\n#SBATCH --nodes=4 #!\n"
C10D = "--rdzv-backend c10d --rdzv-endpoint $HEAD:29500"

SCRIPTS = {
    "sound": f"{BATCH}srun torchrun --nnodes 4 {C10D} x.py --nnodes 9",
    "too many": f"{FLAGGED_BATCH}srun torchrun {C10D} \\\n --nnodes=8 x.py #!",
    "too few": f"{FLAGGED_BATCH}N=2 #!\nsrun torchrun {C10D} --nnodes $N x.py #!",
    "elastic": f"{BATCH}srun torchrun --nnodes 2:8 {C10D} x.py",
    "smaller step": f"{BATCH}srun -N2 torchrun --nnodes 2 {C10D} x.py",
    "a default count": f"{BATCH}srun torchrun --nnodes ${{N:-1}} {C10D} x.py",
    "accelerate": f"{FLAGGED_BATCH}srun accelerate launch --num_machines 2 x.py #!",
    "one step for each node": f"{BATCH}i=0\nfor n in $NODES; do\n"
    "srun -N1 -w $n torchrun --nnodes 4 --node-rank $i --master-addr $H x.py &\ni=$((i+1))\ndone",
    "no srun": f"{BATCH}torchrun --nnodes 4 {C10D} x.py #!",
    "loopback": f"{BATCH}export MASTER_ADDR=localhost #!\n"
    "srun torchrun --nnodes $SLURM_NNODES --rdzv-backend c10d \\\n"
    " --rdzv-endpoint $MASTER_ADDR:$PORT x.py #!",
    "loopback without torchrun": f"{BATCH}export MASTER_ADDR=127.0.0.1 #!\nsrun python x.py",
    "loopback by hand": "torchrun --nnodes 2 --node-rank $1 --master_addr=localhost x.py #!",
    "loopback on the master": "torchrun --nnodes 2 --node-rank 0 --master-addr localhost x.py",
    "loopback on one node": "torchrun --nnodes 1 --master-addr localhost x.py",
    "loopback by default": "torchrun --nnodes 2 --master-addr ${MASTER_ADDR:-localhost} x.py",
    "no master": f"{BATCH}srun bash -c 'torchrun --nnodes 4 --node-rank $SLURM_NODEID x.py' #!",
    "standalone": "torchrun --standalone --nnodes 2 x.py #!",
    "expanded once": f"{BATCH}srun torchrun --nnodes 4 --master-addr $H \\\n"
    " --node_rank=$SLURM_NODEID x.py #!",
    "expanded in double quotes": f"{BATCH}R=$SLURM_PROCID #!\n"
    'srun bash -c "torchrun --nnodes 4 --master-addr $H --node-rank $R x.py" #!',
    "expanded on each node": f"{BATCH}"
    "srun bash -c 'torchrun --nnodes 4 --master-addr $H --node-rank $SLURM_NODEID x.py'",
    "escaped": f'{BATCH}CMD="torchrun --nnodes 4 --master-addr $H --node-rank \\$SLURM_NODEID x"\n'
    'srun bash -c "$CMD"',
    "c10d ignores the rank": f"{BATCH}srun torchrun --nnodes 4 {C10D} --node-rank $SLURM_NODEID x",
    "run by srun": "torchrun --nnodes 4 --master-addr $H --node-rank $SLURM_NODEID x.py",
    "one rank for all": f"{BATCH}srun torchrun --nnodes 4 --master-addr $H --node-rank 0 x.py #!",
    "RANK expanded once": f"{BATCH}export RANK=$SLURM_PROCID #!\nsrun python x.py",
    "launcher for each GPU": f"{BATCH}#SBATCH --ntasks-per-node=8 #!\n"
    f"srun torchrun --nnodes 4 --nproc-per-node 8 {C10D} x.py #!",
    "srun narrows the tasks": f"{BATCH}#SBATCH --ntasks-per-node=8\n"
    f"srun --ntasks-per-node=1 torchrun --nnodes 4 --nproc-per-node 8 {C10D} x.py",
    "a module's own option": f"{BATCH}srun torchrun --nnodes 4 {C10D} -m train --nnodes 9",
    "an unknown script's own option": f"{BATCH}srun torchrun --nnodes 4 {C10D} $1 --nnodes 9",
    "after unknown options": f"{FLAGGED_BATCH}srun torchrun $ARGS --nnodes 9 x.py #!",
    "abbreviated": f"{FLAGGED_BATCH}srun torchrun {C10D} --nnode 9 x.py #!",
    "torchrun as a value": f"{BATCH}srun python x.py --launcher torchrun --nnodes 9",
    "deepspeed as a value": f"{BATCH}srun python x.py --strategy deepspeed --num_nodes 9",
    "the script of deepspeed": f"{BATCH}srun deepspeed x.py --num_nodes 9",
    "the module of accelerate": f"{BATCH}srun accelerate launch -m train --num_machines 9",
    "accelerate as a module": f"{FLAGGED_BATCH}srun python -m accelerate --num_machines 9 x.py #!",
    "too few GPUs": "#SBATCH --gres=gpu:a100:4 #!\ntorchrun --nproc-per-node 8 x.py #!",
    "too few visible": "export CUDA_VISIBLE_DEVICES=0,1 #!\ntorchrun --nproc_per_node=4 x.py #!",
}


@pytest.mark.parametrize("script", SCRIPTS.values(), ids=SCRIPTS)
def test_lines(marked_lines_are_flagged, script):
    marked_lines_are_flagged(script)
