"""Pictures in conversations: a vision tower's output takes the place of placeholder tokens.

The tower and the image processor are those of `transformers`. Only a vision-language model imports this folder.

    pictures.py   reading a picture from a file or from bytes
    records.py    which picture of a record belongs where in its messages
    config.py     the vision config, as it is read from and written to a folder of `transformers`
    processor.py  the tokens and the pixels that stand for a picture
    tower.py      the module that puts them into the decoder
"""

from importlib.util import find_spec

from minilm.errors import InputError

if not (find_spec("transformers") and find_spec("PIL")):
    raise InputError("a model that sees needs transformers and Pillow; run: pip install 'minilm[vision]'")
