"""The service answers as the library and the commands do."""

import base64
import io
import json
import re

import numpy as np
import pytest
from helpers import contents, random_templates
from PIL import Image
from scipy.io import savemat
from services import EYES, records, samples

import gpusearch as gs
from gpusearch.answers import comparison_record
from gpusearch.imaging import synthetic_eye
from gpusearch.service import description, schemas

ODD_IDS = ["a/b/../c", "Zoë 李", "=cmd()", "<script>", " 007 ", "%2F?#", "\x1b[31m", '@"x";']


def png(identity, sample):
    Image.fromarray(synthetic_eye(identity, sample).image).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def file_of(templates, path):
    gs.write_templates(path, templates)
    return path.name, path.read_bytes()


def test_identify_gives_the_commands_json(start, run, tmp_path):
    service, probes = start(), EYES.templates([3, 99], sample=1)
    upload = file_of(probes, tmp_path / "probes.npz")
    printed = run("identify", service.gallery.path, "probes.npz", "--top", 3, "--format", "json")
    expected = json.loads(printed.out) | {"rejected": [], "notices": []}
    expected["results"] = [result | {"generation": 1} for result in expected["results"]]

    assert service.post("/identify", probes, top=3) == expected
    assert service.post("/identify", files=[upload], top=3) == expected
    assert [result["candidates"][0]["match"] for result in expected["results"]] == [True, False]
    schemas.Identified.model_validate(expected)


def test_codes_are_numpys_packed_bits_whatever_their_length(start):
    enrolled = random_templates(5, (3, 31, 1))
    code, mask = (base64.encodebytes(np.packbits(bits[2])).decode() for bits in enrolled.unpack())

    (result,) = start(enrolled).post("/identify", [{"code": code, "mask": mask}])["results"]

    best = result["candidates"][0]
    assert (result["probe"], best["id"], best["distance"]) == ("1", enrolled.ids[2], 0)


@pytest.mark.parametrize("device", ["emulated-and-batch"], indirect=True)
def test_a_card_serves_searches_and_the_screen(start, device):
    enrolled = random_templates(20)
    service = start(enrolled, device=device, screened=True)

    service.post("/enroll", enrolled[3].with_labels(ids=["alias"]), status=409)
    answer = service.post("/identify", enrolled[:2])

    with gs.Searcher(service.gallery, device="reference") as reference:
        assert answer["results"] == records(reference.identify(enrolled[:2]))
    assert answer["device"].startswith("gpu")


def test_images_are_enrolled_identified_and_verified(start):
    service = start(gs.encode_image(synthetic_eye(1).image, id="first"))
    files = [("a.PNG", png(2, 0)), ("b.png", png(3, 0))]
    labels = {"id": ["ada/L", "bo"], "subject": ["Ada", "Bo"], "eye": "left"}
    assert service.post("/enroll", files=files, **labels)["added"] == 2
    stored = contents(service.gallery)[1]
    encoded = gs.encode_image(synthetic_eye(2).image, id="ada/L")
    assert [stored] == contents(encoded.with_labels(subjects=["Ada"], eyes=["L"]))

    probe = png(2, 1)
    by_form = service.post("/identify", files=[("probe.png", probe)], all_matches="true")
    as_json = [{"id": "probe.png", "image": base64.b64encode(probe).decode()}]
    assert service.post("/identify", as_json, all_matches=True) == by_form
    assert [found["id"] for found in by_form["results"][0]["candidates"]] == ["ada/L"]
    assert service.post("/verify", as_json, against_subject="Ada")["match"]
    assert not service.post("/verify", files=files)["match"]


def test_bare_bytes_are_an_image_and_blank_fields_are_left_out(start):
    service, probe = start(gs.encode_image(synthetic_eye(1).image, id="first")), png(1, 1)
    expected = service.post("/verify", files=[("a.png", probe)], against_id="first")
    blanks = dict.fromkeys(["against_subject", "fmr", "threshold", "encoder", "id", "eye"], "")

    form = {"files": {"file": probe}, "data": blanks | {"against_id": "first"}}
    assert service.client.post("/verify", **form).json() == expected | {"a": "upload"}
    assert "needs an id" in service.post("/enroll", files=[("blob", probe)], status=422)["error"]
    assert service.post("/enroll", files=[("blob", probe)], id="second")["added"] == 1


