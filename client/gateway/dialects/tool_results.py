"""A tool's result, as a model that reads only text can take it."""

PICTURE_NOTE = "[A picture was left out, because this model reads only text.]"
_FILE_NOTE = "[A file was left out, because this model reads only text.]"


def text_only(content: object) -> object:
    """Put a note in place of each picture or file. A result stays in the history, so refusing it would end the chat."""
    return [_text_part(part) for part in content] if isinstance(content, list) else content


def _text_part(part: object) -> object:
    match part:
        case {"type": "image" | "image_url" | "input_image"}:
            return PICTURE_NOTE
        case {"type": "document" | "file" | "input_file"}:
            return _FILE_NOTE
    return part
