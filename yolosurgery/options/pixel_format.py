"""The value of --input: the pixel format that an exported graph takes."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, get_args

from yolosurgery.errors import RequestError
from yolosurgery.flags import flag
from yolosurgery.options.parsers import parse_list

InputWord = Literal["bgr", "0-255", "gray", "nhwc", "uint8"]


@dataclass(frozen=True)
class PixelFormat:
    """How a graph's input differs from float RGB in 0..1 with channels first. It is falsy if it does not differ."""

    words: tuple[str, ...] = ()

    @classmethod
    def parse(cls, given: str | Iterable[str] | None) -> "PixelFormat":
        """Read words such as "bgr,uint8", comma-separated or one by one. uint8 implies 0-255."""
        if given is None:
            return cls()
        known = get_args(InputWord)
        words = {str(word).lower() for word in parse_list(given, flag("--input"))}
        if unknown := sorted(words.difference(known)):
            raise RequestError(f"{flag('--input')} takes any of {', '.join(known)}, not {unknown[0]!r}.")
        if {"bgr", "gray"} <= words:
            raise RequestError(
                f"A gray image has no order of colours. Give {flag('--input')} only one of bgr and gray."
            )
        if "uint8" in words:
            words.add("0-255")
        return cls(tuple(word for word in known if word in words))

    def with_words(self, *words: InputWord) -> "PixelFormat":
        """Return this format with more words."""
        return PixelFormat.parse([*self.words, *words] or None)

    def channels_for(self, model_channels: int) -> int:
        """Return how many channels the graph takes, for a model that takes `model_channels`."""
        return 1 if "gray" in self else model_channels

    def __contains__(self, word: InputWord) -> bool:
        return word in self.words

    def __bool__(self) -> bool:
        return bool(self.words)

    def __str__(self) -> str:
        return ",".join(self.words)
