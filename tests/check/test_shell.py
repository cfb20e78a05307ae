"""What a shell script passes to its job. A line that ends in #! must be flagged."""

import os
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from commsan import InputError
from commsan.readers.scripts.reader import read_script

SCRIPTS = {
    "override": "export NCCL_IB_TIMEOUT=99\nexport NCCL_IB_TIMEOUT=22\ntorchrun x.py",
    "bad override": "export NCCL_IB_TIMEOUT=22\nNCCL_IB_TIMEOUT=99 #!\ntorchrun x.py",
    "unset": "export NCCL_IB_TIMEOUT=99\nunset NCCL_IB_TIMEOUT\ntorchrun x.py",
    "unexport": "export NCCL_IB_TIMEOUT=99\nexport -n NCCL_IB_TIMEOUT\ntorchrun x.py",
    "after the launch": "python x.py\nexport NCCL_IB_TIMEOUT=99",
    "before an unknown launcher": "python prepare.py\nexport NCCL_IB_TIMEOUT=99 #!\nlaunch it",
    "only for preparation": "export NCCL_IB_TIMEOUT=99\npip show vllm\npython prepare.py\n"
    "export NCCL_IB_TIMEOUT=22\ntorchrun x.py",
    "not exported": "NCCL_IB_TIMEOUT=99\ntorchrun x.py",
    "exported later": "NCCL_IB_TIMEOUT=99 #!\nexport NCCL_IB_TIMEOUT\ntorchrun x.py",
    "allexport": "set -a\nNCCL_IB_TIMEOUT=99 #!\nset +a\ntorchrun x.py",
    "declare": "declare -x NCCL_IB_TIMEOUT=99 #!\ntorchrun x.py",
    "through a variable": 'T=99 #!\nexport NCCL_IB_TIMEOUT="$T" #!\ntorchrun x.py',
    "arithmetic": "export NCCL_BUFFSIZE=$((4 * 1024 * 1024))\nexport NCCL_IB_TIMEOUT=$((8*8)) #!",
    "unknown": "export NCCL_IB_TIMEOUT=$(cat t) NCCL_ALGO=$1 NCCL_BUFFSIZE=${SIZE}0\ntorchrun x.py",
    "default": "export NCCL_IB_TIMEOUT=${NCCL_IB_TIMEOUT:-99} #!\ntorchrun x.py",
    "unused default": "T=22\nexport NCCL_IB_TIMEOUT=${T:-99}\ntorchrun x.py",
    "assigning default": ': "${T:=99}" #!\nexport NCCL_IB_TIMEOUT=$T #!',
    "empty default": "export TORCH_NCCL_BLOCKING_WAIT=${TORCH_NCCL_BLOCKING_WAIT:-}",
    "only mentioned": '# export NCCL_IB_TIMEOUT=99\necho "export NCCL_IB_TIMEOUT=99"\n'
    "cat <<EOF\nexport NCCL_IB_TIMEOUT=99\nEOF\ntorchrun x.py",
    "subshell": "(export NCCL_IB_TIMEOUT=99)\ntorchrun x.py",
    "dead branch": 'D=0\nif [ "$D" = 1 ]; then\nexport NCCL_IB_TIMEOUT=99\nfi\ntorchrun x.py',
    "open branch": 'if [ -n "$D" ]; then\nexport NCCL_IB_TIMEOUT=99 #!\nfi\ntorchrun x.py',
    "branches do not mix": 'if [ "$D" ]; then\nexport TORCH_NCCL_BLOCKING_WAIT=1\nelse\n'
    "export TORCH_NCCL_DUMP_ON_TIMEOUT=1\nfi\ntorchrun x.py",
    "early exit": '[ -f x ] || exit 1\nif [ -z "$1" ]; then exit 1; fi\n'
    "export NCCL_IB_TIMEOUT=99 #!\ntorchrun x.py",
    "case": "N=b\ncase $N in\na) export NCCL_IB_TIMEOUT=98;;\nb|c) export NCCL_IB_TIMEOUT=99;; #!\n"
    "*) export NCCL_IB_TIMEOUT=97;;\nesac\ntorchrun x.py",
    "loop": "for t in 22 99; do #!\nNCCL_IB_TIMEOUT=$t torchrun x.py #!\ndone",
    "function": "go() {\nNCCL_IB_TIMEOUT=$1 torchrun x.py #!\n}\ngo 99 #!",
    "function never called": "debug() {\nexport NCCL_IB_TIMEOUT=99\n}\ntorchrun x.py",
    "env": "export NCCL_ALGO=x\nenv -u ALL -u NCCL_ALGO \\\n NCCL_IB_TIMEOUT=99 python x.py #!",
    "wrappers": "nohup nsys profile --force-overwrite true timeout 9 \\\n"
    " env NCCL_IB_TIMEOUT=99 python x.py > log 2>&1 & #!",
    "nested": "srun bash -c '\nexport NCCL_DEBUG=INFO\nbash -c \"\n"
    "export NCCL_IB_TIMEOUT=99 #!\ntorchrun x.py\"'",
    "nested override": "export NCCL_IB_TIMEOUT=99\n"
    "srun bash -c 'unset NCCL_IB_TIMEOUT; python x.py'",
    "command in a string": 'CMD="NCCL_DEBUG=INFO \\\n NCCL_IB_TIMEOUT=99 \\ #!\n'
    ' torchrun x.py"\neval $CMD',
    "here-document": "srun bash <<EOF\nexport NCCL_IB_TIMEOUT=99 #!\ntorchrun x.py\nEOF",
    "written script": "cat > in.sh <<'EOF'\nexport NCCL_IB_TIMEOUT=99 #!\ntorchrun x.py\nEOF\n"
    "srun bash in.sh",
    "srun export": "srun --export=ALL,NCCL_DEBUG=INFO,NCCL_IB_TIMEOUT=99 python x.py #!",
    "srun export none": "export NCCL_IB_TIMEOUT=99\nsrun --export=NONE python x.py",
    "sbatch export": "#!/bin/bash\n#SBATCH --export=ALL,NCCL_IB_TIMEOUT=99 #!\nsrun python x.py",
    "mpirun": "mpirun -np 16 --mca plm_rsh_agent ssh \\\n -x NCCL_DEBUG=INFO -x PATH \\\n"
    " -x NCCL_IB_TIMEOUT=99 \\ #!\n ./all_reduce_perf -b 8",
    "hydra": "mpiexec -genv NCCL_IB_TIMEOUT 99 python x.py #!",
    "docker": "export NCCL_ALGO=x\nexport NCCL_PROTO=x #!\ndocker run --rm -it --ipc=host \\\n"
    " -e NCCL_PROTO \\\n --env=NCCL_IB_TIMEOUT=99 \\ #!\n image python x.py -e NCCL_DEBUG=x",
    "docker array": "A=(\n-e NCCL_DEBUG=INFO\n-e NCCL_IB_TIMEOUT=99 #!\n)\nA+=(--rm)\n"
    'docker run "${A[@]}" "$IMAGE"',
    "docker unknown options": "docker run $OPTS --gpus all -e NCCL_IB_TIMEOUT=99 image #!",
    "docker shm": "docker run --gpus all \\\n --shm-size=64m \\ #!\n image python x.py",
    "docker default shm": "docker run --gpus all image torchrun --nproc-per-node 8 x.py #!",
    "docker enough shm": "docker run --gpus all --shm-size 1g image torchrun --nproc-per-node 8 x",
    "docker memlock": "docker run --ulimit memlock=65536 image python x.py #!",
    "apptainer": "export APPTAINERENV_NCCL_IB_TIMEOUT=99 #!\nexport NCCL_ALGO=x\n"
    "apptainer exec --nv --cleanenv --env A=1,NCCL_DEBUG_SUBSYS=INIT,NET a.sif python x.py",
    "placeholder": "DATA=<path to data>\nexport NCCL_IB_TIMEOUT=99 #!\ntorchrun x.py $DATA",
    "last line continues": "export NCCL_IB_TIMEOUT=99 #!\ntorchrun x.py \\\n",
    "hard for tree-sitter": ': "${A:?no (a) given}"\nA="${A:-x;y}"\necho``\n'
    "export NCCL_IB_TIMEOUT=99 #!",
    "continued onto nothing": "python a.py \\\n\nNCCL_IB_TIMEOUT=99 python b.py \\ #!\n# --x\n"
    "NCCL_IB_TIMEOUT=98 python c.py #!",
    "settings alone": 'eval "$(conda shell.bash hook)"\nexport NCCL_IB_TIMEOUT=99 #!',
    "two assignments": "A=1 T=99 #!\nexport NCCL_IB_TIMEOUT=$T #!",
    "unknown file": 'cat > "$F" <<EOF\n}\nEOF\n"$PROGRAM"',
    "entry point": 'NCCL_DEBUG=INFO python a.py\nexport NCCL_IB_TIMEOUT=99 #!\nexec "$@"',
}


