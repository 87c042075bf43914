"""Two test hosts: Linux namespaces that reach only each other, and in which one path leads to different disks."""

import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[2]
ADDRESSES = "10.77.0.1", "10.77.0.2"


class NoNamespacesError(Exception):
    pass


def _enter(holder, *kinds):
    return ["nsenter", f"--target={holder.pid}", "--user", "--preserve-credentials", *kinds]


@contextmanager
def two_hosts(root):
    """Yield each host's command prefix. On host N, `root/disk` is `root/disk-N`, and the rest of `root` is shared."""
    with ExitStack() as stack:
        holders, hosts = [], []
        try:
            for number in range(2):
                disks = root / f"disk-{number}", root / "disk"
                for disk in disks:
                    disk.mkdir(exist_ok=True)
                unshare = [*_enter(holders[0]), "unshare"] if holders else ["unshare", "--user", "--map-root-user"]
                # The namespaces, with their mounts and links, last until this shell's input is closed.
                hold = [*unshare, "--net", "--mount", "sh", "-c", 'mount --bind "$0" "$1" && echo && read _', *disks]
                pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
                holders.append(holder := stack.enter_context(subprocess.Popen(hold, text=True, **pipes)))
                if not holder.stdout.readline():
                    raise NoNamespacesError(holder.stderr.read())
                hosts.append(_enter(holder, "--net", "--mount", f"--wd={ROOT}"))
            steps = [(hosts[0], f"link add eth0 type veth peer name eth0 netns {holders[1].pid}")]
            for host, address in zip(hosts, ADDRESSES, strict=True):
                steps += [(host, f"address add {address}/30 dev eth0"), (host, "link set eth0 up")]
                steps += [(host, "link set lo up")]
            for host, step in steps:
                subprocess.run([*host, "ip", *step.split()], check=True, capture_output=True, text=True)
        except (FileNotFoundError, subprocess.CalledProcessError) as error:
            raise NoNamespacesError(getattr(error, "stderr", error)) from error
        yield hosts


def launch(hosts, root, *arguments):
    """Run `accelerate launch` with multi_node.yaml and one process on each host, and check that both succeed."""
    environment = {"GLOO_SOCKET_IFNAME": "eth0", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    environment |= {"HF_HOME": str(root / "disk/cache"), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-m", "accelerate.commands.accelerate_cli", "launch"]
    command += ["--config_file=examples/accelerate/multi_node.yaml", f"--main_process_ip={ADDRESSES[0]}"]
    logs, launchers = [root / f"host-{number}.log" for number in range(2)], []
    with ExitStack() as stack:
        for number, (host, log) in enumerate(zip(hosts, logs, strict=True)):
            whole = [*host, *command, "--num_processes=2", f"--machine_rank={number}", *arguments]
            output = stack.enter_context(log.open("w"))
            launcher = subprocess.Popen(whole, env=os.environ | environment, stdout=output, stderr=output)
            launchers.append(stack.enter_context(launcher))
            stack.callback(launcher.terminate)  # unlike a kill, this ends the rank too
        statuses = [launcher.wait(timeout=300) for launcher in launchers]
    assert statuses == [0, 0], "\n".join(log.read_text()[-4000:] for log in logs)
