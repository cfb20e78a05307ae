"""What must agree between nodes, and between Slurm and a launcher. #! marks a flagged line."""

import pytest

BATCH = "#!/bin/bash\n#SBATCH --nodes=4\n"
GPUS = f"{BATCH}#SBATCH --gpus-per-node=8"
C10D = "torchrun --nnodes 4 --rdzv-backend c10d"
JOIN = f"{C10D} --rdzv-endpoint $HEAD"
STATIC = "torchrun --nnodes 4 --node-rank $SLURM_NODEID"
ACCELERATE = "accelerate launch --num_machines 4 --rdzv_backend c10d"

OWN = [
    f"{C10D} --rdzv-endpoint $(hostname):29500 x.py",
    f"{C10D} --rdzv_endpoint=`hostname -I | cut -f1`:29500 x.py",
    f"{C10D} --rdzv-endpoint $SLURMD_NODENAME x.py",
    f"{JOIN}:$((20000 + RANDOM % 1000)) x.py",
    f"{JOIN} --rdzv-id $RANDOM x.py",
    f"{JOIN} --rdzv-id job-$$ x.py",
    f"{JOIN} --rdzv-id $(date +%s) x.py",
    f"{JOIN} --rdzv-id $(uuidgen) x.py",
    f"A=$HOSTNAME; {C10D} --rdzv-endpoint $A x.py",
    f"{JOIN}:$(shuf -i 2000-3000 -n 1) x.py",
    f"{ACCELERATE} --main_process_ip $(hostname -i) x.py",
    f"{ACCELERATE} --main_process_ip $HEAD --main_process_port $RANDOM x.py",
    "MASTER_ADDR=$(hostname) python x.py",
]


@pytest.mark.parametrize("command", OWN)
def test_a_value_is_a_nodes_own_only_if_the_node_works_it_out(marked_lines_are_flagged, command):
    marked_lines_are_flagged(f"{BATCH}srun bash -c '{command}' #!")
    marked_lines_are_flagged(f'{BATCH}srun bash -c "{command}"')


