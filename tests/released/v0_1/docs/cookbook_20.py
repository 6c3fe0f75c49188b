from cookbook import right, user, wrong

LINK, RENEWED = "https://example.com/chart.png?sig=1", "https://example.com/chart.png?sig=2"
MOCK = {"urls": {LINK: b"Monday's chart", RENEWED: b"Monday's chart"}}


def image(**source):
    return user([{"type": "image", "source": source}])


with wrong("rejected url-content-changed", MOCK) as chat:
    chat.ask([image(type="url", url=LINK)])
    chat.mock.urls[LINK] = b"Tuesday's chart"
    chat.ask("And now?")

with wrong("rejected media-rewritten") as chat:
    chat.ask([image(type="base64", media_type="image/png", data="bGFyZ2U=")])
    chat.messages[0] = image(type="base64", media_type="image/png", data="c21hbGw=")
    chat.ask("And now?")

with right(MOCK) as chat:
    upload = chat.client.files.upload(file=("chart.png", b"Monday's chart", "image/png"))
    chat.ask([image(type="url", url=LINK), image(type="file", file_id=upload.id)])
    chat.messages[0] = image(type="url", url=RENEWED)
    chat.ask("And now?")
