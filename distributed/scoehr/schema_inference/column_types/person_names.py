"""Test whether text values are person names, using Faker's name lists for all of its locales."""

import calendar
import pkgutil
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from itertools import chain
from types import ModuleType
from typing import Self

from scipy.special import bdtrc

MAX_NAME_TOKENS = 4
NULL_NAME_PROBABILITY = 0.1
"""Under the null hypothesis, the probability that a word such as `Christian` or `French` is a name in some locale."""
NULL_FULL_NAME_PROBABILITY = 0.01
NULL_SURNAME_PROBABILITY = 0.2
MAX_P_VALUE = 0.0101
_MAX_VALUE_LENGTH = 200

_INSTITUTION_PATTERN = re.compile(
    r"hospital|clinic|cent(er|re)|medical|health|county|city|wing|st|saint|san|disease|syndrome|university|trust"
)
_TECHNICAL_SUFFIX_PATTERN = re.compile(
    r"\w{3}(itis|osis|a?emia|pathy|tomy|plasty|scopy|ology|tion|sion|ism|ary|ive|ic|al|ia|us|is|ae|um|ella)$"
)
_SURNAME_PARTICLES = frozenset(
    {"de", "del", "della", "di", "da", "du", "van", "von", "der", "den", "la", "le", "al", "el", "bin"}
)
_CJK_NAME_PATTERN = re.compile(r"[\u3040-\u9fff\uac00-\ud7af]{2,5}")


@dataclass(frozen=True)
class Lexicon:
    """Sets of normalized tokens, as `split_normalized_words` returns them."""

    given_names: frozenset[str]
    surnames: frozenset[str]
    common_words: frozenset[str]
    proper_nouns: frozenset[str]
    """The common words that name languages, countries, states and months."""


@cache
def load_lexicon() -> Lexicon:
    """Build the lexicon from Faker's providers, which are imported on first use."""
    from faker.providers import date_time, person
    from faker.providers.address.en_US import Provider as AddressProvider
    from faker.providers.color.en_US import Provider as ColorProvider
    from faker.providers.lorem.en_US import Provider as WordProvider

    given_names: set[str] = set()
    surnames: set[str] = set()
    for provider in _iterate_providers(person):
        for attribute in dir(provider):
            names = getattr(provider, attribute)
            if re.search("(first|last).*names", attribute) and isinstance(names, tuple | list | dict):
                name_set = given_names if "first" in attribute else surnames
                name_set.update(split_normalized_words(" ".join(map(str, names))))
    words = [*WordProvider.word_list, *chain(*WordProvider.parts_of_speech.values()), *ColorProvider.safe_colors]
    proper_nouns = [
        *person.Provider.language_names,
        *AddressProvider.states,
        *(country for country in AddressProvider.countries if " " not in country),
        *calendar.month_name,
        *calendar.month_abbr,
        *(name for provider in _iterate_providers(date_time) for name in getattr(provider, "MONTH_NAMES", {}).values()),
    ]
    proper_noun_tokens = frozenset(split_normalized_words(" ".join(proper_nouns)))
    common_words = frozenset(split_normalized_words(" ".join(words))) | proper_noun_tokens
    return Lexicon(frozenset(given_names), frozenset(surnames), common_words, proper_noun_tokens)


def _iterate_providers(package: ModuleType) -> Iterator[type]:
    """Yield the provider class of each locale in the Faker `package`."""
    for module in pkgutil.iter_modules(package.__path__):
        yield import_module(f"{package.__name__}.{module.name}").Provider


def split_normalized_words(text: str) -> list[str]:
    """Return the words of `text` in lower case and without diacritics."""
    decomposed = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text.casefold()))
    return re.findall(r"[^\W\d_]+", unicodedata.normalize("NFC", decomposed))


