from urllib.request import urlopen

with urlopen("http://127.0.0.1:8080/hours.txt", timeout=10) as reply:
    assert reply.read() == b"Open from nine to five.\n"
