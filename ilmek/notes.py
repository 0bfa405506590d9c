"""Adding ilmek's context to a user's exception, which is raised as it is."""


def add_note(error: BaseException, note: str) -> None:
    # Not BaseException.add_note, which a frozen dataclass refuses.
    notes = vars(error).setdefault("__notes__", [])
    if note not in notes:
        notes.append(note)
