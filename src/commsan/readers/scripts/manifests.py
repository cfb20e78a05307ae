"""Jobs in Kubernetes manifests, compose files, and other YAML with a block of variables."""

import re

from yaml import MappingNode, Node, ScalarNode

from commsan.model.config import Setting
from commsan.readers.scripts.containers import (
    DEFAULT_SHM_BYTES,
    apply_docker_option,
    docker_scope,
)
from commsan.readers.scripts.context import ScriptContext
from commsan.readers.scripts.envfile import with_references_unknown
from commsan.readers.scripts.scope import Scope, Words
from commsan.readers.scripts.shell import Shell
from commsan.readers.scripts.sizes import kubernetes_bytes
from commsan.readers.scripts.text import UNKNOWABLE, Text, joined
from commsan.readers.scripts.yamlfile import YamlFile, items, mappings
from commsan.readers.source import Unreadable

_VARIABLE_BLOCKS = ("env", "envs", "env_vars", "environment", "environment_variables")
_COMPOSE_OPTIONS = {
    "shm_size": "--shm-size",
    "ipc": "--ipc",
    "volumes": "--volume",
    "tmpfs": "--tmpfs",
    "runtime": "--runtime",
    "gpus": "--gpus",
    "cap_add": "--cap-add",
    "privileged": "--privileged",
    "security_opt": "--security-opt",
    "env_file": "--env-file",
    "extends": "",
}
_QUOTED_WORD = r"""(?s)(?:"(?:\\.|[^"\\])*"|'[^']*'|[^\s"'])+"""


def is_yaml(name: str, text: Text) -> bool:
    keys = r"(?m)^(apiVersion|services): *\S*$"
    by_content = re.search(keys, text.chars) and "<<" not in text.chars.replace("<<:", "")
    return bool(re.search(r"\.(ya?ml|json)(\.\w+)?$", name) or by_content)


