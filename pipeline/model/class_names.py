"""Class names by number, from the lists and mappings in which models and their files hold them."""

# Aliases in YAML can repeat one long name any number of times.
MAX_TOTAL_CHARACTERS = 4 << 20


def class_names(document: object) -> dict[int, str]:
    """The names in a parsed document, or a `ValueError`."""
    if isinstance(document, dict):
        # Hugging Face's config.json, and Ultralytics' data.yaml.
        document = document.get("id2label", document.get("names", document))
    if isinstance(document, list | tuple):
        document = dict(enumerate(document))
    if not isinstance(document, dict) or not all(str(key).isdecimal() for key in document):
        raise ValueError("expected a list of names, or names by class number")
    names = {int(key): _name(value) for key, value in document.items()}
    if max(names, default=0) >= 1 << 31:
        raise ValueError("a class number is far too large")
    if sum(map(len, names.values())) > MAX_TOTAL_CHARACTERS:
        raise ValueError("the names are far too long")
    # An escape can spell half of a character, which could not be published.
    "".join(names.values()).encode()
    return names


def _name(value: object) -> str:
    # Keras's imagenet_class_index.json has [synset, name].
    name = value[-1] if isinstance(value, list | tuple) and value else value
    if isinstance(name, list | tuple | dict | set):
        raise ValueError("expected a name for each class, not a list or a mapping")
    if name is None:
        raise ValueError("expected a name for each class, not null")
    return str(name)
