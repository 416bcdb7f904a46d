"""The operator's controls."""

import re

from shardctl.shared.protocol.progress import Progress
from tests.client.gateway.web.statuses import ONE_WORKER, model, shard, status, worker
from tests.client.gateway.web.visit import expect


def test_a_refused_load_says_why_and_an_accepted_one_shows_its_progress(visit, chat):
    visit.button("Load a model…").click()
    dialog = visit.page.get_by_role("dialog")
    dialog.get_by_label("Hub id").fill("./a/folder")
    visit.button("Load").click()
    expect(dialog.get_by_role("alert")).to_contain_text("Hub")  # the real gateway's refusal

    visit.page.route("**/operator/load", lambda route: route.fulfill(json={"id": "big"}))
    dialog.get_by_label("Hub id").fill(" acme/big ")
    dialog.get_by_label("Name").fill("big")
    dialog.get_by_label("Weights").select_option("q4")
    dialog.get_by_label("On demand").check()
    with visit.page.expect_request("**/operator/load") as request:
        visit.button("Load").click()
    assert request.value.post_data_json == {"model": "acme/big", "name": "big", "dtype": "q4", "on_demand": True}
    expect(dialog).to_be_hidden()
    loading = model(shard("a", 0, 4, Progress("downloading", 10**8, 10**9)), id="big", state="loading")
    visit.pretend_status(status([worker("a")], [loading]))
    expect(visit.page.locator(".model")).to_contain_text(re.compile("big.*downloading.*100 MB of 1 GB"))


def test_requests_are_cancelled_and_models_unloaded_by_an_operator_only(visit, chat):
    running = {"model": "acme/small", "state": "running", "age_seconds": 3, "prompt_tokens": 9, "generated_tokens": 5}
    listed = {"requests": [running | {"id": 7}, running | {"id": 8}]}
    visit.page.route("**/operator/requests", lambda route: route.fulfill(json=listed))
    visit.pretend_status(ONE_WORKER | {"requests": {"running": 2, "queued": 0}})
    requests = visit.page.get_by_role("region", name="Open requests")
    expect(requests).to_contain_text("running for 3 s · 9 tokens in · 5 out")
    visit.page.once("dialog", lambda dialog: dialog.accept())
    for button, route, body in (
        ("Cancel request 8", "cancel", {"id": 8}),
        ("Unload small", "unload", {"model": "acme/small"}),
    ):
        with visit.page.expect_request(f"**/operator/{route}") as request:
            visit.button(button).click()
        assert request.value.post_data_json == body
    expect(visit.page.get_by_role("alert")).to_contain_text("model")  # the real broker serves none

    visit.pretend_role(is_operator=False)
    expect(requests).to_be_hidden()
    expect(visit.page.get_by_role("region", name="Cluster").get_by_role("button")).to_have_text(["Manage models…"])
