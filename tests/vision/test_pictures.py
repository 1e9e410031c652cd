"""Pictures as people save them, and records as people write them."""

import base64
import io
import json
import re

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from minilm import InputError, Trainer
from minilm.vision import pictures
from minilm.vision.pictures import Picture
from tests.finetune.parts import turns, write_records
from tests.helpers import curve, fit
from tests.vision.parts import noise


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def two_colours(mode="RGB", left="red", right="blue"):
    image = Image.new("RGB" if mode != "RGBA" else mode, (48, 32), left)
    image.paste(right, (24, 0, 48, 32))
    return image.convert(mode)


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


RED, BLUE, WHITE, GREY = (255, 0, 0), (0, 0, 255), (255, 255, 255), (128, 128, 128)
HIDDEN = two_colours("RGBA", (0, 0, 0, 0), "blue")


@pytest.mark.parametrize(
    ("content", "left", "right"),
    [
        *((saved(two_colours(), kind), RED, BLUE) for kind in ("JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")),
        *((saved(HIDDEN, kind), WHITE, BLUE) for kind in ("PNG", "WEBP", "GIF", "TIFF")),
        (saved(two_colours("RGBA", (0, 0, 0, 127), "blue")), GREY, BLUE),
        (saved(two_colours("RGBA", (0, 0, 0, 0), "grey").convert("LA")), WHITE, GREY),
        (saved(two_colours(), transparency=RED), WHITE, BLUE),
        (saved(two_colours("L", "grey", "white"), "JPEG"), GREY, WHITE),
        (saved(Image.fromarray(np.asarray(two_colours("L", "grey", "white")).astype(np.uint16) * 257)), GREY, WHITE),
        *((saved(two_colours("CMYK"), kind), RED, BLUE) for kind in ("JPEG", "TIFF")),
        *(
            (saved(two_colours().rotate(90, expand=True), kind, exif=exif(6)), RED, BLUE)
            for kind in ("JPEG", "PNG", "WEBP", "TIFF")
        ),
        (saved(two_colours().rotate(180), "JPEG", exif=exif(3)), RED, BLUE),
    ],
    ids=lambda value: (
        f"{Image.open(io.BytesIO(value)).format}-{Image.open(io.BytesIO(value)).mode}"
        if isinstance(value, bytes)
        else ""
    ),
)
def test_a_picture_comes_out_as_a_person_sees_it(content, left, right):
    for given in (content, Image.open(io.BytesIO(content))):
        picture = Picture.of(given, [])
        image = picture.read()
        assert (image.mode, image.size, picture.size()) == ("RGB", (48, 32), (48, 32))
        assert [*image.getpixel((6, 16)), *image.getpixel((42, 16))] == pytest.approx([*left, *right], abs=6)


def question(text, *parts):
    return [
        {"role": "user", "content": [*parts, {"type": "text", "text": text}]},
        {"role": "assistant", "content": [{"type": "text", "text": f"It is {text}"}]},
    ]


