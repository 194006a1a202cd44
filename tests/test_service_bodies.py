"""Request bodies that would otherwise be garbled, partly ignored or echoed at length."""

import io
import json

import numpy as np
import pytest
from helpers import random_bits, random_templates

import gpusearch as gs


def post_form(service, fields, filename=b"scan.npz"):
    codes, masks = gs.Population().templates([99]).unpack()
    np.savez(archive := io.BytesIO(), codes=codes, masks=masks, encoder="synthetic-short")
    parts = [(b'name="%s"' % name, value) for name, value in fields.items()]
    parts.append((b'name="file"; filename="%s"' % filename, archive.getvalue()))
    part_format = b"--boundary\r\nContent-Disposition: form-data; %s\r\n\r\n%s\r\n"
    content = b"".join(part_format % part for part in parts) + b"--boundary--\r\n"
    headers = {"Content-Type": "multipart/form-data; boundary=boundary"}
    return service.client.post("/enroll", content=content, headers=headers)


@pytest.mark.parametrize(
    ("fields", "filename"),
    [
        ({b"subject": "Иван".encode("cp1251")}, b"scan.npz"),
        ({b"id": "José".encode("latin-1")}, b"scan.npz"),
        ({}, "Иван.npz".encode("cp1251")),
    ],
)
def test_form_text_that_is_not_utf8_returns_422(start, fields, filename):
    service = start()
    response = post_form(service, fields, filename)
    assert (response.status_code, len(service.gallery)) == (422, 40)
    assert "UTF-8" in response.json()["error"]


@pytest.mark.parametrize(
    ("fields", "filename"),
    [({}, "Иван.npz".encode()), ({b"id": "Иван.npz".encode()}, "Иван.npz".encode("cp1251"))],
)
def test_form_text_in_utf8_is_stored_unchanged(start, fields, filename):
    service = start()
    response = post_form(service, {b"subject": "Иван".encode(), **fields}, filename)
    assert response.status_code == 200, response.text
    template = next(service.gallery.batches())[40]
    assert template.subjects == ["Иван"]
    assert template.ids[0].startswith("Иван.npz")


@pytest.mark.parametrize(
    ("path", "content"),
    [
        ("/delete", '{"ids": ["eye-1-0"], "ids": ["eye-2-0"]}'),
        ("/enroll", '{"templates": [{"subject": "ann", "subject": "bob"}]}'),
    ],
)
def test_repeated_json_key_returns_422(start, path, content):
    headers = {"Content-Type": "application/json"}
    response = start().client.post(path, content=content, headers=headers)
    assert response.status_code == 422
    assert "takes one value, but was given 2 times" in response.json()["error"]


@pytest.mark.parametrize("count", [100_000, 1_000_000])
def test_long_json_list_of_numbers_gets_a_short_error(start, count):
    service, numbers = start(), [0] * count
    upload = "numbers.json", json.dumps(numbers).encode()
    for request in {"json": numbers}, {"json": {"templates": numbers}}, {"files": {"file": upload}}:
        response = service.client.post("/enroll", **request)
        assert response.status_code in (413, 422)
        assert len(response.content) < 2000


@pytest.mark.parametrize("path", ["/identify", "/verify", "/enroll"])
def test_response_has_notices_of_axes_subjects_and_unused_keys(start, path):
    shape = 2, 8, 128
    codes, masks = random_bits(2, shape, seed=1)
    np.savez(archive := io.BytesIO(), codes=codes, masks=masks, subjects=["7", "07"], age=[3, 4])

    response = start(random_templates(3, shape)).post(path, files=[("a.npz", archive.getvalue())])

    axes_notice, subject_notice, key_notice = response["notices"]
    assert "longest axis at index 2" in axes_notice
    assert "'7' and '07'" in subject_notice
    assert "a.npz: 'age'" in key_notice
