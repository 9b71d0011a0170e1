"""From files as people save them to tiles, against `transformers`' own loading and processors."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from PIL import ExifTags, Image

from jetllama.engine.loading.model_loader import ModelLoader
from jetllama.errors import ConfigError, ImageError
from jetllama.images.reader import ImageReader
from tests import checkpoints as ck
from tests.images import pictures
from tests.images.pictures import claiming_size, data_url, noise, saved


def reader_of(folder, hosts=()):
    vision = ModelLoader.open(ck.small_config(folder)).checkpoint.config.vision
    reader = ImageReader(vision, max_images=1, allowed_hosts=hosts)
    return vision, lambda source: reader.read([source], "", lambda tokens: None)[0]


def turned(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return saved(noise(), "JPEG", exif=exif)


def half_clear():
    image = noise()
    image.putalpha(noise(seed=1).convert("L"))
    return image


OPAQUE = {
    "wide": saved(noise(301, 77)),
    "tall": saved(noise(33, 500)),
    "one pixel": saved(noise(1, 1)),
    "a line": saved(noise(2000, 1)),
    "progressive": saved(noise(), "JPEG", progressive=True),
    "cmyk": saved(noise().convert("CMYK"), "JPEG"),
    "grey": saved(noise().convert("L")),
    "black and white": saved(noise().convert("1")),
    "palette": saved(noise().quantize(16)),
    "animated": saved(noise(), "GIF", save_all=True, append_images=[noise(seed=1)]),
    **{kind: saved(noise(), kind) for kind in ("WEBP", "BMP", "AVIF")},
    **{f"orientation {each}": turned(each) for each in range(2, 9)},
}
TRANSPARENT = {
    "alpha": saved(half_clear()),
    "grey alpha": saved(half_clear().convert("LA")),
    "clear in a palette": saved(noise().quantize(16), transparency=3),
}


def oracle_pixels(folder, image):
    pixels = pictures.oracle_inputs(folder, pictures.asking(image))["pixel_values"].numpy()
    return pixels.reshape(-1, *pixels.shape[-3:]).transpose(0, 2, 3, 1)


def our_pixels(folder, data):
    vision, read = reader_of(folder)
    return np.stack(read(data).tiles) * vision.preprocessing.scale + vision.preprocessing.offset


@pytest.mark.parametrize("model", ["idefics3", "gemma3"])
def test_pixels_equal_those_of_transformers(model, request):
    folder = request.getfixturevalue(model)
    for name, data in OPAQUE.items():
        expected = oracle_pixels(folder, data_url(data))
        np.testing.assert_allclose(our_pixels(folder, data), expected, atol=1e-6, err_msg=name)


@pytest.mark.parametrize("name", TRANSPARENT)
def test_what_is_transparent_is_white(idefics3, name, tmp_path):
    (tmp_path / "image").write_bytes(TRANSPARENT[name])
    expected = oracle_pixels(idefics3, Image.open(tmp_path / "image"))
    np.testing.assert_allclose(our_pixels(idefics3, TRANSPARENT[name]), expected, atol=1e-6)


def test_sixteen_bits_are_scaled_and_not_clipped(gemma3):
    grey = noise().convert("L")
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    np.testing.assert_array_equal(our_pixels(gemma3, saved(deep)), our_pixels(gemma3, saved(grey)))


@pytest.mark.parametrize(
    ("key", "value"), [("image_std", [0.5, 0, 0.5]), ("image_mean", [None] * 3), ("resample", 9)]
)
def test_a_bad_setting_of_the_processor_is_named(gemma3, tmp_path, key, value):
    (tmp_path / "config.json").write_bytes((gemma3 / "config.json").read_bytes())
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({key: value}))
    with pytest.raises(ConfigError, match=f"preprocessor_config.json.* for {key}"):
        reader_of(tmp_path)


def test_damaged_metadata_does_not_spoil_an_image(gemma3):
    _, read = reader_of(gemma3)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation], exif[ExifTags.Base.Make] = 6, "Camera"
    # The maker's name under the number of ImageWidth, which should be an integer.
    mistyped = exif.tobytes().replace(b"\x01\x0f\x00\x02", b"\x01\x00\x00\x02")
    assert mistyped != exif.tobytes()
    assert read(saved(noise(), "JPEG", exif=mistyped)).digests == read(turned(6)).digests
    assert read(saved(noise(), exif=b"not EXIF data")).digests == read(saved(noise())).digests


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (saved(noise(), "JPEG")[:-300], "cut short"),
        (saved(noise())[:200], "cut short"),
        (b"%PDF-1.7", "one of these kinds: JPEG, PNG"),
        (b"", "one of these kinds"),
        (claiming_size(40_000, 25_000), "too many pixels"),
        (claiming_size(9000, 9000), "is 9000 by 9000 pixels"),
        (claiming_size(40_000, 1), "32768 on a side"),
        (bytes(33 << 20), "over the limit"),
        ("data:image/png;base64,abcde", "not valid base64"),
        ("data:image/svg+xml,<svg/>", "does not begin"),
        (f"file://{__file__}", "no file is read"),
        (__file__, "no file is read"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_bad_image_is_refused_with_its_cause(gemma3, source, message):
    _, read = reader_of(gemma3)
    refusal = read(source)
    assert isinstance(refusal, ImageError) and message in str(refusal)


@pytest.fixture
def host():
    """A web server's URL, and the paths that it has been asked for."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(302 if self.path == "/moved" else 200)
            self.send_header("location", "/image")
            self.end_headers()
            self.wfile.write(saved(noise()))

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}", asked
        server.shutdown()


def test_only_a_listed_host_is_asked_and_no_redirect_is_followed(gemma3, host):
    url, asked = host
    for hosts in ((), ("localhost",)):
        _, read = reader_of(gemma3, hosts)
        assert "allowed_media_domains" in str(read(f"{url}/image"))
    assert "is at '127.0.0.1'" in str(read(url.replace("//", "//localhost@")))
    assert not asked
    _, read = reader_of(gemma3, ["127.0.0.1"])
    assert read(f"{url}/image").digests == read(saved(noise())).digests
    assert "answered 302" in str(read(f"{url}/moved"))
    assert asked == ["/image", "/moved"]
