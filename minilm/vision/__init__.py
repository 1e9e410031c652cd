"""Pictures in conversations: a vision tower's output takes the place of placeholder tokens.

The tower and the image processor are those of `transformers`. Only a model that sees loads anything of this folder.

    pictures.py   a file or some bytes, as a person sees them
    records.py    which picture of a record belongs where in its messages
    sight.py      what a model's config.json says of its vision, coming in and going out
    processor.py  the tokens and the pixels that stand for a picture
    tower.py      the module that puts them into the decoder
"""

from importlib.util import find_spec

from minilm.errors import InputError

if not (find_spec("transformers") and find_spec("PIL")):
    raise InputError("a model that sees needs transformers and Pillow; run: pip install 'minilm[vision]'")