@pytest.mark.parametrize("script", SCRIPTS.values(), ids=SCRIPTS)
def test_lines(marked_lines_are_flagged, script):
    assert not marked_lines_are_flagged(script).gaps


@pytest.mark.parametrize(
    "broken",
    [
        "if [ -d x ]; then",
        'echo "starting',
        "echo 'starting",
        "fi",
        "for i in 1 2; do",
        "A=(a b",
        "x=$(hostname",
        "echo a ) b",
        "echo a | | b",
    ],
)
def test_a_syntax_error_is_named_and_the_rest_is_checked(marked_lines_are_flagged, broken):
    script = (
        f'#!/bin/bash\nexport NCCL_IB_RETRY_CNT=16 #!\necho "ok"\n{broken} #!\n'
        'export NCCL_IB_TIMEOUT=99 #!\ntorchrun "x.py"\n'
    )
    summaries = [finding.summary for finding in marked_lines_are_flagged(script).findings]
    assert any(summary.startswith("syntax error on line 4") for summary in summaries)


def test_what_only_tree_sitter_refuses_is_no_syntax_error(marked_lines_are_flagged):
    marked_lines_are_flagged(
        "if python - <<'PY' 2>&1 | tee x; then\nfor i in x:\nPY\necho\nfi\nexport NCCL_ALGO=x #!"
    )


