"""Nouns that agree with their numbers, for messages."""


def plural(count: int, noun: str) -> str:
    return noun if count == 1 else f"{noun}{'es' if noun.endswith('ch') else 's'}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {plural(count, noun)}"
