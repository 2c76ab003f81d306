"""Cameras' addresses as people type them, slips included."""

SECRET_WORDS = ("Walnut", "Quince", "97531")

_STARTS = ["rtsp://"] * 4 + ["http://", "RTSP://", "rtsp:/", "rtsp//", "rtsp:", "rtsp;//", "rtsp "]
_STARTS += ["rtsp:///", "rtsp:\\\\", "rtsp: //", "rtsp://rtsp://", "rstp://", "://", "//", ""]
_HOSTS = ["192.168.1.9", "192.168.1.9:554", "cam", "cam:554", "cam.local", "[fe80::1]:80"]
_HOSTS += ["192.168.1.9:55x", "192.168.1.9;554", "192.168.1.9 :554"]
_FORMS = [
    "admin:{password}@{host}/live",
    "admin:{password}@{host}",
    "admin:{password}@ {host}/live",
    "admin {password}@{host}/live",
    "admin:{password}@192.168.1.9/live?token={password}",
    "admin:{password}192.168.1.9/live",
    "{host}/user=admin_password={password}_channel=1.sdp",
    "{host}/flv?user=admin&password={password}",
    "{host}?pwd={password}",
    "{host}&pwd={password}",
    "admin:x@{host}/admin/{password}/1",
]
_WRAPPINGS = ["{}"] * 6 + ["'{}'", '"{}"', "<{}>", "{} ", "ffplay {}"]


def typed_addresses(dice, count):
    for _ in range(count):
        first, *others = dice.sample(SECRET_WORDS, dice.randint(1, 3))
        password = first + "".join(dice.choice("@@#?/%:&=, '\".") + word for word in others)
        body = dice.choice(_FORMS).format(password=password, host=dice.choice(_HOSTS))
        yield dice.choice(_WRAPPINGS).format(dice.choice(_STARTS) + body)