@pytest.mark.parametrize("path", ["env.sh", "./env.sh", '"$(dirname "$0")/env.sh"', "$HERE/env.sh"])
def test_a_sourced_file_keeps_its_own_lines(lint, tmp_path, path):
    (tmp_path / "env.sh").write_text("\nexport NCCL_IB_TIMEOUT=99\n")
    (finding,) = lint(f"source {path}\ntorchrun x.py").findings
    assert [(site.file, site.line) for site in finding.sites] == [("env.sh", 2)]


def test_a_missing_sourced_file_is_a_gap_and_may_set_anything(lint):
    report = lint("source site.sh\ntorchrun pretrain_gpt.py --tensor-model-parallel-size 2")
    assert not report.findings
    assert [gap.summary for gap in report.gaps] == ["line 1 sources a file that could not be read"]


def test_nothing_is_run(lint, tmp_path):
    lint("touch a\nexport X=$(touch b)\n`touch c`\nset +n\neval touch d\nbash -c 'touch e'\nif x")
    assert os.listdir(tmp_path) == ["job.sh"]


@pytest.mark.parametrize(
    "script",
    [
        "source job.sh\nsource job.sh\nsource job.sh\nsource job.sh\nsource job.sh",
        "f() { f; f; f; f; f; f; f; f; }\nf",
        "A=x\n" + "A=$A$A\n" * 60,
        "A=(x)\n" + 'A=("${A[@]}" "${A[@]}")\n' * 60,
        "echo " + "$(" * 1000 + ")" * 1000,
        "{ " * 600 + "x" + "; }" * 600,
    ],
    ids=range(6),
)
def test_a_script_without_end_still_gives_what_came_first(lint, script):
    assert lint(f"export NCCL_IB_TIMEOUT=99\n{script}").findings[0].sites[0].line == 1


PIECES = ["a", "1", "$A", "${B}", '"$A"', '"x $B y"', "'$A'", "${E:-d}", "${A:+p}", "\\$", '"\\$A"']
PIECES += ['""', "$((N*2))", '"${L[@]}"', "${L[1]}", '" "', '"a\\"b"', "-", "=", '"$A $B"']
PIECES += [
    "/",
    ".",
    "%p",
    ":",
    ",",
    "^",
    "$N",
    "\\\\",
    '"\\\\$A"',
    "${E:-$A}",
    '${E:-"a b"}',
    "\\\n",
]


@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(st.lists(st.sampled_from(PIECES), min_size=1, max_size=4).map("".join))
def test_a_value_is_what_bash_makes_it_or_unknown(tmp_path_factory, value):
    script = f"A=one; B='t w o'; E=; N=4; L=(p q)\nexport V={value}\n"
    path = tmp_path_factory.getbasetemp() / "value.sh"
    path.write_text(script)
    real = subprocess.run(["bash", "-c", script + 'printf %s "$V"'], capture_output=True, text=True)
    assert read_script(str(path)).jobs[0].config.variables["V"].value in (real.stdout, None)


TOKENS = ["export ", "NCCL_ALGO", "=", "$", "{", "}", "(", ")", '"', "'", "\n", " ", "srun ", "\\"]
TOKENS += [
    "docker run ",
    "-e ",
    "bash -c ",
    "if ",
    "then ",
    "fi",
    "<<E\n",
    "E",
    "é",
    "[",
    "]",
    ": ",
]
TOKENS += ["FROM x\n", "ENV ", "env:", "- ", "containers:", "services:", "&a ", "*a", "#SBATCH -N "]


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.lists(st.sampled_from(TOKENS), max_size=25), st.sampled_from(["j.sh", "j.yaml", "j"]))
def test_any_text_gives_sites_within_the_file(tmp_path_factory, tokens, name):
    path = tmp_path_factory.getbasetemp() / name
    path.write_text("# job\n" + "".join(tokens), encoding="utf-8")
    try:
        context = read_script(str(path))
    except InputError as refusal:
        assert name != "j.sh" and str(refusal).startswith(str(path))
        return
    sites = [one.site for job in context.jobs for one in job.config.variables.values() if one.site]
    sites += [site for site, _ in context.syntax_errors]
    assert all(1 <= site.line <= len(path.read_bytes().split(b"\n")) for site in sites)