def test_a_client_that_offers_http2_is_heard(start):
    service = start()
    service.client.headers.update({"Connection": "Upgrade", "Upgrade": "h2c"})
    assert service.post("/identify", EYES.templates([3]))["results"]


def test_other_tools_files_are_read(start, tmp_path):
    enrolled = random_templates(3, (16, 8, 2, 2), encoder="open-iris")
    service = start(enrolled)
    for name in "t.json", "t.ndjson":
        answer = service.post("/identify", files=[file_of(enrolled, tmp_path / name)])
        assert answer["results"] == records(service.searcher.identify(enrolled))

    bits = np.random.default_rng(0).random((20, 480)) < 0.5
    savemat(path := tmp_path / "masek.mat", {"template": bits, "mask": np.zeros_like(bits)})
    answer = start(gs.read_templates(path)).post("/identify", files=[("m.mat", path.read_bytes())])
    assert answer["results"][0]["candidates"][0]["distance"] == 0


def test_a_file_of_no_known_encoder_needs_it_named(start):
    service, (codes, masks) = start(), EYES.templates([3]).unpack()
    np.savez(file := io.BytesIO(), codes=codes, masks=masks)
    files = [("bare.npz", file.getvalue())]

    assert "encoder=synthetic-short" in service.post("/identify", files=files, status=422)["error"]
    assert service.post("/identify", files=files, encoder="synthetic-short")["results"]
    service.post("/identify", EYES.templates([3]), encoder="other", status=422)


def test_verify_decides_as_compare_does(start):
    service = start(score="raw", max_shift=3)
    enrolled, mate, stranger = EYES.templates([3]), *EYES.templates([3, 99], sample=1)
    for probe in mate, stranger:
        for decision in {}, {"fmr": 0.01}, {"threshold": 0.1}:
            result = gs.compare(probe, enrolled, score="raw", max_shift=3, **decision)
            expected = comparison_record(probe.ids[0], "eye-3-0", result)
            expected |= {"compared": 1, "notices": []}
            both = gs.Templates.concatenate([probe, enrolled])
            assert service.post("/verify", both, **decision) == expected | {"generation": None}
            result = gs.compare(probe, enrolled, searcher=service.searcher, **decision)
            expected = comparison_record(probe.ids[0], "eye-3-0", result) | {"compared": 1}
            for claim in {"against_id": "eye-3-0"}, {"against_subject": "eye-3"}:
                answer = service.post("/verify", probe, **claim, **decision)
                assert answer == expected | {"generation": 1, "notices": []}
    schemas.Verified.model_validate(answer)
    service.post("/verify", mate, status=422)
    service.post("/verify", both, against_id="eye-3-0", status=422)
    service.post("/verify", mate, against_id="eye-3", status=404)
    service.post("/verify", mate, against_subject="", status=404)


def test_a_subjects_templates_share_the_rate_and_the_other_eye_is_left_out(start):
    own = EYES.templates([1, 2, 3, 4]).with_labels(subjects=["ada"] * 4, eyes=["L", "L", "R", ""])
    service, probe = start(own), EYES.templates([2], sample=1).with_labels(eyes=["L"])
    service.post("/delete", ids=["eye-4-0"])

    answer = service.post("/verify", probe, against_subject="ada", fmr=1e-4)

    expected = comparison_record("eye-2-1", "eye-2-0", gs.compare(probe, own[1], fmr=5e-5))
    assert answer == expected | {"compared": 2, "generation": 2, "notices": []}
    service.post("/delete", ids=["eye-1-0", "eye-2-0"])
    error = service.post("/verify", probe, against_subject="ada", status=404)["error"]
    assert "other eye" in error