@dataclass(frozen=True)
class PersonNameStatistics:
    """Counts over a column's distinct values."""

    value_count: int
    name_count: int
    """Values with a known name token and no vocabulary token."""
    full_name_count: int
    """Values with both a known given name and a known surname."""
    surname_count: int
    """Values that are a single known surname, even a short one or a common word such as `Hill`."""
    vocabulary_count: int
    """Values with a common word, a technical suffix or the name of an institution."""

    @classmethod
    def from_values(cls, values: Sequence[str]) -> Self:
        """Compute the counts over the distinct `values`."""
        lexicon = load_lexicon()
        name_count = 0
        full_name_count = 0
        vocabulary_count = 0
        name_tokens: set[str] = set()
        surnames: set[str] = set()
        for value in values:
            tokens = [token for token in _tokenize_name(value, lexicon) if token not in _SURNAME_PARTICLES]
            is_full_name = _is_full_name(tokens, lexicon)
            is_vocabulary = not is_full_name and any(_is_vocabulary_token(token, lexicon) for token in tokens)
            known_name_tokens = {token for token in tokens if _is_known_name(token, lexicon)}
            has_name = bool(known_name_tokens)
            name_tokens |= known_name_tokens
            if len(tokens) == 1 and tokens[0] in lexicon.surnames and tokens[0] not in lexicon.proper_nouns:
                surnames.add(tokens[0])
            full_name_count += is_full_name
            name_count += is_full_name or (has_name and not is_vocabulary and len(tokens) <= MAX_NAME_TOKENS)
            vocabulary_count += is_vocabulary
        # Values with the same name token, such as `Ward A` and `Ward B`, are not independent evidence.
        name_count = min(name_count, len(name_tokens))
        return cls(len(values), name_count, full_name_count, len(surnames), vocabulary_count)

    @property
    def name_fraction(self) -> float:
        return self.name_count / self.value_count

    @property
    def vocabulary_fraction(self) -> float:
        return self.vocabulary_count / self.value_count

    @property
    def has_person_names(self) -> bool:
        """Whether significantly more values are names than expected in a vocabulary."""
        has_many_full_names = self.full_name_count >= 0.2 * self.value_count
        if has_many_full_names and self._is_significant_count(self.full_name_count, NULL_FULL_NAME_PROBABILITY):
            return True
        if self.full_name_count == self.value_count:
            return True
        is_mostly_surnames = self.surname_count >= max(4, 0.8 * self.value_count)
        if is_mostly_surnames and self._is_significant_count(self.surname_count, NULL_SURNAME_PROBABILITY):
            return True
        is_mostly_names = self.name_fraction >= 0.3 and self.name_count > self.vocabulary_count
        return is_mostly_names and self._is_significant_count(self.name_count, NULL_NAME_PROBABILITY)

    def _is_significant_count(self, count: int, null_probability: float) -> bool:
        """Apply a one-sided binomial test to `count` successes in `value_count` trials."""
        return bool(bdtrc(count - 1, self.value_count, null_probability) <= MAX_P_VALUE)


def _tokenize_name(value: str, lexicon: Lexicon) -> list[str]:
    """Split `value` into tokens.

    A Chinese, Japanese or Korean name is split after its surname, and a username such as `jsmith` loses its initial.
    """
    if re.fullmatch("[A-Z]{3}", value):  # An abbreviation, such as ANA.
        return []
    tokens = split_normalized_words(value[:_MAX_VALUE_LENGTH])
    if len(tokens) != 1:
        return tokens
    token = tokens[0]
    if _CJK_NAME_PATTERN.fullmatch(token):
        for surname_length in (2, 1):
            if len(token) > surname_length and token[:surname_length] in lexicon.surnames:
                return [token[:surname_length], token[surname_length:]]
    elif value.islower() and len(token) > 5 and token[1:] in lexicon.surnames and token not in lexicon.common_words:
        return [token[1:]]
    return tokens


def _is_known_name(token: str, lexicon: Lexicon) -> bool:
    """Return whether `token` is a name in `lexicon`. ASCII tokens of one or two letters count as abbreviations."""
    is_long = len(token) > 2 or not token.isascii()
    return is_long and (token in lexicon.given_names or token in lexicon.surnames)


def _is_vocabulary_token(token: str, lexicon: Lexicon) -> bool:
    if _INSTITUTION_PATTERN.fullmatch(token) or (len(token) > 1 and token in lexicon.common_words):
        return True
    return not _is_known_name(token, lexicon) and bool(_TECHNICAL_SUFFIX_PATTERN.search(token))


def _is_full_name(tokens: Sequence[str], lexicon: Lexicon) -> bool:
    """Return whether `tokens` include a given name and a surname. One may be a common word, as in `John White`."""
    if not 2 <= len(tokens) <= MAX_NAME_TOKENS or any(_INSTITUTION_PATTERN.fullmatch(token) for token in tokens):
        return False
    words = [token for token in tokens if len(token) > 1 or not token.isascii()]
    if sum(word in lexicon.common_words for word in words) > 1:
        return False
    return any(
        given_name in lexicon.given_names and surname in lexicon.surnames
        for given_index, given_name in enumerate(words)
        for surname_index, surname in enumerate(words)
        if given_index != surname_index
    )
