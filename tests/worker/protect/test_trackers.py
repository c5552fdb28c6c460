"""Trackers and uploads reach no server: here, one that the test runs and watches."""

import http.server
import threading

import pytest
from worker.protect.protected import Project


@pytest.fixture
def server():
    class Handler(http.server.BaseHTTPRequestHandler):
        def log_request(self, *_):
            listener.requests.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as listener:
        listener.requests, listener.url = [], f"http://127.0.0.1:{listener.server_port}"
        threading.Thread(target=listener.serve_forever, args=[0.01], daemon=True).start()
        yield listener
        listener.shutdown()


@pytest.mark.parametrize("before", ["", "from huggingface_hub import create_repo, upload_file"])
def test_nothing_is_sent_to_the_hub(server, before):
    with Project.make("redirect") as project:
        lines = project.run(
            """
            from huggingface_hub import HfApi, create_repo, upload_file, upload_folder
            print(create_repo("me/model", exist_ok=True).repo_id)
            upload_file(path_or_fileobj="best.pt", path_in_repo="best.pt", repo_id="me/model")
            print(upload_folder(folder_path=".", repo_id="me/model", run_as_future=True).done())
            HfApi().delete_repo("me/model")
            """,
            before=before,
            HF_ENDPOINT=server.url,
        )
    assert lines[1:] == ["me/model", "True"]
    assert server.requests == []


def test_a_scripts_own_arguments_do_not_turn_a_tracker_on():
    with Project.make("redirect") as project:
        (project.folder / "wandb.py").write_text("def init(mode=None): return mode")
        lines = project.run("from wandb import init; print(init(mode='online'))")
    assert lines[1] == "disabled"


def test_wandb_is_off(server):
    pytest.importorskip("wandb")
    with Project.make("redirect") as project:
        lines = project.run(
            """
            import wandb
            wandb.login(key="0" * 40)
            run = wandb.init(project="p", config={"lr": 2}, mode="online")
            wandb.log({"loss": 1})
            print(wandb.config.lr, run.disabled)
            run.finish()
            """,
            WANDB_BASE_URL=server.url,
        )
        project.assert_untouched()
    assert lines[1:] == ["2 True"]
    assert server.requests == []


def test_mlflow_stays_in_the_scratch_folder(server):
    pytest.importorskip("mlflow")
    with Project.make("redirect") as project:
        lines = project.run(
            f"""
            import mlflow
            mlflow.set_tracking_uri({server.url!r})
            mlflow.set_experiment("e")
            with mlflow.start_run() as run:
                mlflow.log_metric("loss", 2)
                mlflow.log_artifact("best.pt")
            print(mlflow.MlflowClient({server.url!r}).get_run(run.info.run_id).data.metrics)
            """,
            MLFLOW_HTTP_REQUEST_MAX_RETRIES="0",
        )
        project.assert_untouched()
    assert lines[1:] == ["{'loss': 2.0}"]
    assert server.requests == []


def test_the_hubs_other_changes_are_skipped_and_unknown_ones_refused(server):
    with Project.make("redirect") as project:
        lines = project.run(
            """
            import huggingface_hub as hub
            hub.login("hf_none")
            print(hub.run_job(image="python", command=["true"]).id)
            hub.batch_bucket_files("me/bucket", add=[("best.pt", "best.pt")])
            hub.sync_bucket(".", "hf://buckets/me/bucket")
            hub.restart_space("me/space")
            hub.HfApi().request_space_hardware("me/space", "a10g-large")
            try:
                hub.HfApi()._validate_yaml("text")  # a POST that no list names
            except PermissionError as error:
                print(error)
            """,
            HF_ENDPOINT=server.url,
        )
    assert lines[1] == "not-made"
    assert "does not let huggingface_hub send" in lines[2]
    assert server.requests == []


def test_analytics_are_refused_but_reading_and_the_programs_own_requests_are_not(server):
    with Project.make("redirect") as project:
        (project.folder / "ultralytics.py").write_text(
            "from urllib.request import urlopen\ndef send(*args): urlopen(*args)"
        )
        project.run(
            f"""
            import contextlib, ultralytics, urllib.request
            for call, args in [
                (ultralytics.send, ("{server.url}/collect", b"event")),
                (ultralytics.send, ("{server.url}/weights",)),
                (urllib.request.urlopen, ("{server.url}/own", b"data")),
            ]:
                with contextlib.suppress(OSError):
                    call(*args)
            """
        )
    assert server.requests == ["/weights", "/own"]


def test_a_sweep_runs_once_with_its_largest_settings(server):
    pytest.importorskip("wandb")
    with Project.make("redirect") as project:
        lines = project.run(
            """
            import wandb
            def train():
                wandb.init(config={"batch": 1})
                print(wandb.config.batch, wandb.config.lr)
            space = {"batch": {"values": [8, 32, 16]}, "lr": {"min": 0.1, "max": 0.5}}
            wandb.agent(wandb.sweep({"method": "grid", "parameters": space}), train, count=9)
            """,
            WANDB_BASE_URL=server.url,
        )
    assert lines[1:] == ["32 0.5"]
    assert server.requests == []


def test_trackio_stays_local(server):
    pytest.importorskip("trackio")
    with Project.make("redirect") as project:
        project.run(
            f"""
            import trackio
            os.environ["TRACKIO_SPACE_ID"] = "me/space"
            trackio.init("p", "n", None, "me/space", webhook_url={server.url!r})
            trackio.log({{"loss": 1}})
            trackio.alert("done")
            trackio.finish()
            """,
            HF_ENDPOINT=server.url,
            TRACKIO_SERVER_URL=f"{server.url}?write_token=x",
        )
    assert server.requests == []