def test_any_id_comes_back_unchanged(start, tmp_path):
    service = start()
    odd = EYES.templates(range(100, 108)).with_labels(ids=ODD_IDS, subjects=ODD_IDS)
    schemas.Enrolled.model_validate(service.post("/enroll", odd[:4]))
    files = [
        file_of(one, tmp_path / f"{n}.npz") for n, one in enumerate(EYES.templates(range(104, 108)))
    ]
    service.post("/enroll", files=files, id=ODD_IDS[4:], subject=ODD_IDS[4:])

    response = service.client.post("/identify", json={"templates": samples(odd)})
    assert response.text.strip().isprintable()
    best = [result["candidates"][0] for result in response.json()["results"]]
    assert [(found["id"], found["subject"]) for found in best] == [(name, name) for name in ODD_IDS]
    assert service.post("/verify", odd[0], against_id=ODD_IDS[0])["match"]
    assert service.post("/delete", ids=ODD_IDS[:4]) == {"deleted": 4, "generation": 4}
    form = [("ids", (None, name)) for name in ODD_IDS[4:]]
    assert service.client.post("/delete", files=form).json()["deleted"] == 4


def test_an_enrolment_is_whole_or_nothing_and_safe_to_repeat(start):
    service, (good, other) = start(), samples(EYES.templates([50, 51]))
    blank = other | {"id": "blank", "mask": base64.b64encode(bytes(256)).decode()}
    short = other | {"id": "short", "code": "AAAA"}

    service.post("/enroll", [good, blank], status=422)
    service.post("/enroll", [good, short], status=422)
    service.post("/enroll", [good, {"code": other["code"], "mask": other["mask"]}], status=422)
    clash = service.post("/enroll", [good, other | {"id": "eye-1-0"}], status=409)
    assert [rejected["input"] for rejected in clash["rejected"]] == ["eye-1-0"]
    assert "--" not in clash["error"]
    service.post("/delete", ids=["eye-1-0", "nobody"], status=404)
    for status, cause, sent in [
        (422, "short", [short, blank]),
        (409, "eye-1-0", [short, blank, other | {"id": "eye-1-0"}]),
    ]:
        refused = service.post("/enroll", sent, skip_failed=True, status=status)
        assert refused["error"].startswith(cause)
        assert [rejected["input"] for rejected in refused["rejected"]] == [s["id"] for s in sent]
    assert (len(service.gallery), service.gallery.info().generation) == (40, 1)

    answer = service.post("/enroll", [good, blank, short], skip_failed=True)
    assert answer["added"] == 1
    assert {rejected["input"] for rejected in answer["rejected"]} == {"blank", "short"}
    again = service.post("/enroll", [good])
    assert (again["added"], again["unchanged"], again["generation"]) == (0, 1, 2)


def test_the_duplicate_screen_uses_the_loaded_gallery(start, monkeypatch, make_gallery):
    service, mate = start(screened=True), EYES.templates([3], sample=1)
    monkeypatch.setattr("gpusearch.duplicates.screen.Searcher", None)

    refused = service.post("/enroll", mate.with_labels(subjects=["impostor"]), status=409)
    assert "a duplicate of eye-3-0" in refused["error"]
    assert service.post("/enroll", mate)["added"] == 1

    twins = EYES.templates([70] * 6).with_labels(ids=list("abcdef"), subjects=list("abcdef"))
    racing = [
        service.pool.submit(service.client.post, "/enroll", json={"templates": [twin]})
        for twin in samples(twins)
    ]
    assert sorted(each.result().status_code for each in racing) == [200] + [409] * 5
    with pytest.raises(gs.InputError, match="not one of"):
        make_gallery(mate).enroll(twins, screen=gs.DuplicateScreen(searcher=service.searcher))


def test_an_empty_gallery_and_a_blank_probe_have_no_candidates(start):
    service, probe = start(), samples(EYES.templates([3]))
    blank = [probe[0] | {"mask": base64.b64encode(bytes(256)).decode()}]
    response = service.client.post("/identify", json={"templates": blank})
    answer = json.loads(response.text, parse_constant=pytest.fail)
    assert answer["results"][0]["candidates"] == []
    assert "inverted" in answer["notices"][0]
    assert service.post("/verify", blank, against_id="eye-3-0")["score"] is None

    service.post("/delete", ids=EYES.templates(range(40)).ids)
    (result,) = service.post("/identify", probe, all_matches=True)["results"]
    assert (result["threshold"], result["compared"], result["candidates"]) == (None, 0, [])


