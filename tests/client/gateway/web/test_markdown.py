"""How the page draws, shows and copies what a model has written."""

import re

import pytest

from tests.client.gateway.web.visit import expect
from tests.exhaustive import exhaustive

MARKDOWN = {
    "# One\ntext\n### Three": "<h3>One</h3><p>text</p><h5>Three</h5>",
    "**a *b*** _c_ ~~d~~": "<p><strong>a <em>b</em></strong> <em>c</em> <s>d</s></p>",
    "(**a**), 中**文**字, **1.** b": "<p>(<strong>a</strong>), 中<strong>文</strong>字, <strong>1.</strong> b</p>",
    "`*a*` ``b`c`` \\*d\\*": "<p><code>*a*</code> <code>b`c</code> *d*</p>",
    "- a\n  - b\n- c\n\nd\ne": "<ul><li>a<ul><li>b</li></ul></li><li>c</li></ul><p>d<br>e</p>",
    "3. a\n   ```\n   \tx\n   ```\n4. b": "<ol start=3><li>a<pre><code>\tx</code></pre></li><li>b</li></ol>",
    "````md\n```\n# x\n````\n---": "<pre><code>```\n# x</code></pre><hr>",
    "```py\nif unfinished:\n\tpass": "<pre><code>if unfinished:\n\tpass</code></pre>",
    "> a\n> > b": "<blockquote><p>a</p><blockquote><p>b</p></blockquote></blockquote>",
    "| a | b |\n|---|--:|\n| `x\\|y` | 2 |": (
        "<table><thead><tr><th>a</th><th class=right>b</th></tr></thead>"
        "<tbody><tr><td><code>x|y</code></td><td class=right>2</td></tr></tbody></table>"
    ),
    "[*a*](https://x.test/b_(c)), or (http://x.test/d_(e)).": (
        "<p><a href=https://x.test/b_(c)><em>a</em></a>, or (<a href=http://x.test/d_(e)>http://x.test/d_(e)</a>).</p>"
    ),
}

LITERAL = (
    "x**2 + y**2",
    "(a+b)**2 + x**(n), 2*3*4, (a)*(b)*(c), a * b * c, **open",
    "snake_case_name, __init__.py, f(*args, **kwargs)",
    "src/*.py, lib/*.js and **/*.md",
    r"C:\Users\.ssh",
    r"C:\_work\*.txt and \\server\share\#1 and D:" + "\\",
    r"\(a_1\), \[ \frac{1}{2} \] and ^a\.b$",
    "&lt; is written so, and handlers[i](x) is a call",
    "[1]: https://x.test/source",
)

MARKUP = "<img src=x onerror=alert(1)><script>alert(1)</script><a href=javascript:alert(1)>&lt;</a>"
BAD_ADDRESSES = ("javascript:alert(1)", "JaVaScRiPt:alert(1)", "\x01javascript:alert(1)", "data:text/html,x", "/status")
FURNITURE = r'<button.*?</button>|</?div[^>]*>| (tabindex|title|target|rel)="[^"]*"|"'


def test_markdown(visit, chat):
    for written, expected in MARKDOWN.items():
        chat(written)
        assert re.sub(FURNITURE, "", visit.text.inner_html()) == expected
    chat("\n\n".join(LITERAL))
    assert visit.text.locator("p").all_text_contents() == list(LITERAL)


def test_a_hostile_answer_stays_text(visit, chat):
    links = " ".join(f"[x]({address})" for address in BAD_ADDRESSES)
    image = '![leak](https://x.test/"onclick="alert(1))'
    chat({"reasoning_content": MARKUP}, f"{MARKUP}\n\n{links}\n\n{image}", {"error": {"message": MARKUP}})
    assert visit.answer.text_content().count(MARKUP) == 3
    expect(visit.answer.locator("img, script, [onclick]")).to_have_count(0)
    expect(visit.answer.locator("a")).to_have_attribute("href", "https://x.test/%22onclick=%22alert(1)")


@exhaustive
def test_endless_nesting_and_unclosed_marks_do_not_break_the_page(visit, chat):
    chat("\n\n".join([*(marks * 10_000 + "x" for marks in ("> ", "- ", "**a ", "[", "`a", "_a ")), "The end."]))
    expect(visit.text).to_contain_text("The end.")


@pytest.mark.parametrize("is_plain_http", [False, True])
def test_code_and_the_raw_text_can_be_copied(visit, chat, is_plain_http):
    def pasted():
        visit.field.fill("")
        visit.field.press("ControlOrMeta+v")
        return visit.field.input_value()

    visit.page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    if is_plain_http:
        visit.page.evaluate("delete Navigator.prototype.clipboard")
    code = "all:\n\tcc *.c"
    written = f"A **makefile**:\n\n```make\n{code}\n```"
    chat(written)
    for button, expected in (("Copy code", code), ("Copy answer", written)):
        visit.button(button).click()
        expect(visit.button(button).locator("use")).to_have_attribute("href", re.compile("#done"))
        assert pasted() == expected
    visit.button("Raw text").click()
    assert visit.text.text_content() == written
