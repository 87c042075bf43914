"""`umbel` commands on two hosts without a shared file system, which are killed, replaced and resumed."""

import json
import signal

import pytest

from tests.support.host_attempts import ATTEMPTS, arguments_of
from tests.support.hosts import NoNamespacesError, launch, two_hosts
from tests.support.models import tiny_model, tiny_tokenizer
from tests.support.training import ROWS
from umbel.report import read_record
from umbel.trainers.checkpoints.folder import RunFolder, fault_of

pytestmark = pytest.mark.xdist_group("two-ranks")


def write_inputs(root):
    tiny_model("gpt2-learned-positions", resid_pdrop=0.1).save_pretrained(root / "model")
    tiny_tokenizer().save_pretrained(root / "model")
    (root / "rows.jsonl").write_text("\n".join(json.dumps(row | {"answer": " yes"}) for row in ROWS))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """The first launch makes all `ATTEMPTS`. The second is the plain command under DDP, and finishes `disk/run`."""
    root = tmp_path_factory.mktemp("hosts")
    try:
        with two_hosts(root) as hosts:
            write_inputs(root)
            launch(hosts, root, "-m", "tests.support.host_attempts", str(root))
            launch(hosts, root, "--multi_gpu", "-m", "umbel", *arguments_of(ATTEMPTS["second replaced"], root))
    except NoNamespacesError as error:
        pytest.skip(f"The test hosts need unshare, nsenter, ip, and permission to create namespaces: {error}")
    return root


def results(root, name, file):
    return [root / "results" / name / host / file for host in "01"]


def statuses(root, name):
    return [int(path.read_text()) for path in results(root, name, "status")]


def whole_steps(folder):
    return [read_record(each)["step"] for each in RunFolder(folder).checkpoints() if not fault_of(each)]


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("name", "resumed_from", "left"),
    [
        ("second killed in a save", None, [[1], []]),
        ("first killed in a save", 1, [[2], [2]]),
        ("first replaced", 2, [[3], [3]]),
        ("second replaced", 3, [[4, 5], [4]]),
    ],
)
def test_each_attempt_continues_from_the_latest_checkpoint_on_either_host(root, name, resumed_from, left):
    folders = results(root, name, "output")
    assert statuses(root, name)[ATTEMPTS[name].killed[0]] == -signal.SIGKILL
    assert list(map(whole_steps, folders)) == left
    assert (read_record(RunFolder(folders[0]).last_whole_checkpoint())["resumed_from"] or {}).get(
        "step"
    ) == resumed_from


def test_the_resumed_run_equals_an_unbroken_one_on_shared_storage(root):
    first, second = root / "disk-0/run", root / "disk-1/run"
    assert read_record(first)["resumed_from"]["step"] == 5 and read_record(first)["hardware"]["processes"] == 2
    assert weights(first) == weights(root / "shared/ddp") != weights(root / "model")
    assert files(first / "checkpoint-6") == files(second / "checkpoint-6")
    assert sorted(path.name for path in second.iterdir() if path.name != "_lock") == ["checkpoint-6"]


def test_a_replaced_host_loads_the_best_checkpoint_and_saves_the_model_too(root):
    first, second = results(root, "best, replaced", "output")
    assert statuses(root, "best, replaced") == [0, 0] and read_record(first)["resumed_from"]["step"] == 2
    assert weights(first) == weights(second) == weights(first / "checkpoint-1") != weights(first / "checkpoint-3")


def test_fsdp2_resumes_exactly_on_shared_storage(root):
    resumed = root / "shared/fsdp"
    assert statuses(root, "FSDP2, killed")[1] == -signal.SIGKILL and read_record(resumed)["resumed_from"]["step"] == 1
    assert (resumed / "checkpoint-2/optimizer_0/__1_0.distcp").exists()
    assert weights(resumed) == weights(root / "shared/unbroken") != weights(root / "model")


@pytest.mark.parametrize(
    ("name", "remedy"),
    [
        ("FSDP2, unshared", "Put `output_dir` on storage that all machines mount"),
        ("each node, shared", "Remove `save_on_each_node`"),
        ("named", "for ranks [1] it is missing, incomplete or different. Copy it to their machines"),
    ],
)
def test_both_hosts_refuse_unsuitable_storage_before_training(root, name, remedy):
    assert statuses(root, name) == [1, 1]
    assert all(remedy in path.read_text() for path in results(root, name, "errors"))
    assert {path.name for path in results(root, name, "output")[0].iterdir()} <= {"_lock"}