def test_a_gallery_that_starts_empty_is_filled(start, tmp_path):
    probe = EYES.templates([3], sample=1)
    service = start(gs.Gallery.create(tmp_path / "new", layout=probe.layout), screened=True)
    service.post("/verify", probe, against_subject="eye-3", status=404)
    service.post("/enroll", EYES.templates([3]))
    assert service.post("/identify", probe)["results"][0]["candidates"][0]["match"]


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"tpo": 3}, "no field tpo; there are .*top"),
        ({"top": 0}, "top: "),
        ({"top": "3"}, "top: "),
        ({"fpir": 1}, "fpir: "),
        ({"top": 3, "all_matches": True}, "not both"),
        ({"threshold": 0.3}, "started with --score"),
        ({"templates": []}, "no samples"),
        ({"templates": [{"code": "AAAA"}]}, "and its mask"),
        ({"templates": [{"image": "?"}]}, "not base64"),
        ({"templates": [{"path": "probe.png"}]}, "no field templates.0.path"),
    ],
)
def test_a_mistake_is_named(start, fields, said):
    body = {"templates": samples(EYES.templates([3]))} | fields
    answer = start().post("/identify", **body, status=422)
    assert re.search(said, schemas.Error.model_validate(answer).error)


def test_mistakes_in_forms_and_addresses_are_named(start, tmp_path):
    service, file = start(), file_of(EYES.templates([3]), tmp_path / "p.npz")
    client, form = service.client, {"Content-Type": "multipart/form-data; boundary=x"}
    cut = b'--x\r\nContent-Disposition: form-data; name="ids"\r\n\r\neye-1-0\r\n--x\r\nCont'
    for status, said, response in [
        (422, "no field tpo", client.post("/identify", files={"file": file}, data={"tpo": 1})),
        (422, "top: ", client.post("/identify", files={"file": file}, data={"top": [1, 2]})),
        (422, "named file", client.post("/identify", files={"probe": file})),
        (422, "named file", client.post("/identify", files={"file": (None, "p.npz")})),
        (
            422,
            "one id for each",
            client.post("/enroll", files=[("file", file)] * 2, data={"id": 1}),
        ),
        (422, "neither left", client.post("/enroll", files={"file": file}, data={"eye": "x"})),
        (422, "no field id; there are ids", client.post("/delete", json={"id": "eye-1-0"})),
        (422, "in the body", client.post("/identify?top=1", files={"file": file})),
        (422, "last boundary", client.post("/delete", content=cut, headers=form)),
        (415, "--json or -F", client.post("/identify", data={"top": 1})),
        (405, "/docs", client.get("/identify")),
        (404, "/docs", client.post("/enrol")),
    ]:
        assert (response.status_code, said in response.json()["error"]) == (status, True), said
    assert len(service.gallery) == 40


def test_the_description_is_open_self_contained_and_knows_no_gallery(start):
    service = start()
    health = schemas.Health.model_validate(service.client.get("/health").json())
    assert (health.status, health.templates, health.layout["shape"]) == ("ok", 40, [8, 128, 2])
    del service.client.headers["Authorization"]

    document, page = service.client.get("/openapi.json").json(), service.client.get("/docs")

    assert document == description.document()
    named = re.findall(r"#/components/schemas/(\w+)", json.dumps(document))
    assert set(named) == set(document["components"]["schemas"])
    form = document["paths"]["/enroll"]["post"]["requestBody"]["content"]["multipart/form-data"]
    assert form["schema"]["title"] not in named
    assert page.text == description.page(document)
    assert all(path in page.text for path in document["paths"])
    assert not re.search(r"<script|<link|src=|url\(|//", page.text)
    assert "default-src 'none'" in page.headers["Content-Security-Policy"]