SCRIPTS = {
    "exported before srun": f"{BATCH}export A=$(hostname) B=$RANDOM\n"
    f"srun bash -c '{STATIC} --master-addr $A --master-port $B x.py'",
    "static": f"{BATCH}srun bash -c '{STATIC} --master-addr $(hostname) x.py' #!",
    "a port for each node": f"{BATCH}srun bash -c '\nP=$((29500 + SLURM_PROCID)) #!\n"
    f"{STATIC} --master-addr $H --master-port $P x.py' #!",
    "a port from the job": f"{BATCH}srun bash -c '{JOIN}:$((2000 + SLURM_JOB_ID % 99)) x.py'",
    "a written script": f"{BATCH}cat > n.sh <<END\n{JOIN} --rdzv-id $RANDOM x.py\nEND\nsrun n.sh",
    "a quoted one": f"{BATCH}cat > n.sh <<'END'\n{JOIN} --rdzv-id $RANDOM x.py #!\nEND\nsrun n.sh",
    "a derived name": f"{BATCH}srun bash -c '{C10D} --rdzv-endpoint $(hostname | sed s/9/0/) x'",
    "its own address": f"{BATCH}srun bash -c '{JOIN} --local-addr $(hostname) x.py'",
    "an unused address": f"{BATCH}srun bash -c '{JOIN} --master-addr $(hostname) x.py'",
    "a fallback": f"{BATCH}srun bash -c '{C10D} --rdzv-endpoint ${{HEAD:-$(hostname)}} x.py'",
    "the first node's branch": f"{BATCH}srun bash -c 'if [ $SLURM_NODEID = 0 ]; then\n"
    f"{C10D} --rdzv-endpoint $(hostname) x.py; else {JOIN} x.py; fi'",
    "one node": "#SBATCH -N1\nsrun bash -c 'torchrun --nnodes 1 --rdzv-id $RANDOM x.py'",
    "a job on each node": f"{BATCH}srun bash -c 'torchrun --standalone --rdzv-id $RANDOM x.py'",
    "by hand on each node": "torchrun --nnodes 2 --node-rank $1 --master-addr $(hostname) x.py #!",
    "by hand on the first": "torchrun --nnodes 2 --node-rank 0 --master-addr $(hostname) x.py",
    "over ssh": 'ssh $N "torchrun --nnodes 2 --node-rank 1 --master-addr $(hostname) x.py"',
    "deepspeed from one node": "deepspeed --num_nodes 2 --master_addr $(hostname) x.py",
    "a rank too high": "torchrun --nnodes 2 --node-rank 2 --master-addr $H x.py #!",
    "the last rank": "torchrun --nnodes 2 --node-rank 1 --master-addr $H x.py",
    "no --nnodes": f"{BATCH}srun torchrun --rdzv-backend c10d --rdzv-endpoint $H x.py #!",
    "tasks in all": f"{BATCH}#SBATCH --ntasks=32 #!\nsrun {JOIN} --nproc-per-node 8 x.py #!",
    "a task for each node": f"{BATCH}#SBATCH --ntasks=4\nsrun {JOIN} --nproc-per-node 8 x.py",
    "a step of its own": f"{BATCH}#SBATCH -n 32\nsrun --ntasks-per-node 1 {JOIN} --nproc 8 x.py",
    "too few tasks": f"{BATCH}#SBATCH --ntasks=1 #!\nsrun {JOIN} x.py #!",
    "tasks that do not fit": "#SBATCH -N2 #!\n#SBATCH -n 32 --ntasks-per-node 8 #!\nsrun python x",
    "tasks that fit": "#SBATCH -N2\n#SBATCH -n 16 --ntasks-per-node 8\nsrun python x",
    "two launchers on each node": "#SBATCH -N2 --ntasks-per-node 2 --gpus-per-task 4\n"
    f"srun {JOIN} --nproc-per-node 4 x.py",
    "GPUs of a task": f"{BATCH}#SBATCH --gpus-per-task 4 #!\nsrun {JOIN} --nproc 8 x.py #!",
    "GPUs in all": f"{BATCH}#SBATCH --gpus h100:8 #!\nsrun {JOIN} --nproc 8 x.py #!",
    "enough in all": f"{BATCH}#SBATCH --gpus h100:32\nsrun {JOIN} --nproc 8 x.py",
    "fewer ranks than GPUs": f"{GPUS}\nsrun {JOIN} --nproc-per-node 4 x.py",
    "accelerate for one node": f"{GPUS} #!\nsrun {ACCELERATE} --num_processes 8 x.py #!",
    "accelerate for all": f"{GPUS}\nsrun {ACCELERATE} --num_processes $((SLURM_NNODES * 8)) x.py",
    "accelerate for more": f"{GPUS} #!\nsrun {ACCELERATE} --num_processes 64 x.py #!",
    "accelerate for each GPU": f"{BATCH}#SBATCH --ntasks-per-node 8 #!\n"
    f"srun {ACCELERATE} --num_processes 32 x.py #!",
    "accelerate's own GPUs": "accelerate launch --gpu_ids 0,1 --num_processes 4 x.py #!",
    "accelerate on the CPU": "CUDA_VISIBLE_DEVICES=0 accelerate launch --cpu --num_processes 4 x",
    "one machine rank": f"{BATCH}srun accelerate launch --num_machines 4 --machine_rank 0 x.py #!",
    "accelerate without srun": f"{BATCH}{ACCELERATE} --multi_gpu x.py #!",
    "accelerate through deepspeed": f"{BATCH}{ACCELERATE} --use_deepspeed x.py",
    "deepspeed on each node": f"{BATCH}srun deepspeed --num_nodes 4 x.py #!",
    "deepspeed without ssh": f"{BATCH}srun deepspeed --num_nodes 4 --no_ssh --node_rank $R x.py",
    "deepspeed for more": "#SBATCH --gres gpu:4 #!\ndeepspeed --num_gpus 8 x.py #!",
    "deepspeed's slots": "#SBATCH --gres gpu:2 #!\ndeepspeed --include localhost:0,1,2 x.py #!",
    "deepspeed picks its GPUs": "CUDA_VISIBLE_DEVICES=0 deepspeed --num_gpus 8 x.py",
    "WORLD_SIZE": f"{BATCH}#SBATCH --ntasks-per-node 8\n#SBATCH -n 32 #!\n"
    "export WORLD_SIZE=8 #!\nsrun python x.py",
    "WORLD_SIZE from Slurm": f"{BATCH}#SBATCH --ntasks-per-node 8\n"
    "export WORLD_SIZE=$SLURM_NTASKS\nsrun python x.py",
    "a program that spawns": f"{BATCH}#SBATCH -n 4\nexport WORLD_SIZE=32\nsrun python x.py",
    "ranks without a GPU": f"{GPUS} --ntasks-per-node 16 #!\nMASTER_ADDR=$H srun python x.py",
    "tasks that are not ranks": f"{GPUS} --ntasks-per-node 16\nsrun python x.py",
}


@pytest.mark.parametrize("script", SCRIPTS.values(), ids=SCRIPTS)
def test_lines(marked_lines_are_flagged, script):
    marked_lines_are_flagged(script)


def test_accelerates_config_is_held_against_slurm(lint, tmp_path):
    (tmp_path / "a.yaml").write_text("num_machines: 2\nrdzv_backend: c10d\nnum_processes: 16\n")
    [finding] = lint(f"{GPUS}\nsrun accelerate launch --config_file a.yaml x.py").findings
    assert finding.summary == "the launcher expects 2 nodes, but the job has 4"
    assert [(site.file, site.line) for site in finding.sites] == [("a.yaml", 1), ("job.sh", 2)]


@pytest.mark.parametrize(
    ("value", "severity"), [("$RANDOM", "error"), ("$(date +%s)", "warning"), ("$$", "warning")]
)
def test_values_that_may_agree_by_chance_are_no_error(lint, value, severity):
    [finding] = lint(f"{BATCH}srun bash -c '{JOIN} --rdzv-id {value} x.py'").findings
    assert finding.severity == severity


@pytest.mark.parametrize(
    "config",
    [
        "num_machines: 2\nmachine_rank: 1\nmain_process_ip: localhost #!",
        "num_machines: 2\nmachine_rank: 0\nmain_process_ip: localhost",
        "num_machines: 2 #!\nmachine_rank: 2 #!",
        "distributed_type: MULTI_GPU\ngpu_ids: 0,1 #!\nnum_processes: 4 #!",
        "distributed_type: 'NO'\ngpu_ids: '0'\nnum_processes: 4",
    ],
)
def test_accelerates_config_alone(marked_lines_are_flagged, config):
    marked_lines_are_flagged(config, "a.yaml")
