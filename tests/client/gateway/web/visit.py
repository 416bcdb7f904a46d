"""The page in a browser, used as a person would use it."""

import contextlib
import json
import urllib.request
from urllib.parse import urljoin

from tests.processes import wait_until


def expect(locator):
    """Playwright's, imported late so that the tests can be skipped without it."""
    from playwright import sync_api

    return sync_api.expect(locator)


def wait_for_gateway(url):
    def serves_the_page():
        with contextlib.suppress(OSError), urllib.request.urlopen(url):
            return True

    wait_until(serves_the_page)


class Visit:
    def __init__(self, context):
        self.page = page = context.new_page()
        self.faults, self.requests, self.chats = [], [], []
        self._origin = None
        context.route("**", self._keep_to_the_origin)
        page.on("request", lambda request: self.requests.append(request.url))
        page.on("pageerror", self.faults.append)
        page.on("console", lambda said: "Content Security Policy" in said.text and self.faults.append(said.text))
        self.health = page.get_by_role("status")
        self.events = page.get_by_role("log")
        self.workers = page.locator(".stages .worker strong")
        self.field = page.get_by_role("textbox", name="Message")
        self.answer = page.get_by_role("article", name="Answer").last
        self.text = self.answer.locator("> .prose")
        self.figures = self.answer.locator("footer")
        self.questions = page.get_by_role("article", name="You")
        self.picker = page.get_by_role("combobox", name="Model")
        self.history = page.get_by_role("navigation", name="Chats").get_by_role("listitem")

    def open(self, url):
        self._origin = urljoin(url, "/")
        self.page.goto(url)

    def reload(self):
        self.wait_until_stored()
        self.page.reload()

    def wait_until_stored(self):
        wait_until(lambda: not self.warns_of_leaving())

    def warns_of_leaving(self):
        return not self.page.evaluate('dispatchEvent(new Event("beforeunload", { cancelable: true }))')

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def model(self, name):
        return self.page.locator(".model", has=self.page.get_by_role("heading", name=name, exact=True))

    def ask(self, message):
        self.field.fill(message)
        self.field.press("Enter")
        expect(self.questions.last).to_contain_text(message)

    def chat(self, *events, **options):
        """Ask something, and have these events be the answer."""
        self.pretend_answer(*events, **options)
        self.ask(f"Question {len(self.chats)}")
        self.wait_for_answer()

    @property
    def said(self):
        """The texts of the messages of each request that `pretend_answer` has answered."""
        return [[message["content"] for message in sent["messages"]] for sent in self.chats]

    def wait_for_answer(self):
        expect(self.answer).not_to_have_attribute("aria-busy", "true")

    def add_to_chats(self, **settings):
        """Send settings for which the page has no controls."""
        self.page.route(
            "**/v1/chat/completions", lambda route: route.continue_(post_data=route.request.post_data_json | settings)
        )

    def pretend_status(self, body, status=200):
        self.page.route("**/status", lambda route: route.fulfill(json=body, status=status))

    def pretend_role(self, **changes):
        role = {"is_operator": False, "default_model": None, "needs_key": False} | changes
        self.page.route("**/operator", lambda route: route.fulfill(json=role))

    def hold_answers(self):
        """Return a list that gathers the routes of chat requests, which stay unanswered."""
        held = []
        self.page.route("**/v1/chat/completions", lambda route: held.append(route))
        return held

    def pretend_answer(self, *events, is_complete=True):
        """Each event is a piece of text, a delta or an error."""

        def chunk(event):
            delta = {"content": event} if isinstance(event, str) else event
            return json.dumps(event if "error" in delta else {"choices": [{"delta": delta}]})

        def answer(route):
            self.chats.append(route.request.post_data_json)
            lines = [*map(chunk, events), *(["[DONE]"] if is_complete else [])]
            route.fulfill(body="".join(f"data: {line}\n\n" for line in lines), content_type="text/event-stream")

        self.page.route("**/v1/chat/completions", answer)

    def _keep_to_the_origin(self, route):
        if route.request.url.startswith(self._origin):
            route.continue_()
        else:
            self.faults.append(f"a request for {route.request.url}")
            route.abort()
