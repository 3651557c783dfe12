"""A stored report, ready to be served or published. It stays as it was written, but for its style and quotations.

Every report escapes the text in it, so the tags that are looked for here can only be its template's own.
"""

import html
import re

from marin.executor.planning.keys import without_secrets
from marin.report.templating import template_environment

_STYLE = re.compile(r"<style>.*?</style>", re.DOTALL)
_SETTING = re.compile(r"(?<=<tr><th>)([\w.]+)(</th><td>)([^<]*)(?=</td></tr>)")
# Documents of the corpus, and what a model wrote, which may repeat them.
_QUOTING = re.compile(
    r"<details>\s*<summary>Sample documents</summary>.*?(?=</section>)"
    r"|<h3>Rollouts</h3>.*?(?=</section>)"
    r"|(?<=<h2>Sample completions</h2>).*?(?=</section>)",
    re.DOTALL,
)
_QUOTATION = re.compile(r"<pre\b.*?</pre>", re.DOTALL)  # the rest: a task's first prompt, and an answer to it
_LEFT_OUT = '<p class="soft small spaced">Quoted text was not published.</p>'


def reissued(page: str, *, home: str, quotes: bool, public: bool) -> str:
    """The page in the present style, with a link to `home`. A `public` one hides credentials in its settings."""
    style = template_environment("marin.report").get_template("style.html").render()
    page = _STYLE.sub(lambda _: style, page, count=1)
    page = page.replace("<main>", f'<main>\n<nav><a href="{html.escape(home)}">← All experiments</a></nav>', 1)
    if public:
        page = _SETTING.sub(_without_secret, page)
    if quotes:
        return page.replace("<pre>", '<pre class="sample">')  # which publishing leaves as it is
    return _QUOTATION.sub(_LEFT_OUT, _QUOTING.sub(_LEFT_OUT, page))


def _without_secret(row: re.Match[str]) -> str:
    name, between, value = row.groups()
    return name + between + html.escape(without_secrets(html.unescape(value), name.rpartition(".")[2]))
