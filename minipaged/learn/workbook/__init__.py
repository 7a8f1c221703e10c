"""The edition of the course in which the learner writes the parts."""

# Of all that is stored in a learner's folder: the lesson files, `.unsaved/` and `my_engine/`.
FORMAT = 1


def require_known_format(version: object, what: object) -> None:
    if version != FORMAT:
        raise ValueError(
            f"{what} has workbook format {version!r}, and this minipaged knows only {FORMAT}. "
            "Upgrade minipaged."
        )
