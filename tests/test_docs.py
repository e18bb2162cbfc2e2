"""The manual's configs load, and its links lead somewhere."""

import contextlib
import itertools
import json
import os
import re
import shutil
from unittest import mock
from urllib.parse import unquote, urlsplit

from markdown_it import MarkdownIt

from hairproxy.auth.development import ensure_key_pair
from hairproxy.config.load import json_schema
from hairproxy.config.values import ConfigError
from hairproxy.gateway.plan import prepare
from tests.support.case import FolderCase
from tests.support.keys import Authority
from tests.support.processes import ROOT

MANUAL = sorted(ROOT.glob("docs/**/*.md"))
PAGES = {
    page: MarkdownIt().enable("table").parse(page.read_text())
    for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *MANUAL]
}
CONFIG_KEYS = json_schema()["$defs"]["ConfigFile"]["properties"]
# A block that starts with a key of the config, with or without the brace before it.
LIKE_A_CONFIG = re.compile(r'\s*\{?\s*"(' + "|".join(map(re.escape, CONFIG_KEYS)) + r')"\s*:')


def tokens(*types):
    """Each token of these types in any page, with its page and where it stands."""
    for page, blocks in PAGES.items():
        for block in blocks:
            for token in [block, *(block.children or ())]:
                if token.type in types:
                    yield page, f"{page.relative_to(ROOT)}:{block.map[0] + 1}", token


def is_json(block):
    return block.info.strip().lower().startswith("json")


def anchors(page):
    """As GitHub makes them from the headings."""
    found, blocks = [], PAGES[page]
    for opening, title in itertools.pairwise(blocks):
        if opening.type == "heading_open":
            text = "".join(one.content for one in title.children)
            found.append(re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-"))
    return {f"{one}-{n}" if n else one for one in found for n in range(found.count(one))}


def links():
    """Each relative link and picture: where it stands, its file and its anchor."""
    for page, where, token in tokens("link_open", "image"):
        url = urlsplit(token.attrs.get("href") or token.attrs["src"])
        if not url.scheme:
            file = (page.parent / unquote(url.path)).resolve() if url.path else page
            yield where, file, unquote(url.fragment)


class Configs(FolderCase):
    def setUp(self):
        """Work in a folder that has the files which the manual has its reader make."""
        super().setUp()
        shutil.copytree(ROOT / "etc", self.folder / "etc")
        shutil.copy(ROOT / "etc/servers/workflows/blur.json", self.folder)
        ensure_key_pair(self.folder / "keys")
        self.key, self.chain = Authority(self.folder).issue("site")

    def load(self, text):
        """Check it as a start does. Only the secrets and the certificate are made up."""
        text = re.sub(r"/[\w/]+/privkey\.pem", self.key, text)
        text = re.sub(r"/[\w/]+/fullchain\.pem", self.chain, text)
        text = re.sub(r'\{"file": "/[^"]*"\}', '{"env": "FROM_A_FILE"}', text)
        names = re.findall(r'"env": "(\w+)"', text)
        secrets = {name: f"{number:032}" for number, name in enumerate(names)}
        secrets["REDIS_URL"] = "redis://127.0.0.1"
        if not {"workers", "upstreams"} & json.loads(text).keys():  # It shows one section.
            text = text.replace("{", '{"workers": ["http://127.0.0.1:1"],', 1)
        file = self.folder / "config.json"
        file.write_text(text)
        with mock.patch.dict(os.environ, secrets), contextlib.chdir(self.folder):
            prepare(file)

    def test_every_json_block_is_a_config_that_loads(self):
        blocks = [(where, one.content) for _, where, one in tokens("fence") if is_json(one)]
        self.assertGreater(len(blocks), 10)
        faults = []
        for where, text in blocks:
            try:
                self.load(text)
            except (ConfigError, ValueError) as error:
                faults.append(f"{where}: {error}")
        self.assertEqual(faults, [])

    def test_no_config_is_in_a_block_of_another_kind(self):
        unmarked = [
            where
            for _, where, block in tokens("fence", "code_block")
            if not is_json(block) and any(map(LIKE_A_CONFIG.match, block.content.splitlines()))
        ]
        self.assertEqual(unmarked, [], f"mark these as json, so that they are loaded: {unmarked}")


class Links(FolderCase):
    def test_every_linked_file_exists(self):
        self.assertEqual([f"{at}: {file}" for at, file, _ in links() if not file.exists()], [])

    def test_every_anchor_is_a_heading(self):
        broken = [
            f"{where}: {file.name}#{anchor}"
            for where, file, anchor in links()
            if anchor and (file not in PAGES or anchor not in anchors(file))
        ]
        self.assertEqual(broken, [])

    def test_the_readme_links_to_every_page(self):
        linked = {file for where, file, _ in links() if where.startswith("README.md")}
        self.assertEqual([page.name for page in MANUAL if page not in linked], [])
