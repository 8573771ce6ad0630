"""A real Kubernetes control plane, on loopback. It has no node, so no pod starts."""

import json
import os
import re
import secrets
import shlex
import shutil
import subprocess
import sysconfig
from contextlib import ExitStack

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.support.ports import free_port
from tests.support.servers import eventually

_PROGRAMS = ("etcd", "kube-apiserver", "kube-controller-manager", "kubectl")
_REFERENCE = re.compile(r"\$\$|\$\(([^)]*)\)")
_ANNOTATION = re.compile(r"metadata\.annotations\['(.*)'\]")


def find_programs():
    """Each program's path by its name, or None if one is missing."""
    path = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]
    found = {name: shutil.which(name, path=path) for name in _PROGRAMS}
    return found if all(found.values()) else None


class Cluster:
    """etcd, the API server, and the controllers of Jobs and of Services' endpoints."""

    def __init__(self, folder):
        self._folder = folder
        self._programs = find_programs()
        self._kubeconfig = folder / "kubeconfig"
        self._processes = {}

    def __enter__(self):
        with ExitStack() as self._stack:
            self._start()
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *_error):
        self._stack.close()

    def kubectl(self, *arguments, stdin=None, check=True):
        own = (f"--kubeconfig={self._kubeconfig}", f"--cache-dir={self._folder / 'cache'}")
        done = subprocess.run(
            [self._programs["kubectl"], *own, *arguments],
            input=stdin,
            capture_output=True,
            encoding="utf-8",
            env={},
        )
        assert done.returncode == 0 or not check, done.stderr
        return done

    def create(self, text, *options):
        """Submit a file as a user would. An unknown field, or any warning, fails the test."""
        strict = ("--validate=strict", "--warnings-as-errors")
        self.kubectl("create", "--filename=-", *strict, *options, stdin=text)

    def get(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "--output=json").stdout)

    def pods(self, job, count):
        """Wait until the Job's controller has made them, and return them by index."""

        def made():
            pods = self.get("pods", f"--selector=batch.kubernetes.io/job-name={job}")["items"]
            return len(pods) >= count and pods

        return sorted(eventually(made, 120), key=lambda pod: pod["spec"]["hostname"])

    def set_status(self, pod, **status):
        """Report on a pod, as its kubelet would."""
        patch = ("--subresource=status", "--type=merge", "--patch", json.dumps({"status": status}))
        self.kubectl("patch", "pod", pod["metadata"]["name"], *patch)

    def _start(self):
        store, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        port = free_port()
        self._write_credentials(port)
        self._spawn(
            "etcd",
            "--data-dir=etcd",
            f"--listen-client-urls={store}",
            f"--advertise-client-urls={store}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
        )
        self._spawn(
            "kube-apiserver",
            f"--etcd-servers={store}",
            "--bind-address=127.0.0.1",
            f"--secure-port={port}",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",  # Any other refuses a loopback address.
            "--cert-dir=certificates",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            "--allow-privileged",
            "--service-cluster-ip-range=192.0.2.0/24",
            "--service-account-issuer=trainshape-tests",
            "--service-account-key-file=key.pem",
            "--service-account-signing-key-file=key.pem",
            "--disable-admission-plugins=ServiceAccount",
        )
        eventually(self._is_ready, 180)
        self._spawn(
            "kube-controller-manager",
            f"--kubeconfig={self._kubeconfig}",
            "--controllers=job,endpointslice",
            "--leader-elect=false",
            "--secure-port=0",
        )

    def _write_credentials(self, port):
        token = secrets.token_hex()
        (self._folder / "tokens.csv").write_text(f"{token},tests,1,system:masters\n")
        key = ec.generate_private_key(ec.SECP256R1()).private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.TraditionalOpenSSL,
            serialization.NoEncryption(),
        )
        (self._folder / "key.pem").write_bytes(key)
        server = {
            "server": f"https://127.0.0.1:{port}",
            "certificate-authority": "certificates/apiserver.crt",
        }
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "tests", "cluster": server}],
            "users": [{"name": "tests", "user": {"token": token}}],
            "contexts": [{"name": "tests", "context": {"cluster": "tests", "user": "tests"}}],
            "current-context": "tests",
        }
        self._kubeconfig.write_text(json.dumps(config))

    def _spawn(self, program, *arguments):
        with (self._folder / f"{program}.log").open("wb") as log:
            process = subprocess.Popen(
                [self._programs[program], *arguments],
                cwd=self._folder,
                stdout=log,
                stderr=log,
                env={},
            )
        self._processes[program] = process
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)

    def _is_ready(self):
        for program, process in self._processes.items():
            assert process.poll() is None, (self._folder / f"{program}.log").read_text()[-4000:]
        if not (self._folder / "certificates/apiserver.key").exists():
            return False
        paths = ("/readyz", "/api/v1/namespaces/default")
        return all(
            self.kubectl("get", "--raw", each, check=False).returncode == 0 for each in paths
        )


def as_the_kubelet_starts(container, annotations):
    """A container's variables and command line. Variables from secrets are left out."""
    env = {}

    def expand(text):
        return _REFERENCE.sub(lambda m: "$" if m[1] is None else env.get(m[1], m[0]), text)

    for variable in container["env"]:
        if field := variable.get("valueFrom", {}).get("fieldRef"):
            env[variable["name"]] = annotations[_ANNOTATION.fullmatch(field["fieldPath"])[1]]
        elif "valueFrom" not in variable:
            env[variable["name"]] = expand(variable.get("value", ""))
    return env, [expand(each) for each in (*container["command"], *container.get("args", ()))]


def local_line(pod, first_pod, **more_env):
    """A shell line that runs the pod's first container here. Loopback stands for the first pod."""
    env, argv = as_the_kubelet_starts(pod["spec"]["containers"][0], pod["metadata"]["annotations"])
    address = "{hostname}.{subdomain}".format(**first_pod["spec"])
    line = shlex.join(["env", *map("=".join, (env | more_env).items()), *argv])
    assert address in line
    return line.replace(address, "127.0.0.1")
