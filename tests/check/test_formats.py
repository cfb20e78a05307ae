"""Files other than shell. A line that ends in #! must be flagged."""

import pytest

FILES = {
    "Dockerfile": """
        ARG TAG=25.04-py3 #!
        FROM ubuntu AS build
        ENV NCCL_IB_TIMEOUT=98
        FROM nvcr.io/nvidia/pytorch:${TAG} #!
        ARG NCCL_VERSION=2.27.3
        ENV NCCL_ALGO=Rign
        ENV NCCL_DEBUG=INFO \\
            # a comment
            NCCL_BUFFSIZE="4M" \\ #!
            NCCL_ALGO=Ring NCCL_IB_TC=$TC
        ENV NCCL_P2P_DISABLE true #!
        RUN export NCCL_IB_TIMEOUT=97 && make
        ENV TORCH_NCCL_AVOID_RECORD_STREAMS=1 #!
        CMD ["torchrun", "pretrain_gpt.py", \\
             "--num-layers-per-virtual-pipeline-stage", "2"] #!
    """,
    "pinned.Dockerfile": """
        FROM python:3.11
        RUN apt-get update && pip install "torch==2.5.1" vllm==0.6.3 #!
        ENTRYPOINT vllm serve model --tensor-parallel-size 2 #!
    """,
    "compose.yaml": """
        x-common: &common
          image: vllm/vllm-openai:v0.20.2
          ipc: host
        services:
          serve:
            <<: *common
            environment:
              PYTORCH_CUDA_ALLOC_CONF: expandable_segments:True #!
              NCCL_IB_TIMEOUT: ${TIMEOUT}
              TORCH_NCCL_BLOCKING_WAIT:
            command: >
              --model m
              --tensor-parallel-size 2 #!
          train:
            image: trainer
            shm_size: 64mb #!
            ulimits: {memlock: -1}
            environment:
              - NCCL_DEBUG=INFO
              - NCCL_IB_DISABLE=yes #!
              - NCCL_ALGO
    """,
    "job.yaml": """
        apiVersion: v1
        kind: ConfigMap
        metadata: {name: nccl}
        data:
          NCCL_IB_RETRY_CNT: "16" #!
          NCCL_IB_TIMEOUT: "99"
        ---
        apiVersion: kubeflow.org/v1
        kind: PyTorchJob
        spec:
          pytorchReplicaSpecs:
            Worker:
              replicas: 4 #!
              template:
                spec:
                  containers:
                    - name: pytorch #!
                      resources: {limits: {nvidia.com/gpu: 8}}
                      envFrom: [{configMapRef: {name: nccl}}]
                      env:
                        - name: NCCL_IB_TIMEOUT
                          value: "22"
                        - name: NCCL_BUFFSIZE #!
                          value: 4M #!
                        - name: TORCH_NCCL_BLOCKING_WAIT #!
                          value: ""
                        - name: NCCL_ALGO
                          valueFrom: {secretKeyRef: {name: a, key: b}}
                        - {name: NCCL_IB_TC, value: $(TC)}
                      command: [bash, -c]
                      args:
                        - |
                          export NCCL_DEBUG=INFO
                          export NCCL_SOCKET_IFNAM=eth0 #!
                          torchrun --nproc-per-node 8 \\
                            --nnodes 2 x.py #!
    """,
    "helm.yaml": """
        kind: Pod
        spec:
          containers:
            - name: {{ .Values.name }}
              env:
                {{- if .Values.debug }}
                - name: NCCL_DEBUG
                  value: {{ .Values.level | quote }}
                {{- end }}
                - {name: NCCL_IB_TIMEOUT, value: "99"} #!
    """,
    "broken.yaml": """
        env:
          NCCL_DEBUG: "INFO #!
          NCCL_IB_TIMEOUT: 99 #!
    """,
    "sky.yaml": """
        envs:
          NCCL_IB_TIMEOUT: 99 #!
        run: |
          export NCCL_ALGO=Rings #!
          torchrun x.py
    """,
    ".env": """
        # settings
        NCCL_DEBUG="INFO"  # verbose
        NCCL_IB_TIMEOUT=98
        NCCL_IB_TIMEOUT=22
        NCCL_ALGO=${ALGO}
        TORCH_NCCL_BLOCKING_WAIT=on #!
    """,
    "mixed.env": """
        export NCCL_DEBUG=INFO
        NCCL_BUFFSIZE=4M #!
    """,
    "nccl.conf": """
        NCCL_SOCKET_IFNAME=^lo,docker0
        NCCL_IB_HCA==mlx5_0,mlx5_1
        NCCL_ALGO=Ring,Tree;allreduce:^Tree
        NCCL_TREE_THRESHOLD=0 #!
    """,
}


@pytest.mark.parametrize("name", FILES)
def test_lines(marked_lines_are_flagged, name):
    marked_lines_are_flagged(FILES[name], name)


@pytest.mark.parametrize("name", FILES)
def test_the_case_of_a_name_does_not_matter(marked_lines_are_flagged, name):
    marked_lines_are_flagged(FILES[name], name.upper())


@pytest.mark.parametrize("name", ["Dockerfile", "compose.yaml", "job.yaml", ".env", "nccl.conf"])
def test_the_format_shows_in_the_content(marked_lines_are_flagged, name):
    marked_lines_are_flagged(FILES[name], "job")


def test_an_env_file_is_read_where_it_is_named(lint, tmp_path):
    (tmp_path / "job.env").write_text("NCCL_IB_TIMEOUT=99\nNCCL_IB_RETRY_CNT=99\n")
    (finding,) = lint("docker run -e NCCL_IB_TIMEOUT=22 --env-file job.env image").findings
    assert [(site.file, site.line) for site in finding.sites] == [("job.env", 2)]


def test_yaml_is_never_constructed_or_multiplied(lint, tmp_path):
    aliases = "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(40))
    script = "a0: &a0 !!python/object/apply:os.mkdir [made]\n" + aliases + "env: {NCCL_ALGO: x}\n"
    assert len(lint(script, "job.yaml").findings) == 1
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("options", "lines"),
    [
        ("--job.config_file run.toml", [2]),
        ("--job.config-file=./run.toml", [2]),
        ("--parallelism.pipeline_parallel_degree 1 --job.config_file run.toml", []),
        ("--job.config_file absent.toml", []),
        ("--job.config_file", []),
    ],
)
def test_torchtitans_pipeline_degree_is_read_from_its_config(lint, tmp_path, options, lines):
    (tmp_path / "run.toml").write_text("[parallelism]\npipeline_parallel_degree = 2  # stages\n")
    launch = "torchrun --nnodes 2 --rdzv-backend c10d --rdzv-endpoint head:1 -m torchtitan.train"
    report = lint(f"pip install torch==2.9.1\n{launch} {options}\n")
    sites = [site for finding in report.findings for site in finding.sites]
    assert [site.line for site in sites if site.file.endswith("run.toml")] == lines
