"""Docker and Kubernetes mean different sizes by the same letters."""

import pytest

from commsan.readers.scripts.sizes import docker_bytes, kubernetes_bytes

POD = """
    kind: Pod
    spec:
      volumes: [{name: shm, emptyDir: {medium: Memory, sizeLimit: @}}]
      containers:
        - name: main
          volumeMounts: [{name: shm, mountPath: /dev/shm}]
          command: [torchrun, --nproc-per-node=8, x.py]
"""


@pytest.mark.parametrize(
    ("size", "docker", "kubernetes"),
    [
        ("1024", 1024, 1024),
        ("1k", 1024, 1000),
        ("1G", 2**30, 10**9),
        ("1Gi", 2**30, 2**30),
        ("1.5Gi", 3 * 2**29, 3 * 2**29),
        ("0.1T", 2**40 // 10, 10**11),
        ("64m", 2**26, 1),
        ("2gb", 2**31, None),
        ("1e9", None, 10**9),
        ("1E", None, 10**18),
        ("lots", None, None),
    ],
)
def test_sizes(size, docker, kubernetes):
    assert docker_bytes(size) == (docker and str(docker))
    assert kubernetes_bytes(size) == (kubernetes and str(kubernetes))


@pytest.mark.parametrize(
    ("limit", "summaries"), [("256Mi", []), ("256M", ["/dev/shm has only 244 MiB"]), ("0", [])]
)
def test_a_pod_s_limit_on_shared_memory(lint, limit, summaries):
    report = lint(POD.replace("@", limit), "pod.yaml")
    assert [finding.summary for finding in report.findings] == summaries