class Manifests:
    """Finds the containers and commands in a YAML file, such as a Kubernetes or compose file."""

    def __init__(self, text: Text, context: ScriptContext) -> None:
        self.file, self.context = YamlFile(text, context), context
        self.config_maps = {
            self._chars(document, "metadata", "name"): self.file.at(document, "data")
            for document in self.file.documents
            if self._chars(document, "kind") == "ConfigMap"
        }
        self.unused_maps = set(self.config_maps)

    def read(self) -> None:
        for document in self.file.documents:
            services = self.file.fields(self.file.at(document, "services"))
            pods = [node for node in mappings(document) if self.file.at(node, "containers")]
            for service in services.values():
                self._service(service)
            for pod in pods:
                for container in items(self.file.at(pod, "containers")):
                    self._container(container, pod, document)
            if not services and not pods:
                for node in mappings(document):
                    self._task(node)
        for name in sorted(self.unused_maps):
            scope = Scope(complete=False)
            self._export(self.config_maps[name], scope)
            self.context.launch(scope)
        if not self.context.jobs:
            raise Unreadable("holds no container, command or variables of a job")

    def _chars(self, node: Node | None, *path: str) -> str:
        return self.file.text(node, *path).chars

    def _image(self, fields: dict[str, Node]) -> Setting | None:
        image = self.file.text(fields.get("image"))
        return with_references_unknown(image).setting() if image else None

    def _start(self, command: Words, scope: Scope) -> None:
        scope.complete &= not self.file.is_template
        Shell(self.context).commands.start_container(command, scope)

    def _export(self, block: Node | None, scope: Scope) -> None:
        """Apply variables written as a mapping, as NAME=value, or as Kubernetes' name and value."""
        pairs = list(self.file.fields(block).items())
        for item in () if isinstance(block, MappingNode) else items(block):
            if isinstance(item, ScalarNode):
                name, value = (pair := self.file.text(item)).partition("=")
                known = UNKNOWABLE if value is None else with_references_unknown(value)
                scope.export(name, known, pair.site)
            elif name := self._chars(item, "name"):
                node = self.file.at(item, "value")
                value = with_references_unknown(self.file.text(node)) if node else UNKNOWABLE
                scope.export(name, value, self.file.text(item, "name").site)
        for name, node in pairs:
            value = with_references_unknown(self.file.text(node))
            given = isinstance(node, ScalarNode) and not node.tag.endswith(":null")
            line = self.file.lines[min(node.start_mark.line, len(self.file.lines) - 1)]
            scope.export(name, value if given else UNKNOWABLE, value.site or line.site)

    def _task(self, node: MappingNode) -> None:
        """Read a block of variables outside any container, as SkyPilot, Ray and others have."""
        fields = self.file.fields(node)
        blocks = [fields[key] for key in _VARIABLE_BLOCKS if key in fields]
        script = self.file.text(fields.get("run")) if "steps" not in fields else Text()
        scope = Scope(complete=False)
        for block in blocks:
            self._export(block, scope)
        # In a training configuration, `env` may as well be a simulator's or a site's name.
        if script or any(name.isupper() for name in scope.variables):
            scope.image = self._image(fields)
            self._start((Text.made("bash"), Text.made("-c"), script) if script else (), scope)

    def _service(self, service: Node) -> None:
        fields = self.file.fields(service)
        header = self.file.lines[max(service.start_mark.line - 1, 0)].site
        scope = docker_scope(header, Scope())
        scope.image = self._image(fields)
        for key, option in _COMPOSE_OPTIONS.items():
            for item in items(fields.get(key)):
                value = self.file.at(item, "target") or self.file.at(item, "path") or item
                apply_docker_option(option, self.file.text(value), scope, self.context)
        for name, limit in self.file.fields(fields.get("ulimits")).items():
            size = self.file.text(self.file.at(limit, "soft") or limit)
            option_value = joined([Text.made(f"{name}="), size])
            apply_docker_option("--ulimit", option_value, scope, self.context)
        if self.file.at(service, "deploy", "resources", "reservations", "devices"):
            scope.facts["gpus"] = Setting("yes")
        self._export(fields.get("environment"), scope)
        command: list[Text] = []
        for node in (fields.get("entrypoint"), fields.get("command")):
            words = [self.file.text(item) for item in items(node)]
            if isinstance(node, ScalarNode):
                words = [_unquoted(word) for word in words[0].split(_QUOTED_WORD)]
            command += [_interpolated(word) for word in words]
        self._start(tuple(command), scope)

    def _container(self, container: Node, pod: Node, document: Node) -> None:
        fields = self.file.fields(container)
        scope = Scope(image=self._image(fields))
        for source in items(fields.get("envFrom")):
            name = self._chars(source, "configMapRef", "name")
            self.unused_maps.discard(name)
            self._export(self.config_maps.get(name), scope)
            scope.complete &= name in self.config_maps
            if name and name not in self.config_maps:
                site = self.file.text(source, "configMapRef", "name").site
                self.context.gap(site, "names a ConfigMap that is not in this file")
        self._export(fields.get("env"), scope)
        for name in self.file.fields(self.file.at(container, "resources", "limits")):
            if name.endswith("/gpu"):
                scope.facts["gpus"] = Setting("yes")
            elif name.endswith("/efa"):
                scope.facts["efa"] = Setting("yes")
        self._shared_memory(container, pod, scope)
        self._replicas(document, scope)
        words = [self.file.text(n) for key in ("command", "args") for n in items(fields.get(key))]
        self._start(tuple(_substituted(word, scope) for word in words), scope)

    def _shared_memory(self, container: Node, pod: Node, scope: Scope) -> None:
        site = self.file.text(container, "name").site
        scope.facts["container"] = Setting("kubernetes", site)
        mounts = items(self.file.at(container, "volumeMounts"))
        names = [
            self._chars(m, "name") for m in mounts if "/dev/shm" in self._chars(m, "mountPath")
        ]
        if not names and not self.file.is_template and self._chars(pod, "hostIPC") != "true":
            scope.facts["shm-bytes"] = Setting(DEFAULT_SHM_BYTES, site)
        for volume in items(self.file.at(pod, "volumes")):
            limit = self.file.text(volume, "emptyDir", "sizeLimit")
            size = kubernetes_bytes(limit.chars)  # a limit of 0 is no limit
            if limit and size != "0" and self._chars(volume, "name") in names:
                scope.facts["shm-bytes"] = Setting(size, limit.site)

    def _replicas(self, document: Node, scope: Scope) -> None:
        """Count the nodes of a PyTorchJob, whose every pod runs the launcher."""
        roles = self.file.fields(self.file.at(document, "spec", "pytorchReplicaSpecs")).values()
        counts = [self.file.text(role, "replicas") for role in roles]
        counted = all(re.fullmatch(r"[0-9]{1,9}", count.chars) for count in counts)
        if counts and counted and not self.file.at(document, "spec", "elasticPolicy"):
            total = sum(int(count.chars) for count in counts)
            scope.facts["allocated-nodes"] = Setting(str(total), counts[-1].site)
            if len(counts) == 1:
                scope.facts["fan-out"] = Setting("kubernetes")


def _unquoted(word: Text) -> Text:
    is_quoted = re.fullmatch(r"""(?s)(["']).*\1""", word.chars)
    return word[1:-1].without(r'\\(?=")') if is_quoted else word.without("[\"']")


def _interpolated(word: Text) -> Text:
    """Compose fills in $NAME from the caller's environment, and passes $$ on as $."""
    parts = word.split(r"(?s)\$\$|\$\{[^}]*\}|\$\w+|[^$]+|\$")
    return joined(p[1:] if p.chars == "$$" else with_references_unknown(p) for p in parts)


def _substituted(word: Text, scope: Scope) -> Text:
    """Kubernetes fills in $(NAME) from the container's variables."""

    def value(found: re.Match[str]) -> Text:
        binding = scope.variables.get(found[1])
        return binding.text if binding else UNKNOWABLE

    return word.sub(r"\$\(([A-Z_0-9]+)\)", value)
