"""`make gpu-report`, rehearsed on a CPU."""

import json
import sys
from dataclasses import replace

from benchmarks.gpu import report as gpu_report


def test_a_report_that_is_cut_off_keeps_its_results_and_the_next_call_goes_on(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    first, peer, last, _ = gpu_report.REHEARSAL
    monkeypatch.setattr(gpu_report, "REHEARSAL", [replace(first, seconds=10_000), peer, last])
    monkeypatch.setattr(gpu_report, "find_peer", lambda _: None)
    (tmp_path / "results.json").write_text(
        json.dumps({"code": gpu_report.checksum(True), "results": {gpu_report.TESTS: {"notes": "3 passed"}}})
    )
    assert gpu_report.main(["--rehearse", "--output", str(tmp_path)]) == 0

    results, rows = (
        json.loads((tmp_path / "results.json").read_text())["results"],
        (tmp_path / "report.md").read_text().splitlines(),
    )
    assert len(results[last.name]["steps"]) == 2 and results[last.name]["steps"][0]["tokens"] > 0
    assert [row.split(" | ")[-1] for row in rows[4:7]] == ["3 passed |", "not run yet |", "not installed |"]


def test_a_job_that_overruns_is_killed_although_it_ignores_sigterm(tmp_path):
    stubborn = (
        "import signal, time; signal.signal(signal.SIGTERM, signal.SIG_IGN); print('up', flush=True); time.sleep(600)"
    )
    assert gpu_report.run([sys.executable, "-c", stubborn], tmp_path / "log", 1) is None
    assert (tmp_path / "log").read_text() == "up\n"
