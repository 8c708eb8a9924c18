"""Text from a job is shown as it is spelt, and nothing in it is obeyed."""

import sys
import unicodedata
from pathlib import Path

import django
import pytest
from rich._emoji_codes import EMOJI

from lazaretto.formatting.records import describe
from lazaretto.formatting.text import plain


def test_every_emoji_that_rich_knows_is_shown_as_it_is():
    assert any("\u200d" in each for each in EMOJI.values())
    assert any("\U000e007f" in each for each in EMOJI.values())
    assert [name for name, emoji in EMOJI.items() if plain(f"a{emoji}b") != f"a{emoji}b"] == []


@pytest.mark.parametrize("language", ["fa", "ml", "kn"])
def test_the_words_of_djangos_translations_are_shown_as_they_are(language):
    path = Path(django.__file__).parent / f"conf/locale/{language}/LC_MESSAGES/django.po"
    words = path.read_text("utf-8").split()
    joined = [word for word in words if {"\u200c", "\u200d"} & set(word)]
    assert joined
    assert [*map(plain, joined)] == joined


def test_between_ascii_letters_nothing_invisible_is_kept():
    for character in map(chr, range(sys.maxunicode + 1)):
        is_drawn = unicodedata.name(character, "").startswith(("ARABIC", "SYRIAC"))
        if unicodedata.category(character) in ("Cc", "Cf", "Cs", "Zl", "Zp") and not is_drawn:
            assert plain(f"a{character}b") == f"a{ascii(character)[1:-1]}b"


@pytest.mark.parametrize(
    "obeyed", "\x1b\x9b\r\n\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069"
)
def test_controls_and_overrides_are_escaped_within_persian_too(obeyed):
    word = "\u200c".join(["می", "نویسم"]) + "\u200f"
    assert plain(word + obeyed + word) == word + ascii(obeyed)[1:-1] + word


def test_a_flag_cannot_carry_hidden_text():
    hidden = "".join(chr(0xE0000 + ord(letter)) for letter in "hiddenwords\x7f")
    assert plain(f"🏴{hidden}").isprintable()


def test_an_output_in_a_line_of_the_log_keeps_its_letters():
    place = {"part": "unit", "stage": "s", "unit": 1}
    assert "نامه" in describe({"kind": "saved", "place": place, "data": {"value": "نامه"}})