def test_every_way_to_give_a_picture_trains_alike(seeing, tmp_path):
    (tmp_path / "data/pics").mkdir(parents=True)
    folder, names = tmp_path / "data", [f"pics/图 {number}.png" for number in range(6)]
    for number, name in enumerate(names):
        noise(24, 16, number).save(folder / name)
    raw = {name: (folder / name).read_bytes() for name in names}
    texts = {name: turns(f"<image>{number}", f"It is {number}") for number, name in enumerate(names)}

    def each(make):
        return [make(name, str(number)) for number, name in enumerate(names)]

    def url(name):
        return {"url": f"data:image/png;base64,{base64.b64encode(raw[name]).decode()}"}

    shapes = {
        "listed": each(lambda name, _: {"messages": texts[name], "images": [name]}),
        "windows": each(lambda name, _: {"messages": texts[name], "images": [name.replace("/", "\\")]}),
        "llava": each(lambda name, _: {"conversations": texts[name], "image": str(folder / name)}),
        "alpaca": each(lambda name, n: {"instruction": f"<image>{n}", "output": f"It is {n}", "images": [name]}),
        "bare parts": each(lambda name, n: {"messages": question(n, {"type": "image"}), "images": [name]}),
        "parts": each(lambda name, n: {"messages": question(n, {"type": "image", "image": name})}),
        "openai": each(lambda name, n: {"messages": question(n, {"type": "image_url", "image_url": url(name)})}),
    }
    files = [write_records(folder / f"{shape}.jsonl", records) for shape, records in shapes.items()]
    cells = each(
        lambda name, n: {"messages": question(n, {"type": "image"}), "images": [{"bytes": raw[name], "path": None}]}
    )
    pq.write_table(pa.Table.from_pylist(cells), folder / "cells.parquet")
    column = datasets.Dataset.from_list(each(lambda name, _: {"messages": texts[name], "image": str(folder / name)}))
    column = column.cast_column("image", datasets.Image())
    column.save_to_disk(folder / "saved")
    entry = {
        "file_name": "sub/a.jsonl",
        "formatting": "sharegpt",
        "columns": {"messages": "messages", "images": "pics"},
    }
    (folder / "dataset_info.json").write_text(json.dumps({"mine": entry}))
    (folder / "sub").mkdir()
    write_records(folder / "sub/a.jsonl", each(lambda name, _: {"messages": texts[name], "pics": [name]}))
    files += [folder / "cells.parquet", folder / "saved", f"{folder}/dataset_info.json:mine"]

    one_step = {"max_steps": 1, "global_batch_size": 1, "max_seq_len": 400}  # which holds them all, in any order
    losses = [curve(fit(seeing(name=str(at), data_path=file, **one_step)))[0]["loss"] for at, file in enumerate(files)]
    losses.append(Trainer(seeing(**one_step), data=column).fit().loss)
    assert losses == pytest.approx([losses[0]] * len(losses), rel=1e-5)


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        ({"images": ["gone.png"]}, "file is missing"),
        ({"images": ["."]}, "file is missing"),
        ({"images": ["a\0b"]}, "file is missing"),
        *(({"images": [name]}, "is broken") for name in ("cut.png", "cut.jpg", "empty.png", "text.png")),
        ({"images": ["large.png"]}, "has over 90,000 pixels"),
        ({"images": ["thin.png"]}, "over 200 times as long"),
        ({"images": ["http://localhost:1/a.png"]}, "none is fetched"),
        ({"images": [7]}, "neither a path nor bytes"),
        ({"images": []}, "more <image> placeholders than pictures"),
        ({"images": ["a.png", "a.png"]}, "more pictures than <image> placeholders"),
        ({"images": ["a.png"], "videos": ["a.mp4"]}, "has a video"),
        ({"messages": question("?", {"type": "video", "video": "a.mp4"})}, "has a video"),
        ({"images": ["a.png"], "messages": turns("Draw", "<image>")}, "a picture is in an answer"),
    ],
    ids=str,
)
def test_a_bad_picture_is_a_bad_record_named_by_its_line(seeing, tmp_path, monkeypatch, caplog, record, reason):
    monkeypatch.setattr(pictures, "MAX_PIXELS", 90_000)
    png, jpeg = (saved(noise(64, 64), kind) for kind in ("PNG", "JPEG"))
    files = {"a.png": png, "cut.png": png[:-900], "cut.jpg": jpeg[:-900], "empty.png": b"", "text.png": b"<html>"}
    files |= {"large.png": saved(Image.new("L", (301, 300))), "thin.png": saved(Image.new("L", (402, 2)))}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    good = {"messages": turns("<image>?", "a cat"), "images": ["a.png"]}
    file = write_records(tmp_path / "data.jsonl", [good, good, good | record, good])
    named = rf"{re.escape(str(file))}, line 3: .*{reason}"
    fit(seeing(data_path=file, max_steps=1))
    assert re.search(named, caplog.text)
    with pytest.raises(InputError, match=named):
        Trainer(seeing(name="many", data_path=write_records(file, [good, good, *[good | record] * 10])))
