"""The encodings in which a config, a secret, a labels file or a spreadsheet may be saved."""

from codecs import BOM_UTF16_BE, BOM_UTF16_LE, BOM_UTF32_BE, BOM_UTF32_LE


def decode_text(content: bytes, *, otherwise: str = "cp1252") -> str:
    """Decode by the byte-order mark, or as UTF-8, or else as `otherwise`. This never raises."""
    encoding = "utf-8-sig"
    if content.startswith((BOM_UTF32_LE, BOM_UTF32_BE)):
        encoding = "utf-32"
    elif content.startswith((BOM_UTF16_LE, BOM_UTF16_BE)):
        encoding = "utf-16"
    try:
        return content.decode(encoding)
    except UnicodeDecodeError:
        return content.decode(otherwise if encoding == "utf-8-sig" else encoding, errors="replace")
